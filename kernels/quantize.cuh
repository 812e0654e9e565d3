// Values to a tile of codes and back: the only stage that depends on the dtype and the mode.
//
// A whole, aligned chunk goes several values at a time, and any other one at a time.
#pragma once

#include "../src/job.h"
#include "chunk.cuh"
#include "workspace.cuh"

namespace comet::cuda {

// Whether a group's values may differ in their bounds. Doubles have no registers to spare for that.
template <class Q>
constexpr bool kMayVary = Q::kBounded && std::is_same_v<typename Q::Real, float>;

enum class Path { kSharedBound, kOwnBounds, kSingly };

template <class Q>
COMET_DEVICE Path path_of(const void* values, int count, const AxisView& steps) {
  const bool whole = count == kChunk && is_aligned(values, sizeof(uint4));
  const bool varied = kMayVary<Q> && whole && steps.grouping() != Grouping::kHuge;
  return whole && steps.grouping() == Grouping::kShared ? Path::kSharedBound
         : varied                                       ? Path::kOwnBounds
                                                        : Path::kSingly;
}

// A chunk of input.
struct Source {
  const void* grid_table;
  bool tabled;  // there is more than one bound
  const ChunkView& view;
  const void* values;
  int count;

  template <class Q>
  COMET_DEVICE const Array<typename Q::Real, 4>* grids() const {
    return static_cast<const Array<typename Q::Real, 4>*>(grid_table);
  }
  template <class Q>
  COMET_DEVICE Grid<typename Q::Real> grid(int position) const {
    return load_grid(grids<Q>() + view.steps.entry(position));
  }
};

// A bit for each position of a chunk; word t covers thread t's run.
struct OutlierMap {
  uint32_t words[kThreads];
  uint32_t count;

  COMET_DEVICE void clear() {
    words[thread_index()] = 0;
    if (thread_index() == 0) count = 0;
  }

  COMET_DEVICE void mark(int position, uint32_t bits) {
    atomicOr(&words[position / kShare], bits << position % kShare);
    atomicAdd(&count, uint32_t(__popc(bits)));
  }
};

// Dither::at(even + k). With a constant k a pair shares its hash, and one instruction places each one's
// bytes.
COMET_DEVICE float dither_after(Dither dither, uint32_t even, int k) {
  const uint32_t halves = dither.hash(even / 2 + k / 2) | 0x80008000u, ends = (dither.key & 0xffu) | 0x3f00u;
  return bit_cast<float>(__byte_perm(halves, ends, k % 2 ? 0x5324 : 0x5104)) - 1.5f;
}

// Quantizer::encode, with the verdict apart. A float's code comes from a mantissa, so one that is accepted is
// never kOutlier.
template <class Q>
COMET_DEVICE Attempt attempt_code(const Q& quantizer, typename Q::Stored value, Grid<typename Q::Real> grid,
                                  float u) {
  if constexpr (Q::kBounded && std::is_same_v<typename Q::Real, float>) {
    return quantizer.attempt(value, grid, u);
  } else {
    const int32_t code = quantizer.encode(value, grid, u);
    return {code, code != kOutlier};
  }
}

// Groups whose loads are in flight together. Wider values have no registers to spare for that.
template <class Q>
constexpr int kGroupsAtOnce = sizeof(typename Q::Stored) <= 4 ? 2 : 1;

// Fills a group's slots. Returns a bit for each value whose code is in doubt.
template <class Q>
COMET_DEVICE uint32_t quantize_group(const Q& quantizer, const PackedGroup<typename Q::Stored>& group,
                                     Grid<typename Q::Real> grid, Dither dither, int start, uint32_t* slots) {
  if constexpr (kMayVary<Q>) {
    grid.limit = Q::is_never_zero(grid.step, dither) ? grid.limit : 0;
  }
  Group<uint32_t> codes;
  Group<bool> refused;
  bool any = false;
#pragma unroll
  for (int k = 0; k < kGroup; ++k) {
    const float u = dither_after(dither, start, k);
    Attempt attempt;
    if constexpr (kMayVary<Q>) {
      attempt = quantizer.quick_attempt(group.get(k), grid, u);
    } else {
      attempt = attempt_code(quantizer, group.get(k), grid, u);
    }
    codes.at[k] = uint32_t(attempt.code);
    any |= refused.at[k] = !attempt.accepted;
  }
  store_wide(slots, codes);
  uint32_t doubtful = 0;
  if (any) {
#pragma unroll
    for (int k = 0; k < kGroup; ++k) doubtful |= uint32_t(refused.at[k]) << k;
  }
  return doubtful;
}

// A whole chunk, with one bound for each group. The few values in doubt get a second attempt at the end.
template <class Q>
COMET_DEVICE void quantize_groups(const Q& quantizer, const Source& source, Tile& tile,
                                  OutlierMap& outliers) {
  using Stored = typename Q::Stored;
  constexpr int kAtOnce = kGroupsAtOnce<Q>;
  const Stored* values = static_cast<const Stored*>(source.values);
  const Dither dither = source.view.dither;
  const auto* table = source.grids<Q>();
  const AxisView& axis = source.view.steps;
  auto grid = load_grid(table);
  // A group's grid waits in the slots that its codes will take, so that the loop need not look it up.
  if constexpr (kMayVary<Q>) {
    if (source.tabled) {
#pragma unroll 1
      for (int index = 0; index < kChunk / kSpan; ++index) {
        const auto own = load_wide<4>(axis.in(table, Tile::group_start(index))->at);
        store_wide(tile.group(index), bit_cast<Array<uint32_t, 4>>(own));
      }
    }
  }
  uint32_t doubtful = 0;  // a byte for each of this thread's groups
#pragma unroll 1
  for (int index = 0; index < kChunk / kSpan; index += kAtOnce) {
    const int start = Tile::group_start(index);
    Array<PackedGroup<Stored>, kAtOnce> groups;
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) groups.at[k] = PackedGroup<Stored>::load(values + start + k * kSpan);
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const int at = start + k * kSpan;
      if (source.tabled) {
        if constexpr (kMayVary<Q>) {
          const uint32_t* words = tile.group(index + k);
          grid = {bit_cast<float>(words[0]), bit_cast<float>(words[1]), bit_cast<float>(words[2])};
        } else {
          grid = load_grid(axis.in(table, at));
        }
      }
      const uint32_t own = quantize_group(quantizer, groups.at[k], grid, dither, at, tile.group(index + k));
      doubtful |= own << (index + k) * kGroup;
    }
  }
#pragma unroll 1
  while (doubtful) {
    const int bit = take_lowest(doubtful), position = Tile::group_start(bit / kGroup) + bit % kGroup;
    grid = load_grid(axis.in(table, position));
    const Attempt attempt = attempt_code(quantizer, values[position], grid, dither.at(position));
    tile[position] = attempt.accepted ? uint32_t(attempt.code) : 0;
    if (!attempt.accepted) outliers.mark(position, 1);
  }
}

// A whole chunk, with a bound for each value. Adjacent threads take adjacent pairs, and so nearby grids.
template <class Q>
COMET_DEVICE void quantize_across(const Q& quantizer, const Source& source, Tile& tile,
                                  OutlierMap& outliers) {
  constexpr int kRows = 4;  // blocks, in which a thread has two pairs, whose loads are in flight together
  const auto position_of = [](int k) { return k % 2 + k / 2 * 2 * kBlock; };
  const auto slot_of = [](int k) { return k % 2 + k / 2 * 2 * Tile::kBlockWords; };
  using Stored = typename Q::Stored;
  const Stored* values = static_cast<const Stored*>(source.values);
  const Dither dither = source.view.dither;
  const AxisView axis = source.view.steps;
  const auto* grids = source.grids<Q>();
  uint32_t* slots = &tile[2 * thread_index()];
#pragma unroll 1
  for (int start = 2 * thread_index(); start < kChunk;
       start += kRows * kBlock, slots += kRows * Tile::kBlockWords) {
    Array<Attempt, kRows> attempts;
    bool all = true;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const int position = start + position_of(k);
      const Stored value = values[position];
      attempts.at[k] = attempt_code(quantizer, value, load_grid(axis.in(grids, position)),
                                    dither_after(dither, start, position_of(k)));
      all &= attempts.at[k].accepted != 0;
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k) slots[slot_of(k)] = uint32_t(attempts.at[k].code);
    if (!all) {
#pragma unroll
      for (int k = 0; k < kRows; ++k) {
        if (!attempts.at[k].accepted) {
          slots[slot_of(k)] = 0;
          outliers.mark(start + position_of(k), 1);
        }
      }
    }
  }
}

template <class Q>
COMET_DEVICE void quantize_singly(const Q& quantizer, const Source& source, Tile& tile,
                                  OutlierMap& outliers) {
  using Stored = typename Q::Stored;
  const Stored* values = static_cast<const Stored*>(source.values);
#pragma unroll 1
  for (int position = thread_index(); position < kChunk; position += kThreads) {
    uint32_t code = 0;
    if (position < source.count) {
      const Stored value = values[position];
      const Attempt attempt =
          attempt_code(quantizer, value, source.grid<Q>(position), source.view.dither.at(position));
      if (attempt.accepted) {
        code = uint32_t(attempt.code);
      } else {
        outliers.mark(position, 1);
      }
    }
    tile[position] = code;
  }
}

// Fills the whole tile, and marks outliers in a map that starts empty.
template <class Q>
COMET_DEVICE void quantize(const Q& quantizer, const Source& source, Tile& tile, OutlierMap& outliers) {
  const Path path = path_of<Q>(source.values, source.count, source.view.steps);
  if (path == Path::kSharedBound) {
    quantize_groups(quantizer, source, tile, outliers);
  } else if (kMayVary<Q> && path == Path::kOwnBounds) {
    quantize_across(quantizer, source, tile, outliers);
  } else {
    quantize_singly(quantizer, source, tile, outliers);
  }
}

// Whether all of a chunk's values have the same bits. One for each thread nearly always shows that they do
// not. Holds barriers.
template <class Stored>
COMET_DEVICE bool is_constant(const Source& source) {
  const auto* values = static_cast<const BitsOf<Stored>*>(source.values);
  const auto first = values[0];
  bool constant = !__syncthreads_or(values[lesser(thread_index() * kShare, source.count - 1)] != first);
  if (constant) {
    bool differs = false;
#pragma unroll 1
    for (int position = thread_index(); position < source.count; position += kThreads) {
      differs |= values[position] != first;
    }
    constant = !__syncthreads_or(differs);
  }
  return constant;
}

// Writes what a decoder would make of the chunk, padded with zeros to a multiple of `padding` bytes.
template <class Q>
COMET_DEVICE void write_decoded(const Q& quantizer, const Source& source, uint8_t* out, int padding) {
  using Stored = typename Q::Stored;
  const int padded = round_up(source.count, divide_up<int>(padding, sizeof(Stored)));
#pragma unroll 1
  for (int position = thread_index(); position < padded; position += kThreads) {
    Stored value = 0;
    if (position < source.count) {
      value = static_cast<const Stored*>(source.values)[position];
      const auto grid = source.grid<Q>(position);
      const float u = source.view.dither.at(position);
      const int32_t code = quantizer.encode(value, grid, u);
      if (code != kOutlier) value = quantizer.decode(code, grid.step, u);
    }
    reinterpret_cast<Stored*>(out)[position] = value;
  }
}

// A chunk of output.
struct Sink {
  void* values;
  int count;
  int value_size;
  uint64_t kept;  // the bits to keep, in 8 bytes of values
};

template <bool kVaries, class Q>
COMET_DEVICE void dequantize_groups(const Q& quantizer, const typename Q::Real* steps, bool tabled,
                                    const ChunkView& view, Tile& tile, const Sink& sink) {
  using Stored = typename Q::Stored;
  constexpr int kAtOnce = kVaries ? 1 : kGroupsAtOnce<Q>;
  const Dither dither = view.dither;
  const auto kept = typename PackedGroup<Stored>::Word(sink.kept);
  Array<typename Q::Real, kAtOnce> shared_steps;
#pragma unroll
  for (auto& step : shared_steps.at) step = Q::kBounded && !kVaries ? steps[0] : 0;
#pragma unroll 1
  for (int index = 0; index < kChunk / kSpan; index += kAtOnce) {
    if (Q::kBounded && !kVaries && tabled) {
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k)
        shared_steps.at[k] = *view.steps.in(steps, Tile::group_start(index + k));
    }
#pragma unroll
    for (int each = 0; each < kAtOnce; ++each) {
      const int start = Tile::group_start(index) + each * kSpan;
      const Group<uint32_t> codes = load_wide<kGroup>(tile.group(index + each));
      PackedGroup<Stored> group = {};
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
        const auto step = kVaries ? *view.steps.in(steps, start + k) : shared_steps.at[each];
        group.put(k, quantizer.decode(int32_t(codes.at[k]), step, dither_after(dither, start, k)));
      }
#pragma unroll
      for (auto& word : group.words.at) word &= kept;
      group.store(static_cast<Stored*>(sink.values) + start);
    }
  }
}

template <class Q>
COMET_DEVICE void dequantize(const Q& quantizer, const Header& header, const uint8_t* stream,
                             const ChunkView& view, Tile& tile, const Sink& sink) {
  using Bits = BitsOf<typename Q::Stored>;
  const auto* steps = reinterpret_cast<const typename Q::Real*>(stream + header.steps_at());
  const Path path = path_of<Q>(sink.values, sink.count, view.steps);
  if (path == Path::kSharedBound) {
    dequantize_groups<false>(quantizer, steps, header.step_axis.count > 1, view, tile, sink);
  } else if (kMayVary<Q> && path == Path::kOwnBounds) {
    dequantize_groups<true>(quantizer, steps, header.step_axis.count > 1, view, tile, sink);
  } else {
#pragma unroll 1
    for (int position = thread_index(); position < sink.count; position += kThreads) {
      const auto step = Q::kBounded ? steps[view.steps.entry(position)] : 0;
      const auto value = quantizer.decode(int32_t(tile[position]), step, view.dither.at(position));
      static_cast<Bits*>(sink.values)[position] = bit_cast<Bits>(value) & Bits(sink.kept);
    }
  }
}

}  // namespace comet::cuda

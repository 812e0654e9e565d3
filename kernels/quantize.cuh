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

template <class Q>
COMET_DEVICE bool quantize_groups(const Q& quantizer, const Source& source, Tile& tile,
                                  OutlierMap& outliers) {
  using Stored = typename Q::Stored;
  const Stored* values = static_cast<const Stored*>(source.values);
  using Word = typename PackedGroup<Stored>::Word;
  const Word first = Word(repeated(bit_cast<BitsOf<Stored>>(values[0]), sizeof(Stored)));
  const Dither dither = source.view.dither;
  const auto* grids = source.grids<Q>();
  const AxisView& axis = source.view.steps;
  auto grid = load_grid(grids);
  Word differences = 0;
  uint32_t* slots = tile.group(0);
#pragma unroll 1
  for (int start = Tile::group_start(0); start < kChunk; start += kSpan, slots += Tile::kSpanWords) {
    const auto group = PackedGroup<Stored>::load(values + start);
    if (source.tabled) {
      grid = load_grid(axis.in(grids, start));
    }
#pragma unroll
    for (Word word : group.words.at) differences |= word ^ first;

    Group<uint32_t> codes;
    Group<bool> refused;
    bool any = false;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      const Attempt attempt = attempt_code(quantizer, group.get(k), grid, dither_after(dither, start, k));
      codes.at[k] = uint32_t(attempt.code);
      any |= refused.at[k] = !attempt.accepted;
    }
    if (any) {
      uint32_t bits = 0;
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
        bits |= uint32_t(refused.at[k]) << k;
        codes.at[k] = refused.at[k] ? 0 : codes.at[k];
      }
      outliers.mark(start, bits);
    }
    store_wide(slots, codes);
  }
  return differences != 0;
}

// A whole chunk, with a bound for each value. Adjacent threads take adjacent pairs, and so nearby grids.
template <class Q>
COMET_DEVICE bool quantize_across(const Q& quantizer, const Source& source, Tile& tile,
                                  OutlierMap& outliers) {
  constexpr int kRows = 4;  // blocks, in which a thread has two pairs, whose loads are in flight together
  const auto position_of = [](int k) { return k % 2 + k / 2 * 2 * kBlock; };
  const auto slot_of = [](int k) { return k % 2 + k / 2 * 2 * Tile::kBlockWords; };
  using Stored = typename Q::Stored;
  const Stored* values = static_cast<const Stored*>(source.values);
  const auto first = bit_cast<BitsOf<Stored>>(values[0]);
  const Dither dither = source.view.dither;
  const AxisView axis = source.view.steps;
  const auto* grids = source.grids<Q>();
  uint32_t* slots = &tile[2 * thread_index()];
  BitsOf<Stored> differences = 0;
#pragma unroll 1
  for (int start = 2 * thread_index(); start < kChunk;
       start += kRows * kBlock, slots += kRows * Tile::kBlockWords) {
    Array<Attempt, kRows> attempts;
    bool all = true;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const int position = start + position_of(k);
      const Stored value = values[position];
      differences |= bit_cast<BitsOf<Stored>>(value) ^ first;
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
  return differences != 0;
}

template <class Q>
COMET_DEVICE bool quantize_singly(const Q& quantizer, const Source& source, Tile& tile,
                                  OutlierMap& outliers) {
  using Stored = typename Q::Stored;
  const Stored* values = static_cast<const Stored*>(source.values);
  const auto first = bit_cast<BitsOf<Stored>>(values[0]);
  bool differs = false;
#pragma unroll 1
  for (int position = thread_index(); position < kChunk; position += kThreads) {
    uint32_t code = 0;
    if (position < source.count) {
      const Stored value = values[position];
      differs |= bit_cast<BitsOf<Stored>>(value) != first;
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
  return differs;
}

// Fills the whole tile, and marks outliers in a map that starts empty. Returns whether any of this thread's
// values differs from the chunk's first.
template <class Q>
COMET_DEVICE bool quantize(const Q& quantizer, const Source& source, Tile& tile, OutlierMap& outliers) {
  const Path path = path_of<Q>(source.values, source.count, source.view.steps);
  if (path == Path::kSharedBound) {
    return quantize_groups(quantizer, source, tile, outliers);
  } else if (kMayVary<Q> && path == Path::kOwnBounds) {
    return quantize_across(quantizer, source, tile, outliers);
  } else {
    return quantize_singly(quantizer, source, tile, outliers);
  }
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
COMET_DEVICE void dequantize_groups(const Q& quantizer, const typename Q::Real* steps, const ChunkView& view,
                                    Tile& tile, const Sink& sink) {
  using Stored = typename Q::Stored;
  const Dither dither = view.dither;
  const AxisView axis = view.steps;
  const auto kept = typename PackedGroup<Stored>::Word(sink.kept);
  const uint32_t* slots = tile.group(0);
#pragma unroll 1
  for (int start = Tile::group_start(0); start < kChunk; start += kSpan, slots += Tile::kSpanWords) {
    const Group<uint32_t> codes = load_wide<kGroup>(slots);
    PackedGroup<Stored> group = {};
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      const auto step = Q::kBounded ? *axis.in(steps, kVaries ? start + k : start) : 0;
      group.put(k, quantizer.decode(int32_t(codes.at[k]), step, dither_after(dither, start, k)));
    }
#pragma unroll
    for (auto& word : group.words.at) word &= kept;
    group.store(static_cast<Stored*>(sink.values) + start);
  }
}

template <class Q>
COMET_DEVICE void dequantize(const Q& quantizer, const Header& header, const uint8_t* stream,
                             const ChunkView& view, Tile& tile, const Sink& sink) {
  using Bits = BitsOf<typename Q::Stored>;
  const auto* steps = reinterpret_cast<const typename Q::Real*>(stream + header.steps_at());
  const Path path = path_of<Q>(sink.values, sink.count, view.steps);
  if (path == Path::kSharedBound) {
    dequantize_groups<false>(quantizer, steps, view, tile, sink);
  } else if (kMayVary<Q> && path == Path::kOwnBounds) {
    dequantize_groups<true>(quantizer, steps, view, tile, sink);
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

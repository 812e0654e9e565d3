// A chunk's values to tiles of codes: the encoder's only stage that depends on the dtype and the mode.
#pragma once

#include "tile.cuh"
#include "values.cuh"
#include "workspace.cuh"

namespace comet::cuda {

// What all of a tensor's tiles need. It lives in shared memory, which leaves the registers to the tile.
struct alignas(16) Rounding {
  Grid<float> first_grid;  // the only one, unless there is a table
  Dither dither;

  COMET_DEVICE void set(const EncodeJob& job, const Workspace& workspace) {
    first_grid = workspace.grids<float>(job.header).one(0);
    dither = Dither(job.header.seed);
  }
};

// A chunk of input. Whole, aligned tiles go a group at a time, and anything else a value at a time.
template <bool kMapped>
class Source {
 public:
  COMET_DEVICE Source(const EncodeJob& job, const Workspace& workspace, uint64_t chunk,
                      const AxisView& bounds, const Rounding& rounding)
      : job_(job),
        workspace_(workspace),
        start_(chunk * kChunk),
        count_(job.header.values_in(chunk)),
        size_(value_bytes(job.header.dtype)),
        wide_end_(opaque(goes_wide() ? count_ / kTile * kTile : 0)),
        is_tabled_(job.header.step_axis.count > 1),
        wide_(job.header),
        bounds_(bounds),
        rounding_(rounding) {}

  COMET_DEVICE bool is_wide(int first) const { return first < wide_end_; }
  COMET_DEVICE int count() const { return count_; }
  COMET_DEVICE uint64_t bits_at(int position) const { return coded_bits<kMapped>(job_, start_, position); }

  // Whether all values have the same bits. The first few nearly always show that they do not.
  COMET_DEVICE bool is_constant() const {
    constexpr int kAtOnce = kMapped ? 1 : 8;
    const uint64_t first = bits_at(0);
    if (any_lane(bits_at(lesser(lane_index() * kGroup, count_ - 1)) != first)) return false;
#pragma unroll 1
    for (int done = 0; done < count_; done += kAtOnce * kWarp) {
      bool differs = false;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        differs |= bits_at(lesser(done + k * kWarp + lane_index(), count_ - 1)) != first;
      }
      if (any_lane(differs)) return false;
    }
    return true;
  }

  // Starts to load the tile at `first`, which quantize() must be given next, unless it lies past `end`.
  COMET_DEVICE void fetch(int first, int end) {
    if (first >= lesser(end, wide_end_)) return;
    if constexpr (kMapped) {
      fetch_mapped(first);
    } else if (size_ == 2) {
      fetch_as<uint16_t>(first);
    } else if (size_ == 4) {
      fetch_as<uint32_t>(first);
    } else {
      fetch_as<uint8_t>(first);
    }
  }

  // Returns a bit for each of this lane's values that is an outlier, a byte for each block. Their codes mean
  // nothing, and nor do those past the chunk's end.
  COMET_DEVICE uint32_t quantize(Tile& tile, int first) const {
    if (!is_wide(first)) return quantize_singly(tile, first);
    uint32_t accepted = 0;
    for_each_group(first, [&](auto quantizer, int block, auto values, auto grid_at, uint32_t hash) {
#pragma unroll
      for (int k = kGroup - 1; k >= 0; --k) {
        const auto [code, verdict] =
            quantizer.attempt(values.get(k), grid_at(k), int32_t(hash * Dither::factor(k)));
        tile.at[block].at[k] = uint32_t(code);
        accepted = __funnelshift_l(verdict, accepted, 1);
      }
    });
    return accepted ^ low_mask(kTileBlocks * kGroup);
  }

  // What decoding would give for a wide tile of a chunk that is not constant, as it would lie in memory.
  COMET_DEVICE Tile decoded_words(int first) const {
    Tile words = {};
    for_each_group(first, [&](auto quantizer, int block, auto values, auto grid_at, uint32_t hash) {
      decltype(values) decoded = {};
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
        decoded.put(k, round_trip(quantizer, values.get(k), grid_at(k), int32_t(hash * Dither::factor(k))));
      }
#pragma unroll
      for (int word = 0; word < decoded.kWords; ++word) words.at[block].at[word] = decoded.words.at[word];
    });
    return words;
  }

  // The bits that decoding would give for a value. Those of a constant chunk are exact.
  COMET_DEVICE uint64_t decoded_bits(int position, bool is_constant) const {
    return with_value(position, [=](auto quantizer, auto value, auto grid, int32_t dither) {
      return bits_of(is_constant ? value : round_trip(quantizer, value, grid, dither));
    });
  }

 private:
  template <class Q>
  COMET_DEVICE static auto round_trip(const Q& quantizer, typename Q::Stored value,
                                      Grid<typename Q::Real> grid, int32_t dither) {
    const auto [code, verdict] = quantizer.attempt(value, grid, dither);
    return verdict < 0 && code != kOutlier ? quantizer.decode(code, grid.step, dither) : value;
  }

  COMET_DEVICE bool goes_wide() const {
    return WideQuantizer<kMapped>::serves(job_.header.dtype) && is_aligned(job_.values, sizeof(uint4));
  }

  template <class T>
  COMET_DEVICE void fetch_as(int first) {
    const T* values = static_cast<const T*>(own_values_) + uint32_t(first);
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      const auto group = PackedGroup<T>::load(values + block * kBlock);
#pragma unroll
      for (int word = 0; word < group.kWords; ++word) words_.at[block].at[word] = group.words.at[word];
    }
  }

  COMET_DEVICE void fetch_mapped(int first) {
    static_assert(kTileBlocks == 2);
#pragma unroll 1
    for (int block = 0; block < kTileBlocks; ++block) {
      words_.at[0] = words_.at[1];
      words_.at[1] = mapped_group(job_, start_, group_start(first, block));
    }
  }

  // Calls use(quantizer, value, grid, dither).
  template <class Use>
  COMET_DEVICE auto with_value(int position, Use use) const {
    const uint64_t bits = bits_at(position), entry = bounds_.entry(position);
    const int32_t dither = rounding_.dither.at(start_ + position);
    return visit_quantizer(job_.header, [&](auto quantizer) {
      using Q = decltype(quantizer);
      const auto grid = workspace_.grids<typename Q::Real>(job_.header).one(entry);
      return use(quantizer, from_bits<typename Q::Stored>(bits), grid, dither);
    });
  }

  COMET_DEVICE uint32_t quantize_singly(Tile& tile, int first) const {
    uint32_t outliers = 0;
    tile = {};
    for_each_singly(tile, first, [&](uint32_t, int position) {
      int32_t code = 0;
      if (position < count_) {
        code = with_value(position, [](auto quantizer, auto value, auto grid, int32_t dither) {
          return code_of(quantizer, value, grid, dither);
        });
      }
      outliers = outliers >> 1 | uint32_t(code == kOutlier) << (kTileBlocks * kGroup - 1);
      return uint32_t(code);
    });
    return outliers;
  }

  // Calls use(quantizer, block, values, grid_at, hash) for this lane's groups of the fetched tile, the last
  // first.
  template <class Use>
  COMET_DEVICE void for_each_group(int first, Use use) const {
    const auto table = [&] { return workspace_.grids<float>(job_.header); };
    if (!is_tabled_ || bounds_.grouping() == Grouping::kShared) {
      Array<Grid<float>, kTileBlocks> grids = {{rounding_.first_grid, rounding_.first_grid}};
      if (is_tabled_) {
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
          grids.at[block] = table().one(bounds_.narrow_entry(group_start(first, block)));
        }
      }
      wide_.visit([&](auto quantizer) {
#pragma unroll
        for (int block = kTileBlocks - 1; block >= 0; --block) {
          with_group(quantizer, first, block, [&](int) { return grids.at[block]; }, use);
        }
      });
    } else {
#pragma unroll
      for (int block = kTileBlocks - 1; block >= 0; --block) {
        const Group<Grid<float>> grids = bounds_.gather(table(), group_start(first, block));
        wide_.visit([&](auto quantizer) {
          with_group(quantizer, first, block, [&](int k) { return grids.at[k]; }, use);
        });
      }
    }
  }

  template <class Q, class GridAt, class Use>
  COMET_DEVICE void with_group(const Q& quantizer, int first, int block, GridAt grid_at, Use use) const {
    PackedGroup<typename Q::Stored> values;
#pragma unroll
    for (int word = 0; word < values.kWords; ++word) values.words.at[word] = words_.at[block].at[word];
    use(quantizer, block, values, grid_at,
        rounding_.dither.hash(first_group_ + uint32_t(first + block * kBlock) / kGroup));
  }

  const EncodeJob& job_;
  const Workspace& workspace_;
  uint64_t start_;
  int count_, size_;
  int wide_end_;  // of the tiles that go a group at a time
  bool is_tabled_;
  WideQuantizer<kMapped> wide_;
  const AxisView& bounds_;
  const Rounding& rounding_;
  uint32_t first_group_ = opaque(uint32_t(start_ / kGroup) + lane_index());  // this lane's, for the dither
  const void* own_values_ = static_cast<const uint8_t*>(job_.values) + (start_ + group_start(0, 0)) * size_;
  Tile words_ = {};  // the fetched values, as they lie in memory
};

}  // namespace comet::cuda

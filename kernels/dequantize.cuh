// Tiles of codes to a chunk's values: the decoder's only stage that depends on the dtype and the mode.
#pragma once

#include "../src/quantizer.h"
#include "tile.cuh"
#include "values.cuh"

namespace comet::cuda {

// Whole, aligned tiles go a group at a time, and anything else a value at a time.
template <bool kMapped>
class Dequantizer {
 public:
  COMET_DEVICE Dequantizer(const Header& header, const uint8_t* stream, const AxisView& bounds,
                           const Sink<kMapped>& sink)
      : header_(header),
        sink_(sink),
        table_(stream + header.steps_at()),
        count_(header.values_in(sink.start / kChunk)),
        wide_end_(opaque(goes_wide() ? count_ / kTile * kTile : 0)),
        tabled_end_(opaque(header.step_axis.count > 1 ? wide_end_ : 0)),
        wide_(header),
        bounds_(bounds),
        dither_(header.seed) {
#pragma unroll
    for (auto& group : steps_.at) {
#pragma unroll
      for (float& step : group.at) step = *static_cast<const float*>(table_);
    }
  }

  // It comes a stage before write(), so that the loads have time.
  COMET_DEVICE void fetch_steps(int first) {
    if (first >= tabled_end_) return;
    const StreamTable<float> table = {static_cast<const float*>(table_)};
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      steps_.at[block] = bounds_.gather(table, group_start(first, block));
    }
  }

  COMET_DEVICE void write(Tile& tile, int first) const {
    if (first >= wide_end_) return write_singly(tile, first);
    wide_.visit([&](auto quantizer) { write_as(quantizer, tile, first); });
    if constexpr (kMapped) sink_.put_tile(first, tile);
  }

 private:
  COMET_DEVICE bool goes_wide() const {
    return WideQuantizer<kMapped>::serves(header_.dtype) && is_aligned(sink_.output.values, sizeof(uint4)) &&
           !header_.has_pair_dither();
  }

  // If `kMapped`, it leaves the values in the tile.
  template <class Q>
  COMET_DEVICE void write_as(const Q& quantizer, Tile& tile, int first) const {
    using Stored = typename Q::Stored;
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      const uint32_t hash = dither_.hash(first_group_ + uint32_t(first + block * kBlock) / kGroup);
      PackedGroup<Stored> values = {};
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
        const int32_t code = int32_t(tile.at[block].at[k]), dither = int32_t(hash * Dither::factor(k));
        values.put(k, quantizer.decode(code, steps_.at[block].at[k], dither));
      }
#pragma unroll
      for (uint32_t& word : values.words.at) word &= uint32_t(sink_.kept);
      if constexpr (kMapped) {
        tile.at[block] = values.words;
      } else {
        values.store(static_cast<Stored*>(own_values_) + uint32_t(first) + block * kBlock);
      }
    }
  }

  COMET_DEVICE void write_singly(Tile& tile, int first) const {
    const PairDither pairs(header_.seed, sink_.start / kChunk);
    for_each_singly(tile, first, [&](uint32_t code, int position) {
      if (position < count_) {
        const int32_t dither =
            header_.has_pair_dither() ? pairs.at(position) : dither_.at(sink_.start + position);
        const uint64_t entry = bounds_.entry(position);
        sink_.put(position, visit_quantizer(header_, [&](auto quantizer) {
                    const auto step = static_cast<const typename decltype(quantizer)::Real*>(table_)[entry];
                    return bits_of(quantizer.decode(int32_t(code), step, dither));
                  }));
      }
      return code;
    });
  }

  const Header& header_;
  const Sink<kMapped>& sink_;
  const void* table_;  // of the steps
  int count_;
  int wide_end_;    // of the tiles that go a group at a time
  int tabled_end_;  // the same if there is a table of steps, and else 0
  WideQuantizer<kMapped> wide_;
  const AxisView& bounds_;
  Dither dither_;
  uint32_t first_group_ =
      opaque(uint32_t(sink_.start / kGroup) + lane_index());  // this lane's, for the dither
  void* own_values_ = sink_.bytes() + group_start(0, 0) * sink_.size;
  Array<Group<float>, kTileBlocks> steps_;
};

}  // namespace comet::cuda

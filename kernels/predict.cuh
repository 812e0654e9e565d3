// Codes to residuals and back, for the tiles of one chunk in order.
#pragma once

#include "tile.cuh"

namespace comet::cuda {

class Prediction {
 public:
  COMET_DEVICE Prediction(const Header& header, Axes& axes)
      : header_(header), axes_(axes), predictor_(header.predictor) {
#pragma unroll 1
    for (int word = lane_index(); word < axes.ring; word += kWarp) axes.history()[word] = 0;
    __syncwarp();
  }

  // How many positions before a tile subtract() must have seen, to get that tile right.
  COMET_DEVICE int reach() const { return int(header_.lag) + uses_left(predictor_); }

  COMET_DEVICE void subtract(Tile& tile, int first) {
    if (predictor_ == Predictor::kNone) return;
    if (predictor_ == Predictor::kChannel) return add_centres<-1>(tile, first);
#pragma unroll
    for (auto& group : tile.at) {
      if (uses_left(predictor_)) subtract_left(group);
      if (uses_up(predictor_)) subtract_up(group);
    }
  }

  COMET_DEVICE void add(Tile& tile, int first) {
    if (predictor_ == Predictor::kNone) return;
    if (predictor_ == Predictor::kChannel) return add_centres<1>(tile, first);
    if (uses_up(predictor_)) {
#pragma unroll
      for (auto& group : tile.at) add_up(group);
    }
    if (uses_left(predictor_)) {
#pragma unroll
      for (auto& group : tile.at) add_left(group);
    }
  }

 private:
  template <int kSign>
  COMET_DEVICE void add_centres(Tile& tile, int first) const {
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      const StreamTable<int16_t, int32_t> table = {in_global_memory(axes_.centres)};
      const Group<int32_t> centres = axes_.channels.gather(table, group_start(first, block));
#pragma unroll
      for (int k = 0; k < kGroup; ++k) tile.at[block].at[k] += uint32_t(kSign * centres.at[k]);
    }
  }

  // The first lane keeps the last code of the block before.
  COMET_DEVICE void subtract_left(Group<uint32_t>& group) {
    const uint32_t neighbour = from_lane(group.at[kGroup - 1], (lane_index() + kWarp - 1) % kWarp);
#pragma unroll
    for (int k = kGroup - 1; k > 0; --k) group.at[k] -= group.at[k - 1];
    group.at[0] -= lane_index() ? neighbour : left_;
    left_ = neighbour;
  }

  COMET_DEVICE void add_left(Group<uint32_t>& group) {
    uint32_t sum = 0;
#pragma unroll
    for (uint32_t residual : group.at) sum += residual;
    const uint32_t last = inclusive_sum(sum) + left_;
    group.at[0] += last - sum;
#pragma unroll
    for (int k = 1; k < kGroup; ++k) group.at[k] += group.at[k - 1];
    left_ = from_lane(last, kWarp - 1);
  }

  // The code that lies a row before a place in the current block.
  COMET_DEVICE const uint32_t* above(int place) const {
    const int word = block_at_ + place - int(header_.lag);
    return axes_.history() + (word < 0 ? word + axes_.ring : word);
  }

  COMET_DEVICE uint32_t* own_group() const { return axes_.history() + block_at_ + lane_index() * kGroup; }

  COMET_DEVICE void next_block() {
    block_at_ = block_at_ + kBlock < axes_.ring ? block_at_ + kBlock : 0;
    __syncwarp();
  }

  COMET_DEVICE void subtract_up(Group<uint32_t>& group) {
    store_wide(own_group(), group);
    __syncwarp();
    constexpr int kWide = sizeof(uint4) / 4;
    if (header_.lag % kWide == 0) {
#pragma unroll
      for (int first = 0; first < kGroup; first += kWide) {
        const auto codes = load_wide<kWide>(above(lane_index() * kGroup + first));
#pragma unroll
        for (int k = 0; k < kWide; ++k) group.at[first + k] -= codes.at[k];
      }
    } else {
#pragma unroll
      for (int k = 0; k < kGroup; ++k) group.at[k] -= *above(lane_index() * kGroup + k);
    }
    next_block();
  }

  // A lane sums down a column.
  COMET_DEVICE void add_up(Group<uint32_t>& group) {
    const int lag = int(header_.lag);
    store_wide(own_group(), group);
    __syncwarp();
#pragma unroll 1
    for (int column = lane_index(); column < lesser(lag, kBlock); column += kWarp) {
      uint32_t sum = *above(column);
#pragma unroll 1
      for (int place = column; place < kBlock; place += lag) {
        uint32_t& code = axes_.history()[block_at_ + place];
        code = sum += code;
      }
    }
    __syncwarp();
    group = load_wide<kGroup>(own_group());
    next_block();
  }

  const Header& header_;
  Axes& axes_;
  Predictor predictor_;
  int block_at_ = 0;  // in the ring
  uint32_t left_ = 0;
};

}  // namespace comet::cuda

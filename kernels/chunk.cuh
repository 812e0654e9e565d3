// One chunk as a block of threads sees it: its codes in shared memory, and its place in the tensor.
#pragma once

#include "../src/quantizer.h"
#include "device.cuh"

namespace comet::cuda {

using Share = Array<uint32_t, kShare>;

// Eight threads serve each of the format's blocks, as its lanes or with a run of 32 adjacent values each.
COMET_DEVICE int own_block() { return thread_index() / kLanes; }
COMET_DEVICE int own_lane() { return thread_index() % kLanes; }

// A chunk's codes or residuals. The padding keeps a warp off its own banks, whether its threads take
// single values, groups, runs or lanes.
struct alignas(16) Tile {
  static constexpr int kBlockWords = kBlock + kBlock / 8 + 8;
  static constexpr int kSpanWords = kSpan / kBlock * kBlockWords;

  uint32_t words[kBlocks * kBlockWords];

  // Rounds down, so that slot(p + kBlock) is slot(p) + kBlockWords for negative positions too.
  COMET_DEVICE static int slot(int position) { return position + (position >> 5) * 4 + (position >> 8) * 8; }
  COMET_DEVICE uint32_t& operator[](int position) { return words[slot(position)]; }

  // The `index`th of this thread's groups, which starts at position group_start(index).
  COMET_DEVICE static int group_start(int index) { return index * kSpan + thread_index() * kGroup; }
  COMET_DEVICE uint32_t* group(int index) { return &words[slot(group_start(0)) + index * kSpanWords]; }

  COMET_DEVICE uint32_t* run() { return &words[slot(thread_index() * kShare)]; }

  // The `k`th value of this thread's lane.
  COMET_DEVICE uint32_t& in_lane(int k) {
    return words[own_block() * kBlockWords + own_lane() + slot(k * kLanes)];
  }
};

// How the values of a group map to the entries of a table. A kHuge one has more than 2^32.
enum class Grouping : uint32_t { kShared, kAdjacent, kScattered, kHuge };

// Axis::entry for the positions of one chunk, by two multiplications. A chunk passes at most one multiple of
// a divisor larger than itself, so such a divisor can be replaced by kChunk, with the start moved to match.
class AxisView {
 public:
  COMET_DEVICE static AxisView of(Axis axis, uint64_t chunk) {
    AxisView view = {};
    if (axis.count > 1) {
      const uint64_t index = chunk * kChunk, run = index / axis.inner;
      view.first_ = run % axis.count;
      view.minus_count_ = 0 - axis.count;
      view.runs_ = Divider::of(index - run * axis.inner, axis.inner);
      view.wraps_ = Divider::of(view.first_, axis.count);
      const bool adjacent = axis.inner == 1 && axis.count % kGroup == 0;
      view.grouping_ = axis.inner % kGroup == 0 ? Grouping::kShared
                       : adjacent               ? Grouping::kAdjacent
                                                : Grouping::kScattered;
      if (axis.count > UINT32_MAX) view.grouping_ = Grouping::kHuge;
    }
    return view;
  }

  COMET_DEVICE Grouping grouping() const { return grouping_; }

  COMET_DEVICE uint64_t entry(int position) const {
    const uint32_t runs = runs_.quotient(uint32_t(position));
    return first_ + runs + wraps_.quotient(runs) * minus_count_;
  }

  // &table[entry(position)], in 32-bit arithmetic, unless the axis is kHuge.
  template <class T>
  COMET_DEVICE const T* in(const T* table, int position) const {
    const uint32_t runs = runs_.quotient(uint32_t(position));
    return table + (uint32_t(first_) + runs + wraps_.quotient(runs) * uint32_t(minus_count_));
  }

 private:
  // (remainder + n) / divisor, for n < kChunk.
  struct Divider {
    uint32_t twice_start;
    uint32_t reciprocal;  // 2^31 / divisor, rounded up: exact for dividends under 2^18

    COMET_DEVICE static Divider of(uint64_t remainder, uint64_t divisor) {
      const uint32_t small = uint32_t(lesser<uint64_t>(divisor, kChunk));
      const uint32_t start = small - uint32_t(lesser<uint64_t>(divisor - remainder, small));
      return {2 * start, divide_up(1u << 31, small)};
    }
    COMET_DEVICE uint32_t quotient(uint32_t n) const { return __umulhi(2 * n + twice_start, reciprocal); }
  };

  uint64_t first_;
  uint64_t minus_count_;
  Divider runs_;
  Divider wraps_;
  Grouping grouping_;
  uint32_t padding_;  // named, so that a copy reads nothing unwritten
};

// What is the same for every thread and slow to find. It lives in shared memory.
struct ChunkView {
  AxisView steps;
  AxisView centres;
  uint64_t centres_at;
  Dither dither;

  // The first three warps work side by side. A barrier must pass before the view is read.
  COMET_DEVICE void prepare(const Header& header, uint64_t chunk) {
    if (thread_index() == 0) {
      steps = AxisView::of(header.step_axis, chunk);
    } else if (thread_index() == kWarp) {
      centres = AxisView::of(header.centre_axis, chunk);
      centres_at = header.centres_at();
    } else if (thread_index() == 2 * kWarp) {
      dither = Dither::of(header.seed, chunk);
    }
  }
};

}  // namespace comet::cuda

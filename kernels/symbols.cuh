// From a thread's run of 32 residuals to the bytes that Huffman's code takes.
#pragma once

#include "../src/plan.h"
#include "chunk.cuh"
#include "collective.cuh"

namespace comet::cuda {

// The shift of this thread's block. The whole warp takes part, and waits for its slowest block.
COMET_DEVICE int block_shift(const Share& run, Window window, int patience) {
  int32_t least = INT32_MAX, most = INT32_MIN;
#pragma unroll
  for (uint32_t residual : run.at) {
    least = lesser(least, int32_t(residual));
    most = greater(most, int32_t(residual));
  }
  const int own = covering_shift(window, int32_t(least - window.origin), int32_t(most - window.origin));
  ShiftSearch search(reduce<kLanes>(own, [](uint32_t a, uint32_t b) { return greater(a, b); }), patience);
#pragma unroll 1
  while (warp_max(search.goes_on())) {
    const int shift = greater(search.next, 0);
    const uint32_t low = window.low(shift), limit = 1u << (window.width + shift);
    uint32_t misses = 0;
#pragma unroll
    for (uint32_t residual : run.at) misses += residual - low >= limit;
    misses = reduce<kLanes>(misses, [](uint32_t a, uint32_t b) { return a + b; });
    if (search.goes_on()) search.take(int(misses));
  }
  return search.best;
}

// Calls take(index, symbol) for each symbol of the run. Returns a bit for each residual that escapes.
template <int kWidth, class Take>
COMET_DEVICE uint32_t for_each_symbol(const Share& run, uint32_t low, int shift, Take take) {
  constexpr int kFields = 8 / kWidth;
  uint32_t escaped = 0;
#pragma unroll
  for (int index = 0; index < kShare / kFields; ++index) {
    uint32_t symbol = 0;
#pragma unroll
    for (int field = 0; field < kFields; ++field) {
      const int k = index * kFields + field;
      const uint32_t z = (run.at[k] - low) >> shift;
      if (z >= 1 << kWidth) escaped |= 1u << k;
      symbol += z % (1 << kWidth) << field * kWidth;
    }
    take(index, symbol);
  }
  return escaped;
}

// Where the blocks' low bits lie. Lane b of every warp brings the shift of block b.
struct LowBitsLayout {
  int own_shift;  // of this thread's block
  int own_at;     // in words, from the first block's
  int words;

  COMET_DEVICE static LowBitsLayout of(uint32_t lane_shift) {
    const uint32_t end = inclusive_sum(lane_shift);
    return {int(from_lane(lane_shift, own_block())), int(from_lane(end - lane_shift, own_block())) * kLanes,
            int(from_lane(end, kWarp - 1)) * kLanes};
  }
};

}  // namespace comet::cuda

// From a thread's run of 32 residuals to the bytes that Huffman's code takes.
#pragma once

#include "../src/plan.h"
#include "chunk.cuh"
#include "collective.cuh"

namespace comet::cuda {

// The largest bit section, a word of padding, and the three words that a reader holds at its end.
constexpr int kSectionWords = kMaxHuffmanBytes / 4 + 4;
constexpr int kShiftWords = sizeof(Shifts) / 4;

// The least and the greatest residual of a run.
struct Extremes {
  int32_t least = INT32_MAX, most = INT32_MIN;

  COMET_DEVICE explicit Extremes(const Share& run) {
#pragma unroll
    for (uint32_t residual : run.at) {
      least = lesser(least, int32_t(residual));
      most = greater(most, int32_t(residual));
    }
  }

  // Whether the run is sure to lie among the 2^bits residuals from `low`.
  COMET_DEVICE bool lie_within(uint32_t low, int bits) const {
    return (most - low) >> bits == 0 && least - low <= most - low;
  }
};

// A bit for each residual of the run that lies outside the 2^bits from `low`.
COMET_DEVICE uint32_t escapes_of(const Share& run, uint32_t low, int bits) {
  const uint32_t to_top = opaque_power_of_two(31 - bits);
  uint32_t escaped = 0;
#pragma unroll
  for (int k = kShare - 1; k >= 0; --k) {
    escaped = __funnelshift_l(lesser(run.at[k] - low, 1u << bits) * to_top, escaped, 1);
  }
  return escaped;
}

struct Fit {
  int shift;         // of this thread's block
  uint32_t escaped;  // of its run, at that shift
};

// The whole warp takes part, and waits for its slowest block.
COMET_DEVICE Fit fit_window(const Share& run, Extremes extremes, Window window, int patience) {
  const int own =
      covering_shift(window, int32_t(extremes.least - window.origin), int32_t(extremes.most - window.origin));
  ShiftSearch search(reduce<kLanes>(own, [](uint32_t a, uint32_t b) { return greater(a, b); }), patience);
  uint32_t escaped = 0;
  if (!extremes.lie_within(window.low(search.best), window.width + search.best)) {
    escaped = escapes_of(run, window.low(search.best), window.width + search.best);
  }
#pragma unroll 1
  while (warp_max(search.goes_on())) {
    const int shift = greater(search.next, 0);
    const uint32_t tried = escapes_of(run, window.low(shift), window.width + shift);
    const uint32_t misses = reduce<kLanes>(__popc(tried), [](uint32_t a, uint32_t b) { return a + b; });
    if (search.goes_on()) search.take(int(misses));
    if (search.best == shift) escaped = tried;
  }
  return {search.best, escaped};
}

// Calls take(index, symbol) for each symbol of the run. One multiply-add brings a field to the top of a word,
// without the bits above it, and one funnel shift moves it into its symbol.
template <int kWidth, class Take>
COMET_DEVICE void for_each_symbol(const Share& run, uint32_t low, int shift, Take take) {
  constexpr int kFields = 8 / kWidth;
  const int up = 32 - kWidth - shift;
  const uint32_t factor = opaque_power_of_two(up), offset = (0 - low) << up;
#pragma unroll
  for (int index = 0; index < kShare / kFields; ++index) {
    uint32_t symbol = 0;
#pragma unroll
    for (int field = kFields - 1; field >= 0; --field) {
      symbol = __funnelshift_l(run.at[index * kFields + field] * factor + offset, symbol, kWidth);
    }
    take(index, symbol);
  }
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

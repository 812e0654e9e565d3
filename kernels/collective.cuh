// The warp and block layers: sums and reductions. Every thread of the warp or block must take part.
#pragma once

#include "device.cuh"

namespace comet::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

COMET_DEVICE uint32_t from_lane(uint32_t value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

// A bit for each lane that votes yes.
COMET_DEVICE uint32_t lanes_where(bool vote) { return __ballot_sync(kAllLanes, vote); }
COMET_DEVICE bool any_lane(bool vote) { return __any_sync(kAllLanes, vote); }

COMET_DEVICE uint64_t wide_from_lane(uint64_t value, int lane) {
  return uint64_t(from_lane(uint32_t(value >> 32), lane)) << 32 | from_lane(uint32_t(value), lane);
}

COMET_DEVICE float from_partner(float value, int flipped) {
  return bit_cast<float>(__shfl_xor_sync(kAllLanes, bit_cast<uint32_t>(value), flipped));
}
COMET_DEVICE double from_partner(double value, int flipped) {
  const auto bits = bit_cast<uint64_t>(value);
  const uint64_t low = __shfl_xor_sync(kAllLanes, uint32_t(bits), flipped);
  const uint64_t high = __shfl_xor_sync(kAllLanes, uint32_t(bits >> 32), flipped);
  return bit_cast<double>(high << 32 | low);
}

COMET_DEVICE uint32_t inclusive_sum(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
#ifdef __CUDA_ARCH__
    // The shuffle itself says whether a lane lies that far before, which CUDA's intrinsic hides.
    asm volatile("{.reg .u32 v; .reg .pred p; shfl.sync.up.b32 v|p, %0, %1, 0, -1; @p add.u32 %0, %0, v;}"
                 : "+r"(value)
                 : "r"(distance));
#else
    const uint32_t before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
#endif
  }
  return value;
}

template <class Combine>
COMET_DEVICE uint32_t reduce(uint32_t value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
COMET_DEVICE uint32_t warp_max(uint32_t value) {
  return reduce(value, [](uint32_t a, uint32_t b) { return greater(a, b); });
}
COMET_DEVICE uint32_t warp_min(uint32_t value) { return ~warp_max(~value); }
COMET_DEVICE uint32_t warp_sum(uint32_t value) {
  return reduce(value, [](uint32_t a, uint32_t b) { return a + b; });
}
#else
COMET_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }
COMET_DEVICE uint32_t warp_min(uint32_t value) { return __reduce_min_sync(kAllLanes, value); }
COMET_DEVICE uint32_t warp_sum(uint32_t value) { return __reduce_add_sync(kAllLanes, value); }
#endif

struct Sums {
  uint32_t before;  // over the threads before this one
  uint32_t total;
};

struct ScanStorage {
  uint32_t warp_totals[kWarps];
};

// Holds a barrier. Another must pass before `storage` is used again.
COMET_DEVICE Sums block_sums(uint32_t value, ScanStorage& storage) {
  const uint32_t inclusive = inclusive_sum(value);
  if (lane_index() == kWarp - 1) storage.warp_totals[warp_index()] = inclusive;
  __syncthreads();
  const uint32_t total = lane_index() < kWarps ? storage.warp_totals[lane_index()] : 0;
  return {warp_sum(lane_index() < warp_index() ? total : 0) + inclusive - value, warp_sum(total)};
}

}  // namespace comet::cuda

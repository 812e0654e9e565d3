// The kernel that divides a decoded softmax's rows by their sums.
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {};

// A warp takes a row.
__global__ void __launch_bounds__(kThreads, 4) renormalise_kernel(const Output output, uint64_t rows) {
  static_assert(kRowLanes == kWarp);
  const uint32_t length = output.mapping.row;
  visit_float(output.mapping.dtype, [&](auto element) {
    using E = decltype(element);
#pragma unroll 1
    for (uint64_t number = blockIdx.x * kWarps + warp_index(); number < rows; number += gridDim.x * kWarps) {
      auto* row = static_cast<typename E::Stored*>(output.values) + number * length;
      typename E::Real sum = 0;
#pragma unroll 8
      for (uint32_t i = lane_index(); i < length; i += kWarp) sum += E::load(row[i]);
#pragma unroll
      for (int distance = kWarp / 2; distance; distance /= 2) sum += from_partner(sum, distance);
      const uint32_t divided = is_usable_sum(sum) ? length : 0;
#pragma unroll 2
      for (uint32_t i = lane_index(); i < divided; i += kWarp) row[i] = E::store(E::load(row[i]) / sum);
    }
  });
}

}  // namespace

void launch_renormalise(const Output& output, uint64_t count, Target target) {
  constexpr uint64_t kMostBlocks = 1 << 16;
  const uint64_t rows = count / output.mapping.row;
  launch<Storage>("launch the renormalise kernel", renormalise_kernel,
                  lesser(divide_up<uint64_t>(rows, kWarps), kMostBlocks), target, output, rows);
}

}  // namespace comet::cuda

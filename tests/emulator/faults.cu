// One small kernel that reverses a block's values, with a fault planted in it by name. It prints what came of
// the launch, and test_faults.py holds the emulator to catching each.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "../../kernels/collective.cuh"

using namespace comet::cuda;

namespace {

enum Fault {
  kNone,
  kMissingBarrier,
  kMissingSecondBarrier,
  kMissingWarpBarrier,
  kWarpBarrierForBlock,
  kUnwrittenShared,
  kSharedOverrun,
  kMemberOverrun,
  kGlobalOverrun,
  kMisalignedLoad,
  kSkippedBarrier,
  kDivergentBarriers,
  kSkippedShuffle,
  kDivergentShuffles,
  kWrongMask,
  kWideShift,
  kEmptyGrid,
  kTooManyThreads,
  kTooMuchShared,
};

const std::vector<std::string> kNames = {"none",
                                         "missing-barrier",
                                         "missing-second-barrier",
                                         "missing-warp-barrier",
                                         "warp-barrier-for-block",
                                         "unwritten-shared",
                                         "shared-overrun",
                                         "member-overrun",
                                         "global-overrun",
                                         "misaligned-load",
                                         "skipped-barrier",
                                         "divergent-barriers",
                                         "skipped-shuffle",
                                         "divergent-shuffles",
                                         "wrong-mask",
                                         "wide-shift",
                                         "empty-grid",
                                         "too-many-threads",
                                         "too-much-shared"};

constexpr int kGrid = 4;

struct Storage {
  uint32_t values[kThreads];
  uint32_t spare;
};

// `order` counts the threads that have started, and then lists them.
__global__ void reverse(const uint32_t* in, uint32_t* out, uint32_t* order, Fault fault) {
  Storage& storage = shared_storage<Storage>();
  const int t = thread_index(), index = blockIdx.x * kThreads + t;
  order[1 + atomicAdd(order, 1u)] = index;
  uint32_t value = load_wide<4>(in + 4 * index + (fault == kMisalignedLoad)).at[0];

  if (fault != kSkippedShuffle || t % 2)
    value = __shfl_sync(fault == kWrongMask ? 0xffff : kAllLanes, value, t);
  if (fault == kDivergentShuffles && t % 2) value = __shfl_sync(kAllLanes, value, t);
  if (fault == kDivergentShuffles && t % 2 == 0) value = __shfl_sync(kAllLanes, value, t);
  if (fault == kWideShift) value >>= t;

  storage.values[t + (fault == kMemberOverrun)] = value;
  if (fault == kSharedOverrun && t == 0) reinterpret_cast<uint32_t*>(shared_memory)[sizeof storage / 4] = 0;
  if (fault == kSkippedBarrier && t == 0) return;
  if (fault == kDivergentBarriers && t < kWarp) __syncthreads();
  // Without the first barrier a read would come before any write, which is a different error.
  __syncthreads();
  storage.values[t] += 1;
  if (fault != kMissingWarpBarrier) __syncwarp();
  out[index] = storage.values[t ^ 1];
  if (fault == kWarpBarrierForBlock) __syncwarp();
  if (fault != kMissingBarrier && fault != kWarpBarrierForBlock) __syncthreads();
  value = storage.values[kThreads - 1 - t] + (fault == kUnwrittenShared ? storage.spare : 0);
  if (fault != kMissingSecondBarrier) __syncthreads();
  storage.values[t] = value;
  out[index + (fault == kGlobalOverrun)] = value;
}

}  // namespace

int main(int, char** arguments) {
  int fault = 0;
  while (kNames.at(fault) != arguments[1]) ++fault;
  std::vector<uint32_t> in(4 * kGrid * kThreads + 4), out(kGrid * kThreads), order(1 + out.size());
  for (size_t k = 0; k < out.size(); ++k) in[4 * k] = k;

  cudaLaunchConfig_t config = {};
  config.gridDim = fault == kEmptyGrid ? 0 : kGrid;
  config.blockDim = fault == kTooManyThreads ? 1056 : kThreads;
  config.dynamicSmemBytes = fault == kTooMuchShared ? kMaxSharedBytes + 1 : sizeof(Storage);
  const cudaError_t error =
      cudaLaunchKernelEx(&config, reverse, in.data(), out.data(), order.data(), Fault(fault));
  if (error != cudaSuccess) {
    fprintf(stderr, "%s\n", cudaGetErrorString(error));
    return EXIT_FAILURE;
  }
  for (size_t k = 0; k < out.size(); ++k) printf("%u %u\n", out[k], order[1 + k]);
}

// The kernel that finds the unit of a softmax's bound.
#include "collective.cuh"
#include "rows.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

constexpr int kMostBlocks = 1024;

// A warp takes a row of adjacent values, and a thread any other row.
COMET_SHARED int threads_a_row(const ConfidenceJob& job) { return job.axis.inner == 1 ? kWarp : 1; }

template <class E>
COMET_DEVICE void tally_rows(const ConfidenceJob& job, Tally& own) {
  using Real = typename E::Real;
  const uint64_t inner = job.axis.inner, length = job.axis.count;
  const int team = threads_a_row(job), member = thread_index() % team;
  const uint64_t rows = job.rows(), teams = gridDim.x * (kThreads / team);
#pragma unroll 1
  for (uint64_t row = (blockIdx.x * kThreads + thread_index()) / team; row < rows; row += teams) {
    const auto* values =
        static_cast<const typename E::Stored*>(job.values) + row + row / inner * inner * (length - 1);
    Real largest = -infinity<Real>();
    for_each_in_row<E>(values, length, inner, member, team, [&](Real x) { largest = greater(x, largest); });
#pragma unroll 1
    for (int distance = 1; distance < team; distance *= 2) {
      largest = greater(from_partner(largest, distance), largest);
    }
    if (member == 0) job.add_row(largest, own);
  }
}

// One thread of each block calls this. The last of them has the sums of all rows.
COMET_DEVICE void hand_in(const ConfidenceJob& job, const Tally& block) {
  SharedTally& shared = *job.shared;
#pragma unroll
  for (int word = 0; word < Tally::kWords; ++word) atomicAdd(&shared.tally.words[word], block.words[word]);
  __threadfence();
  if (atomicAdd(&shared.blocks, 1ull) + 1 < gridDim.x) return;
  __threadfence();
  Tally all;
#pragma unroll
  for (int word = 0; word < Tally::kWords; ++word)
    all.words[word] = atomicAdd(&shared.tally.words[word], 0ull);
  shared = {};
  job.set_unit(all);
}

__global__ void __launch_bounds__(kThreads, 2) confidence_kernel(const ConfidenceJob job) {
  Tally& block = shared_storage<Tally>();
  if (thread_index() < Tally::kWords) block.words[thread_index()] = 0;
  __syncthreads();
  Tally own = {};
  visit_float(job.dtype, [&](auto element) { tally_rows<decltype(element)>(job, own); });
#pragma unroll
  for (int word = 0; word < Tally::kWords; ++word) {
    if (own.words[word]) atomicAdd(&block.words[word], own.words[word]);
  }
  __syncthreads();
  if (thread_index() == 0) hand_in(job, block);
}

}  // namespace

void launch_measure(const ConfidenceJob& job, Target target) {
  const uint64_t blocks = divide_up<uint64_t>(job.rows(), kThreads / threads_a_row(job));
  launch<Tally>("launch the confidence kernel", confidence_kernel, lesser<uint64_t>(blocks, kMostBlocks),
                target, job);
}

}  // namespace comet::cuda

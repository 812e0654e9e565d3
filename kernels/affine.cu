// The kernels that find a norm's lines, and that open and close the gaps at its activation's thresholds.
#include "axis.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {
  AxisView axis;
};

__global__ void __launch_bounds__(kThreads, 2) lines_kernel(const LinesJob job) {
  const uint64_t entry = uint64_t(blockIdx.x) * kThreads + thread_index();
  if (entry >= job.entries) return;
  visit_float(job.dtype, [&](auto element) { job.set_line<typename decltype(element)::Real>(entry); });
}

// A block takes a chunk. A thread takes adjacent values, which mostly share their gaps.
__global__ void __launch_bounds__(kThreads, 2) gaps_kernel(const GapJob job) {
  constexpr int kAdjacent = 4;
  Storage& storage = shared_storage<Storage>();
  if (thread_index() == 0) storage.axis = AxisView::of(job.axis, blockIdx.x);
  __syncthreads();
  const AxisView axis = storage.axis;
  const uint64_t start = uint64_t(blockIdx.x) * kChunk;
  const int count = int(lesser<uint64_t>(job.count - start, kChunk));
  visit_gap_map(job, [&](auto element, auto map) {
    using E = decltype(element);
    const auto* values = static_cast<const typename E::Stored*>(job.values) + start;
    const auto* sides = static_cast<const typename E::Stored*>(job.sides) + start;
    auto* results = static_cast<typename E::Stored*>(job.results) + start;
#pragma unroll 1
    for (int first = kAdjacent * thread_index(); first < count; first += kAdjacent * kThreads) {
      const int end = lesser(first + kAdjacent, count);
      for (int position = first; position < end;) {
        const uint64_t entry = axis.entry(position);
        const Gaps<E> gaps(job, entry);
        do {
          results[position] = gaps.template map<decltype(map)::value>(values[position], sides[position]);
        } while (++position < end && axis.entry(position) == entry);
      }
    }
  });
}

}  // namespace

void launch_measure(const LinesJob& job, Target target) {
  const uint64_t blocks = divide_up<uint64_t>(job.entries, kThreads);
  launch<Storage>("launch the lines kernel", lines_kernel, blocks, target, job);
}

void launch_measure(const GapJob& job, Target target) {
  launch<Storage>("launch the gaps kernel", gaps_kernel, job.chunks(), target, job);
}

}  // namespace comet::cuda

// The kernels that find a norm's scales and shifts, and check its output against them.
#include "chunk.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {
  AxisView axis;
};

__global__ void __launch_bounds__(kThreads, 2) lines_kernel(const AffineJob job) {
  const uint64_t entry = uint64_t(blockIdx.x) * kThreads + thread_index();
  if (entry >= job.axis.count) return;
  visit_float(job.dtype, [&](auto element) { job.set_line<typename decltype(element)::Real>(entry); });
}

// A block takes a chunk.
__global__ void __launch_bounds__(kThreads, 2) mismatches_kernel(const AffineJob job) {
  Storage& storage = shared_storage<Storage>();
  if (thread_index() == 0) storage.axis = AxisView::of(job.axis, blockIdx.x);
  __syncthreads();
  const AxisView axis = storage.axis;
  const uint64_t start = uint64_t(blockIdx.x) * kChunk;
  const int count = int(lesser<uint64_t>(job.count - start, kChunk));
  visit_float(job.dtype, [&](auto element) {
    using E = decltype(element);
    using Real = typename E::Real;
    const auto* x = static_cast<const typename E::Stored*>(job.x) + start;
    const auto* z = static_cast<const typename E::Stored*>(job.z) + start;
    int32_t mismatch = 0;
#pragma unroll 8
    for (int position = thread_index(); position < count; position += kThreads) {
      const uint64_t entry = axis.entry(position);
      const Real line = E::load(x[position]) * job.section<Real>(0)[entry] + job.section<Real>(1)[entry];
      mismatch |= is_mismatch(E::load(z[position]), line);
    }
    const bool any = __syncthreads_or(mismatch);
    if (thread_index() == 0) job.section<Real>(3)[blockIdx.x] = Real(any);
  });
}

}  // namespace

void launch_measure(const AffineJob& job, Target target) {
  const uint64_t blocks = divide_up<uint64_t>(job.axis.count, kThreads);
  launch<Storage>("launch the lines kernel", lines_kernel, blocks, target, job);
  launch<Storage>("launch the mismatches kernel", mismatches_kernel, job.chunks(), target, job);
}

}  // namespace comet::cuda

// The kernel that finds a norm's lines.
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {};

__global__ void __launch_bounds__(kThreads, 2) lines_kernel(const LinesJob job) {
  const uint64_t entry = uint64_t(blockIdx.x) * kThreads + thread_index();
  if (entry >= job.entries) return;
  visit_float(job.dtype, [&](auto element) { job.set_line<typename decltype(element)::Real>(entry); });
}

}  // namespace

void launch_measure(const LinesJob& job, Target target) {
  const uint64_t blocks = divide_up<uint64_t>(job.entries, kThreads);
  launch<Storage>("launch the lines kernel", lines_kernel, blocks, target, job);
}

}  // namespace comet::cuda

// The decoder for a job with a mapping, which costs registers that the plain kernel cannot spare.
#include "decoder.cuh"

namespace comet::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, 2)
    decode_mapped_kernel(const DecodeJob job, const Portion portion) {
  decode_chunks<true>(job, portion, shared_storage<Storage>());
}

}  // namespace

void launch_decode_mapped(const DecodeJob& job, void* stages, Target target) {
  launch_decoder(decode_mapped_kernel, job, stages, target);
}

}  // namespace comet::cuda

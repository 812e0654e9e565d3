// The encoder's third kernel for a job with a map, whose code the plain kernel does without.
#include "encoder.cuh"

namespace comet::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    encode_mapped_kernel(const EncodeJob job, const Workspace* __restrict__ workspace, Placed* placed,
                         int shared_bytes) {
  encode_chunks<true>(job, *workspace, placed, shared_bytes);
}

}  // namespace

void launch_encode_mapped(const EncodeJob& job, Workspace* workspace, Target target) {
  launch_encoder(encode_mapped_kernel, job, workspace, target);
}

}  // namespace comet::cuda

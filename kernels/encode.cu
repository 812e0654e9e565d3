// The encoder's third kernel.
#include "encoder.cuh"

namespace comet::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    encode_kernel(const EncodeJob job, const Workspace* __restrict__ workspace, Placed* placed,
                  int shared_bytes) {
  encode_chunks<false>(job, *workspace, placed, shared_bytes);
}

}  // namespace

void launch_encode(const EncodeJob& job, Workspace* workspace, Target target) {
  launch_encoder(encode_kernel, job, workspace, target);
}

}  // namespace comet::cuda

// The encoder's third kernel: a block for each chunk.
#include "encoder.cuh"

namespace comet::cuda {
namespace {

// `placed` is the one part of the workspace that the kernel writes.
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    encode_kernel(const EncodeJob job, const Workspace* __restrict__ workspace, uint32_t* placed) {
  ChunkEncoder<false>(job, *workspace, blockIdx.x, shared_storage<Storage>()).run();
  if (job.receipt && thread_index() == 0) {
    send_receipt(job, workspace->header, placed);
  }
}

}  // namespace

void launch_encode(const EncodeJob& job, Workspace* workspace, Target target) {
  launch<Storage>("launch the encode kernel", encode_kernel, job.header.chunks(), target, job,
                  static_cast<const Workspace*>(workspace), &workspace->placed);
}

}  // namespace comet::cuda

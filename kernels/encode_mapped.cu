// The encoder's third kernel for a job with a map. A block takes chunk after chunk through its stage. That
// loop costs registers, which the plain kernel cannot spare.
#include "encoder.cuh"

namespace comet::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, 2)
    encode_mapped_kernel(const EncodeJob staged, const void* tensor, const Workspace* __restrict__ workspace,
                         uint32_t* placed) {
  void* stage = own_stage(const_cast<void*>(staged.values), value_bytes(staged.header.dtype));
#pragma unroll 1
  for (uint32_t chunk = blockIdx.x; chunk < staged.header.chunks(); chunk += gridDim.x) {
    map_chunk(staged.mapping, tensor, uint64_t(chunk) * kChunk, staged.header.values_in(chunk), stage);
    ChunkEncoder<true>(staged, *workspace, chunk, shared_storage<Storage>()).run();
    __syncthreads();
  }
  if (staged.receipt && thread_index() == 0) {
    send_receipt(staged, workspace->header, placed);
  }
}

}  // namespace

void launch_encode_mapped(const EncodeJob& job, Workspace* workspace, void* stages, Target target) {
  EncodeJob staged = job;
  staged.values = stages;
  launch<Storage>("launch the kernel that maps and encodes", encode_mapped_kernel,
                  blocks_to_encode(job, target), target, staged, job.values,
                  static_cast<const Workspace*>(workspace), &workspace->placed);
}

}  // namespace comet::cuda

// The decoder, a single kernel.
#include "decoder.cuh"

namespace comet::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode_kernel(const DecodeJob job, const Portion portion) {
  decode_chunks<false>(job, portion, shared_storage<Storage>());
}

}  // namespace

void launch_decode(const DecodeJob& job, Target target) {
  launch_decoder(decode_kernel, job, nullptr, target);
}

}  // namespace comet::cuda

// The decoder, a single kernel.
#include "decoder.cuh"

namespace comet::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode_kernel(const DecodeJob job, int shared_bytes) {
  decode_chunks<false>(job, shared_bytes);
}

}  // namespace

void launch_decode(const DecodeJob& job, Target target) { launch_decoder(decode_kernel, job, target); }

}  // namespace comet::cuda

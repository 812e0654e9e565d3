// The decoder for a job with a map, whose code the plain kernel does without.
#include "decoder.cuh"

namespace comet::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode_mapped_kernel(const DecodeJob job, int shared_bytes) {
  decode_chunks<true>(job, shared_bytes);
}

}  // namespace

void launch_decode_mapped(const DecodeJob& job, Target target) {
  launch_decoder(decode_mapped_kernel, job, target);
}

}  // namespace comet::cuda

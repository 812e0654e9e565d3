// Writes what decoding a job's stream would give, without the stream. A block takes a chunk.
#include "quantize.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {
  ChunkView view;
};

__global__ void __launch_bounds__(kThreads, 2)
    round_trip_kernel(const EncodeJob job, const Workspace* __restrict__ workspace, uint8_t* decoded) {
  ChunkView& view = shared_storage<Storage>().view;
  view.prepare(workspace->header, blockIdx.x);
  const int count = job.header.values_in(blockIdx.x), size = value_bytes(job.header.dtype);
  const uint64_t start = uint64_t(blockIdx.x) * kChunk * size;
  const uint8_t* values = static_cast<const uint8_t*>(job.values) + start;
  const uint64_t first = load_bits(values, 0, size);
  bool differs = false;
#pragma unroll 4
  for (int position = thread_index(); position < count; position += kThreads) {
    differs |= load_bits(values, position, size) != first;
  }
  if (__syncthreads_or(differs)) {
    const Source source = {workspace->grids(), job.header.step_axis.count > 1, view, values, count};
    visit_quantizer(job.header,
                    [&](auto quantizer) { write_decoded(quantizer, source, decoded + start, 1); });
  } else {  // a constant chunk is stored exactly
#pragma unroll 1
    for (int position = thread_index(); position < count; position += kThreads) {
      store_bits(decoded + start, position, size, first);
    }
  }
}

}  // namespace

void launch_round_trip(const EncodeJob& job, const Workspace* workspace, void* decoded, Target target) {
  launch<Storage>("launch the round-trip kernel", round_trip_kernel, job.header.chunks(), target, job,
                  workspace, static_cast<uint8_t*>(decoded));
}

}  // namespace comet::cuda

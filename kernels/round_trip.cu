// Writes what decoding a job's stream would give, without the stream.
#include "mapping.cuh"
#include "quantize.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {
  ChunkView view;
};

// `decoded` may be the source's values. Holds a barrier.
COMET_DEVICE void quantize_and_decode(const Header& header, const Source& source, uint8_t* decoded) {
  const int size = value_bytes(header.dtype);
  const uint64_t first = load_bits(source.values, 0, size);
  bool differs = false;
#pragma unroll 4
  for (int position = thread_index(); position < source.count; position += kThreads) {
    differs |= load_bits(source.values, position, size) != first;
  }
  if (__syncthreads_or(differs)) {
    visit_quantizer(header, [&](auto quantizer) { write_decoded(quantizer, source, decoded, 1); });
  } else {  // a constant chunk is stored exactly
#pragma unroll 1
    for (int position = thread_index(); position < source.count; position += kThreads) {
      store_bits(decoded, position, size, first);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    round_trip_kernel(const EncodeJob job, const Workspace* __restrict__ workspace, void* stages,
                      const Output output) {
  ChunkView& view = shared_storage<Storage>().view;
  const int size = value_bytes(job.header.dtype);
#pragma unroll 1
  for (uint64_t chunk = blockIdx.x; chunk < job.header.chunks(); chunk += gridDim.x) {
    const uint64_t start = chunk * kChunk;
    const int count = job.header.values_in(chunk);
    uint8_t* stage = job.mapping.maps() ? own_stage(stages, size) : nullptr;
    view.prepare(workspace->header, chunk);
    if (stage) {
      map_chunk(job.mapping, job.values, start, count, stage);
      __syncthreads();
    }
    const void* values = stage ? stage : static_cast<const uint8_t*>(job.values) + start * size;
    quantize_and_decode(job.header, {workspace->grids(), job.header.step_axis.count > 1, view, values, count},
                        output.mapping.maps() ? stage : static_cast<uint8_t*>(output.values) + start * size);
    if (output.mapping.maps()) {  // a thread reads what it has written itself
      unmap_chunk(output.mapping, stage, start, 0, count, output.values);
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads, 2) renormalise_kernel(const Output output, uint64_t rows) {
  const uint64_t each = divide_up<uint64_t>(rows, gridDim.x);
  renormalise(output.mapping, output.values, blockIdx.x * each, lesser((blockIdx.x + 1) * each, rows));
}

}  // namespace

void launch_round_trip(const EncodeJob& job, const Workspace* workspace, void* stages, const Output& output,
                       Target target) {
  launch<Storage>("launch the round-trip kernel", round_trip_kernel, blocks_to_encode(job, target), target,
                  job, workspace, stages, output);
  if (output.mapping.row) {
    const uint64_t rows = job.header.count / output.mapping.row;
    launch<Storage>("launch the renormalise kernel", renormalise_kernel,
                    lesser(divide_up<uint64_t>(rows, kWarps), job.header.chunks()), target, output, rows);
  }
}

}  // namespace comet::cuda

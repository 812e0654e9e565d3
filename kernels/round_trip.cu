// Writes what decoding a job's stream would give, without the stream.
#include "quantize.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {};

// A block takes a chunk. The output may be the job's values.
template <bool kMapped>
COMET_DEVICE void round_trip_chunk(const EncodeJob& job, const Workspace& workspace, const Output& output) {
  const AxisView bounds = AxisView::of(job.header.step_axis, blockIdx.x);
  const Grid<float> first_grid = workspace.grids<float>(job.header).one(0);
  const Source<kMapped> source(job, workspace, blockIdx.x, bounds, first_grid);
  const uint64_t start = uint64_t(blockIdx.x) * kChunk, all = ~uint64_t{0};
  const int size = value_bytes(job.header.dtype);
  const bool is_constant = source.is_constant();
  __syncthreads();
#pragma unroll 1
  for (int position = thread_index(); position < source.count(); position += kThreads) {
    const uint64_t bits = source.decoded_bits(position, is_constant);
    if (kMapped && output.mapping.maps()) {
      Sink<true>{output, start, size, all}.put(position, bits);
    } else {
      Sink<false>{output, start, size, all}.put(position, bits);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    round_trip_kernel(const EncodeJob job, const Workspace* __restrict__ workspace, const Output output) {
  if (job.mapping.maps()) {
    round_trip_chunk<true>(job, *workspace, output);
  } else {
    round_trip_chunk<false>(job, *workspace, output);
  }
}

}  // namespace

void launch_round_trip(const EncodeJob& job, const Workspace* workspace, const Output& output, Target target) {
  launch<Storage>("launch the round-trip kernel", round_trip_kernel, job.header.chunks(), target, job, workspace,
                  output);
}

}  // namespace comet::cuda

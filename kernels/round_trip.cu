// Writes what decoding a job's stream would give, without the stream.
#include "quantize.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {
  Rounding rounding;
  AxisView bounds;
};

// Writes a group whose words lie in registers as they would in memory.
COMET_DEVICE void store_group(const Sink<false>& sink, int position, const Group<uint32_t>& words) {
  auto* to = reinterpret_cast<uint32_t*>(sink.bytes() + position * sink.size);
  if (sink.size == 4) store_wide(to, words);
  if (sink.size == 2)
    store_wide(to, Array<uint32_t, 4>{{words.at[0], words.at[1], words.at[2], words.at[3]}});
  if (sink.size == 1) store_wide(to, Array<uint32_t, 2>{{words.at[0], words.at[1]}});
}

// A block takes a chunk, and a warp a tile at a time. The output may be the job's values.
template <bool kMapped>
__global__ void __launch_bounds__(kThreads, 2)
    round_trip_kernel(const EncodeJob job, const Workspace* __restrict__ workspace, const Output output) {
  Storage& storage = shared_storage<Storage>();
  if (thread_index() == 0) storage.bounds = AxisView::of(job.header.step_axis, blockIdx.x);
  if (thread_index() == kWarp) storage.rounding.set(job, *workspace);
  Source<kMapped> source(job, *workspace, blockIdx.x, storage.bounds, storage.rounding);
  const bool is_constant = source.is_constant();
  __syncthreads();

  const Sink<false> plain = {output, uint64_t(blockIdx.x) * kChunk, value_bytes(job.header.dtype),
                             ~uint64_t{0}};
  const Sink<true> mapped = {output, plain.start, plain.size, plain.kept};
  const bool unmaps = kMapped && output.mapping.maps();
#pragma unroll 1
  for (int first = warp_index() * kTile; first < source.count(); first += kWarps * kTile) {
    if (source.is_wide(first) && !is_constant && is_aligned(output.values, sizeof(uint4))) {
      source.fetch(first, kChunk);
      const Tile words = source.decoded_words(first);
      if (unmaps) mapped.put_tile(first, words);
#pragma unroll
      for (int block = 0; block < kTileBlocks && !unmaps; ++block) {
        store_group(plain, group_start(first, block), words.at[block]);
      }
      continue;
    }
#pragma unroll 1
    for (int position = first + lane_index(); position < lesser(first + kTile, source.count());
         position += kWarp) {
      const uint64_t bits = source.decoded_bits(position, is_constant);
      unmaps ? mapped.put(position, bits) : plain.put(position, bits);
    }
  }
}

}  // namespace

void launch_round_trip(const EncodeJob& job, const Workspace* workspace, const Output& output,
                       Target target) {
  launch<Storage>("launch the round-trip kernel",
                  job.mapping.maps() ? round_trip_kernel<true> : round_trip_kernel<false>,
                  job.header.chunks(), target, job, workspace, output);
}

}  // namespace comet::cuda

// What each of the encoder's kernels leaves for the next.
#pragma once

#include "../src/plan.h"
#include "../src/survey.h"
#include "device.cuh"
#include "launch.h"
#include "prefix_code.cuh"

namespace comet::cuda {

// A grid for each bound follows it, padded to four Reals.
struct alignas(16) Workspace {
  // From the survey. The sample's second row holds the codes that lie `lag` before those of the first.
  uint32_t sample[2][kChunk];

  // From the plan, or from the survey of a planned job. The stream's own header is not read while blocks add
  // to its size.
  Header header;
  uint32_t codes[kSymbols];
  uint32_t placed;  // the blocks whose chunks have taken their room in the stream

  // One thread calls it, with the choices made. It leaves the thresholds or the bound to set_spacing.
  COMET_DEVICE void set_header(Header chosen, uint8_t* stream) {
    constexpr int kWords = sizeof(Header) / 8, kLow = offsetof(Header, low) / 8;
    chosen.size = chosen.chunks_at();
    const auto words = bit_cast<Array<uint64_t, kWords>>(chosen);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (word != kLow) {
        reinterpret_cast<uint64_t*>(stream)[word] = reinterpret_cast<uint64_t*>(&header)[word] =
            words.at[word];
      }
    }
    placed = 0;
  }

  COMET_DEVICE void set_spacing(const EncodeJob& job, Spacing spacing) {
    const bool is_bounded = job.header.mode != Mode::kGate && job.header.mode != Mode::kInteger;
    reinterpret_cast<Header*>(job.stream)->low = header.low = is_bounded ? spacing.unit : job.header.low;
  }

  // Each thread brings its symbol's length, and `lengths` is the stream's section. Holds barriers.
  COMET_DEVICE void set_code(int length, uint8_t* lengths, CanonicalStorage& storage) {
    const int symbol = thread_index();
    codes[symbol] = table_entry(in_stream_order(canonical_place(length, storage).start), length);
    const uint32_t next = from_lane(length, lane_index() | 1);
    if (symbol % 2 == 0) lengths[symbol / 2] = uint8_t(length | next << 4);
  }

  COMET_DEVICE const void* grids() const { return this + 1; }
  template <class Real>
  COMET_DEVICE void set_grid(uint64_t entry, Grid<Real> grid) {
    store_wide(reinterpret_cast<Real*>(this + 1) + 4 * entry,
               Array<Real, 4>{{grid.step, grid.inverse, grid.limit, 0}});
  }
};

template <class Real>
COMET_DEVICE Grid<Real> load_grid(const Array<Real, 4>* from) {
  const auto pair = load_wide<2>(from->at);  // loading the padding too would take a register
  return {pair.at[0], pair.at[1], from->at[2]};
}

// The blocks of 256 values whose codes the plan is made from: as many as make one chunk.
struct Sample {
  uint64_t whole_blocks;  // in the tensor
  int blocks;
  int rows;

  COMET_SHARED explicit Sample(const EncodeJob& job)
      : whole_blocks(job.header.count / kBlock),
        blocks(!job.planned && (wants_table(job) || has_choice(job))
                   ? int(lesser<uint64_t>(whole_blocks, kBlocks))
                   : 0),
        rows(may_look_up(job) ? 2 : 1) {}

  COMET_SHARED uint64_t start(int block) const { return sample_place(block, blocks, whole_blocks) * kBlock; }
};

}  // namespace comet::cuda

// What each of the encoder's kernels leaves for the next.
#pragma once

#include "../src/plan.h"
#include "../src/survey.h"
#include "device.cuh"
#include "launch.h"
#include "prefix_code.cuh"

namespace comet::cuda {

// The grid of each bound, as three arrays that are aligned for wide loads.
template <class Real>
struct Grids {
  Real* steps;
  uint64_t stride;

  COMET_SHARED static uint64_t stride_for(const Header& header) {
    return round_up<uint64_t>(header.step_axis.count, 4);
  }

  COMET_DEVICE void set(uint64_t entry, Grid<Real> grid) const {
    steps[entry] = grid.step, steps[stride + entry] = grid.inverse, steps[2 * stride + entry] = grid.limit;
  }
  COMET_DEVICE Grid<Real> one(uint64_t entry) const {
    return {steps[entry], steps[stride + entry], steps[2 * stride + entry]};
  }
  COMET_DEVICE Group<Grid<Real>> eight(uint32_t entry) const {
    const auto row = [&](int number) { return load_wide<kGroup>(steps + number * stride + entry); };
    const Group<Real> step = row(0), inverse = row(1), limit = row(2);
    Group<Grid<Real>> grids;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) grids.at[k] = {step.at[k], inverse.at[k], limit.at[k]};
    return grids;
  }
};

// The chunks that have taken their room in a stream, and their bytes. One atomic addition changes both. The
// bytes have room for 2^40, which is more than any card's tensor has.
struct Placed {
  static constexpr int kSizeBits = 37;
  static_assert(kMaxValues / kChunk <= uint64_t{1} << (64 - kSizeBits));

  unsigned long long bits;

  COMET_DEVICE static Placed one_chunk(int bytes) { return {1ull << kSizeBits | unsigned(bytes) / 8}; }
  COMET_DEVICE uint64_t chunks() const { return bits >> kSizeBits; }
  COMET_DEVICE uint64_t bytes() const { return (bits & ((1ull << kSizeBits) - 1)) * 8; }
};

// The grids follow it.
struct alignas(16) Workspace {
  // From the survey. The sample's second row holds the codes that lie `lag` before those of the first.
  uint32_t sample[2][kChunk];

  // From the plan, or from the survey of a planned job. The header's size leaves the chunks out.
  Header header;
  uint32_t codes[kSymbols];
  Placed placed;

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
    placed = {};
  }

  COMET_DEVICE void set_spacing(const EncodeJob& job, Spacing spacing) {
    const bool is_bounded = job.header.mode != Mode::kGate && job.header.mode != Mode::kInteger;
    reinterpret_cast<Header*>(job.stream)->low = header.low = is_bounded ? spacing.unit : job.header.low;
  }

  // Each thread brings its symbol's length, and `lengths` is the stream's section. Holds barriers.
  COMET_DEVICE void set_code(int length, uint8_t* lengths, CanonicalStorage& storage) {
    const int symbol = thread_index();
    codes[symbol] = code_entry(canonical_place(length, storage).start, length);
    const uint32_t next = from_lane(length, lane_index() | 1);
    if (symbol % 2 == 0) lengths[symbol / 2] = uint8_t(length | next << 4);
  }

  template <class Real>
  COMET_DEVICE Grids<Real> grids(const Header& of_job) const {
    return {reinterpret_cast<Real*>(const_cast<Workspace*>(this) + 1), Grids<Real>::stride_for(of_job)};
  }
};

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

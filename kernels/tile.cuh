// The shape of the codec's kernels. A warp has a chunk to itself, and takes it through every stage two blocks
// at a time, in registers. Warps therefore never wait for each other.
#pragma once

#include "../src/quantizer.h"
#include "axis.cuh"
#include "collective.cuh"

namespace comet::cuda {

constexpr int kTileBlocks = 2;
constexpr int kTile = kTileBlocks * kBlock;

// A tile's codes or residuals. A lane has one group of each block.
using Tile = Array<Group<uint32_t>, kTileBlocks>;

// The position of this lane's group in a block of the tile that starts at position `first`.
COMET_DEVICE int group_start(int first, int block) { return first + block * kBlock + lane_index() * kGroup; }

// Chooses the quantizer for whole tiles, which is one of four bytes a value at most. That happens for every
// tile, so the choice is a few tests of bits, with training's dtypes and modes first.
template <bool kMapped>
class WideQuantizer {
 public:
  COMET_DEVICE explicit WideQuantizer(const Header& header)
      : header_(header), bits_(opaque(bit(header.dtype) | bit(header.mode))) {}

  COMET_DEVICE static bool serves(Dtype dtype) { return value_bytes(dtype) <= 4; }

  // No map gives narrow values, so no code is compiled for those.
  template <class Visitor>
  COMET_DEVICE void visit(Visitor visitor) const {
    if constexpr (!kMapped) {
      if (is(Dtype::kBfloat16)) return visit_as<Bfloat16>(visitor);
      if (is(Dtype::kFloat16)) return visit_as<Float16>(visitor);
      if (is(Dtype::kUint8)) return visitor(Quantizer<Integer<uint8_t>, Mode::kInteger>(header_));
      if (is(Dtype::kInt16)) return visitor(Quantizer<Integer<int16_t>, Mode::kInteger>(header_));
    }
    if (is(Dtype::kFloat32)) return visit_as<Plain<float>>(visitor);
    visitor(Quantizer<Integer<int32_t>, Mode::kInteger>(header_));
  }

 private:
  COMET_DEVICE static uint32_t bit(Dtype dtype) { return 1u << int(dtype); }
  COMET_DEVICE static uint32_t bit(Mode mode) { return 0x100u << int(mode); }

  template <class Choice>
  COMET_DEVICE bool is(Choice choice) const {
    return bits_ & bit(choice);
  }

  template <class E, class Visitor>
  COMET_DEVICE void visit_as(Visitor visitor) const {
    if (is(Mode::kDitherZeros)) return visitor(Quantizer<E, Mode::kDitherZeros>(header_));
    if (is(Mode::kDither)) return visitor(Quantizer<E, Mode::kDither>(header_));
    if (is(Mode::kNearest)) return visitor(Quantizer<E, Mode::kNearest>(header_));
    if (is(Mode::kStochasticSign)) return visitor(Quantizer<E, Mode::kStochasticSign>(header_));
    if (is(Mode::kNearestSign)) return visitor(Quantizer<E, Mode::kNearestSign>(header_));
    visitor(Quantizer<E, Mode::kGate>(header_));
  }

  const Header& header_;
  uint32_t bits_;
};

// Replaces each code by visit(code, position), one after the other, and for any dtype at any address. The
// codes move past the loop, since registers cannot be indexed.
template <class Visit>
COMET_DEVICE void for_each_singly(Tile& tile, int first, Visit visit) {
  constexpr int kCodes = kTileBlocks * kGroup;
  const auto code = [&](int k) -> uint32_t& { return tile.at[k / kGroup].at[k % kGroup]; };
#pragma unroll 1
  for (int turn = 0; turn < kCodes; ++turn) {
    const uint32_t result = visit(code(0), group_start(first, turn / kGroup) + turn % kGroup);
#pragma unroll
    for (int k = 1; k < kCodes; ++k) code(k - 1) = code(k);
    code(kCodes - 1) = result;
  }
}

// The Lorenzo predictors that look up keep a row and a block of codes, in a ring.
COMET_DEVICE int history_words(const Header& header) {
  return int(round_up<uint32_t>(header.lag, kBlock) + lesser<uint32_t>(header.lag, 1) * kBlock);
}

// Into shared memory. Ends with a barrier.
COMET_DEVICE void copy_header(const Header& from, Header& to) {
  if (const unsigned word = thread_index(); word < sizeof(Header) / 8) {
    reinterpret_cast<uint64_t*>(&to)[word] = reinterpret_cast<const uint64_t*>(&from)[word];
  }
  __syncthreads();
}

// A chunk's place in its tables. It lives in shared memory, which leaves the registers to the tile.
struct alignas(16) Axes {
  AxisView bounds, channels;

  // The whole warp calls it, and two lanes work side by side.
  COMET_DEVICE void set(const Header& header, uint64_t chunk) {
    __syncwarp();
    if (lane_index() < 2) {
      (lane_index() ? channels : bounds) = AxisView::of(lane_index() ? header.centre_axis : header.step_axis, chunk);
    }
    __syncwarp();
  }
};

// The shared memory after a kernel's Storage is divided among the warps. A card that has too little for all
// eight leaves some idle.
struct Arena {
  Axes* axes;
  uint32_t* history;
  uint32_t* words;  // 16-byte aligned
  int size;         // in words
  int worker, workers;

  template <class Storage>
  COMET_DEVICE static Arena of(const Header& header, int shared_bytes, int least_words) {
    static_assert(sizeof(Storage) % sizeof(uint4) == 0);
    constexpr int kAxesWords = sizeof(Axes) / 4;
    const int all = (shared_bytes - int(sizeof(Storage))) / 4, front = kAxesWords + history_words(header);
    const int workers = lesser(all / (front + least_words), kWarps), each = all / workers & ~3;
    const int worker = int(from_lane(warp_index(), 0));  // the compiler then knows that lanes agree on it
    uint32_t* own = reinterpret_cast<uint32_t*>(shared_memory) + sizeof(Storage) / 4 + worker * each;
    return {reinterpret_cast<Axes*>(own), own + kAxesWords, opaque_shared(own + front), each - front, worker, workers};
  }

  // The first tasks go to different blocks, so that a small tensor is spread over all multiprocessors. An idle
  // warp's first task is past every last one.
  COMET_DEVICE uint32_t first_task() const { return worker < workers ? worker * gridDim.x + blockIdx.x : UINT32_MAX; }
  COMET_DEVICE uint32_t all_workers() const { return workers * gridDim.x; }
};

}  // namespace comet::cuda

// The shape of the codec's kernels. A warp has a chunk to itself, and takes it through every stage two blocks
// at a time, in registers. Warps therefore never wait for each other.
#pragma once

#include "../src/quantizer.h"
#include "axis.cuh"
#include "collective.cuh"

namespace comet::cuda {

// Blocks of threads on a multiprocessor. Before sm_80, shared memory holds only one.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kResidentBlocks = 1;
#else
constexpr int kResidentBlocks = 2;
#endif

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
  const int16_t* centres;
  int ring;  // the history's words

  // The whole warp calls it, and two lanes work side by side.
  COMET_DEVICE void set(const Header& header, const uint8_t* stream, uint64_t chunk) {
    __syncwarp();
    if (lane_index() < 2) {
      const Axis axis = lane_index() ? header.centre_axis : header.step_axis;
      (lane_index() ? channels : bounds) = AxisView::of(axis, chunk);
    }
    if (lane_index() == 0) {
      centres = reinterpret_cast<const int16_t*>(stream + header.centres_at());
      ring = history_words(header);
    }
    __syncwarp();
  }

  COMET_DEVICE uint32_t* history() { return reinterpret_cast<uint32_t*>(this + 1); }
};

// The shared memory after a kernel's Storage is divided among the warps. A card that has too little for all
// eight leaves some idle.
struct Arena {
  Axes* axes;       // and the history after them
  uint32_t* words;  // 16-byte aligned
  int size;         // in words
  int stride;       // in words, to the next warp's
  int worker, workers;

  template <class Storage>
  COMET_DEVICE static Arena of(const Header& header, int shared_bytes, int least_words) {
    static_assert(sizeof(Storage) % sizeof(uint4) == 0);
    constexpr uint32_t kAxesWords = sizeof(Axes) / 4;
    const uint32_t all = (shared_bytes - uint32_t(sizeof(Storage))) / 4,
                   front = kAxesWords + history_words(header);
    uint32_t workers = kWarps, each = all / kWarps;
    if (each < front + least_words) each = all / (workers = all / (front + least_words));
    each &= ~3u;
    const uint32_t worker = from_lane(warp_index(), 0);  // the compiler then knows that lanes agree on it
    uint32_t* own = reinterpret_cast<uint32_t*>(shared_memory) + sizeof(Storage) / 4 + worker * each;
    return {opaque_shared(reinterpret_cast<Axes*>(own)),
            opaque_shared(own + front),
            int(each - front),
            int(each),
            int(worker),
            int(workers)};
  }
};

// Which chunks a warp takes. Adjacent chunks go to different blocks, so that a small tensor is spread over
// all multiprocessors. If there are still warps to spare, a team of them shares each chunk.
struct Schedule {
  uint32_t first_chunk;  // an idle warp's is past every last one
  uint32_t stride;
  int team_log2;
  int member;

  COMET_DEVICE static Schedule of(const Header& header, const Arena& arena, bool may_share) {
    constexpr int kMostLog2 = 2;  // a larger team saves less than it takes to join its work
    int log2 = may_share && arena.workers == kWarps ? kMostLog2 : 0;
#pragma unroll 1
    while (log2 > 0 && header.chunks() > (kWarps >> log2) * gridDim.x) --log2;
    const uint32_t first = (arena.worker >> log2) * gridDim.x + blockIdx.x;
    return {arena.worker < arena.workers ? first : UINT32_MAX, (arena.workers >> log2) * gridDim.x, log2,
            arena.worker & ((1 << log2) - 1)};
  }

  // This warp's positions in a chunk that is whole.
  COMET_DEVICE int first() const { return member * (kChunk >> team_log2); }
  COMET_DEVICE int end() const { return first() + (kChunk >> team_log2); }
};

}  // namespace comet::cuda

// Packing a thread's lane of a block at a fixed width, and the bitpack chunks that are made of such blocks.
#pragma once

#include "chunk.cuh"
#include "collective.cuh"

namespace comet::cuda {

// Gathers bits into words, lowest first.
struct BitWriter {
  uint32_t pending;
  int filled;  // under 32

  // `bits` is under 2^count, and `count` at most 32. Calls `flush` with a word that this completes.
  template <class Flush>
  COMET_DEVICE void append(uint32_t bits, int count, Flush flush) {
    const uint32_t carried = __funnelshift_l(bits, 0, filled);
    pending |= bits << filled;
    filled += count;
    if (filled >= 32) {
      flush(pending);
      pending = carried;
    }
    filled &= 31;
  }
};

// Narrow values move kBundle at a time, as one number of at most 32 bits. The block starts at
// words[block_at].
template <int kBundle>
COMET_DEVICE void pack_bundles(const Share& values, uint32_t bias, int width, uint32_t* words,
                               uint32_t block_at) {
  const uint32_t radix = opaque_power_of_two(width);
  uint32_t biases = 0;
#pragma unroll
  for (int k = 0; k < kBundle; ++k) biases = biases * radix + bias;
  BitWriter writer = {};
  uint32_t at = block_at + own_lane();
#pragma unroll
  for (int first = 0; first < kShare; first += kBundle) {
    uint32_t bundle = 0;
#pragma unroll
    for (int k = kBundle - 1; k >= 0; --k) bundle = bundle * radix + values.at[first + k];
    writer.append(bundle + biases, kBundle * width, [&](uint32_t word) {
      words[at] = word;
      at += kLanes;
    });
  }
}

// Each value + bias is under 2^width. `widest` is no less than `width`, and the same across the warp.
COMET_DEVICE void pack_lane(const Share& values, uint32_t bias, int width, int widest, uint32_t* words,
                            uint32_t block_at) {
  if (widest <= 8) {
    pack_bundles<4>(values, bias, width, words, block_at);
  } else if (widest <= 16) {
    pack_bundles<2>(values, bias, width, words, block_at);
  } else {
    pack_bundles<1>(values, bias, width, words, block_at);
  }
}

// A bundle loads the word that it ends in, and has the word before from the last bundle. No load depends on
// another, so all can be in flight at once.
template <int kBundle, class Take>
COMET_DEVICE void unpack_bundles(const uint32_t* words, uint32_t block_at, uint32_t width, Take take) {
  const uint32_t mask = low_mask(int(width));
  uint32_t before = 0;
#pragma unroll
  for (int first = 0; first < kShare; first += kBundle) {
    const uint32_t end = (first + kBundle) * width;
    const uint32_t word = width ? words[block_at + own_lane() + (end - 1) / 32 * kLanes] : 0;
    const uint32_t topmost = __funnelshift_l(before, word, 0 - end);
#pragma unroll
    for (int k = 0; k < kBundle; ++k)
      take(first + k, __funnelshift_r(topmost, 0, (k - kBundle) * width) & mask);
    before = word;
  }
}

// Calls take(k, value) for each value of this thread's lane. A width of 0 reads nothing.
template <class Take>
COMET_DEVICE void unpack_lane(const uint32_t* words, uint32_t block_at, int width, int widest, Take take) {
  if (widest <= 8) {
    unpack_bundles<4>(words, block_at, width, take);
  } else {
    unpack_bundles<1>(words, block_at, width, take);
  }
}

// Where the blocks of a bitpack body lie. Lane b of every warp brings the width of block b.
struct BitpackLayout {
  BlockWidth own;  // of this thread's block
  int own_at;      // in words
  int words;
  int widest;

  COMET_DEVICE BitpackLayout(BlockWidth lane_width, int blocks) {
    const uint32_t bits = lane_width.bits(), end = inclusive_sum(bits);
    const int first = divide_up(blocks, 4);
    own = {uint8_t(from_lane(lane_width.byte, own_block()))};
    own_at = first + int(from_lane(end - bits, own_block())) * kLanes;
    words = first + int(from_lane(end, kWarp - 1)) * kLanes;
    widest = int(warp_max(bits));
  }
};

struct BitpackStorage {
  BlockWidth widths[kBlocks];
};

class BitpackEncoder {
 public:
  static constexpr ChunkKind kKind = ChunkKind::kBitpack;

  // Holds a barrier.
  COMET_DEVICE BitpackEncoder(Tile& tile, int blocks, BitpackStorage& storage)
      : storage_(storage), blocks_(blocks), residuals_(load_lane(tile)), layout_(share_widths(), blocks) {}

  COMET_DEVICE ChunkHeader header() const { return {}; }
  COMET_DEVICE int body_bytes() const { return 4 * layout_.words; }
  COMET_DEVICE void stage() const {}

  // `words` includes the chunk's padding.
  COMET_DEVICE void write(uint32_t* body, int words) const {
    if (thread_index() < round_up(blocks_, 4)) {
      reinterpret_cast<BlockWidth*>(body)[thread_index()] = storage_.widths[thread_index()];
      if (thread_index() < words - layout_.words) body[layout_.words] = 0;
    }
    pack_lane(residuals_, layout_.own.bias(), layout_.own.bits(), layout_.widest, body, layout_.own_at);
  }

 private:
  COMET_DEVICE static Share load_lane(Tile& tile) {
    Share lane;
#pragma unroll
    for (int k = 0; k < kShare; ++k) lane.at[k] = tile.in_lane(k);
    return lane;
  }

  COMET_DEVICE BlockWidth share_widths() const {
    constexpr uint32_t kSign = 1u << 31;
    int32_t least = 0, most = 0;
#pragma unroll
    for (uint32_t residual : residuals_.at) {
      least = lesser(least, int32_t(residual));
      most = greater(most, int32_t(residual));
    }
    // The two extremes are as wide as the OR of all, and folding leaves the top bit free for the sign.
    const uint32_t own = uint32_t(most) | (least < 0 ? uint32_t(~least) | kSign : 0);
    const uint32_t all = reduce<kLanes>(own, [](uint32_t a, uint32_t b) { return a | b; });
    const uint32_t used = own_block() < blocks_ ? all : 0;
    if (own_lane() == 0) storage_.widths[own_block()] = BlockWidth::covering(used, used & ~kSign);
    __syncthreads();
    return storage_.widths[lane_index()];
  }

  BitpackStorage& storage_;
  int blocks_;
  Share residuals_;
  BitpackLayout layout_;
};

// Fills the whole tile, and leaves it settled.
COMET_DEVICE void decode_bitpack(const uint32_t* body, int blocks, Tile& tile) {
  const auto* widths = reinterpret_cast<const BlockWidth*>(body);
  const BitpackLayout layout(lane_index() < blocks ? widths[lane_index()] : BlockWidth{}, blocks);
  const uint32_t bias = layout.own.bias();
  unpack_lane(body, layout.own_at, layout.own.bits(), layout.widest,
              [&](int k, uint32_t value) { tile.in_lane(k) = value - bias; });
  __syncthreads();
}

}  // namespace comet::cuda

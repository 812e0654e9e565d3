// Blocks at a fixed width: a Huffman block's low bits, or all the bits of a bitpack block.
#pragma once

#include "collective.cuh"

namespace comet::cuda {

// A block in shared memory, where lanes can read each other's values. The padding keeps them on different
// banks when they read along the format's lanes.
struct alignas(16) SharedBlock {
  static constexpr int kQuarter = kBlock / 4;

  uint32_t words[kBlock + 4 * kLanes];

  COMET_DEVICE uint32_t& operator[](uint32_t place) { return words[place + place / kQuarter * kLanes]; }

  // The whole warp calls both.
  COMET_DEVICE void fill(const Group<uint32_t>& group) {
    __syncwarp();
    store_wide(&(*this)[lane_index() * kGroup], group);
    __syncwarp();
  }
  COMET_DEVICE Group<uint32_t> own_group() {
    __syncwarp();
    return load_wide<kGroup>(&(*this)[lane_index() * kGroup]);
  }
};

// Packs the low `width` bits of each value. A thread takes a quarter of one of the format's lanes, whose
// eight values fill `width` whole bytes.
COMET_DEVICE void pack_block(SharedBlock& block, int width, uint8_t* packed) {
  const uint32_t lane = lane_index() % kLanes, quarter = lane_index() / kLanes;
  const uint32_t* values = &block[quarter * SharedBlock::kQuarter] + lane;
  const auto put = [&](uint32_t byte, uint32_t bits) {
    const uint32_t at = quarter * width + byte;
    packed[4 * lane + at + at / 4 * (4 * kLanes - 4)] = uint8_t(bits);
  };
  if (width <= 8) {
    // Each value pushes the earlier ones down from the top of 64 bits.
    uint32_t low = 0, high = 0;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      if (k >= kGroup / 2) low = __funnelshift_r(low, high, width);
      high = __funnelshift_r(high, values[k * kLanes], width);
    }
#pragma unroll 1
    for (int byte = width - 1; byte >= 0; --byte) {
      put(byte, high >> 24);
      high = __funnelshift_l(low, high, 8);
      low <<= 8;
    }
  } else {
    // A byte has bits of two values at most.
    int used = 0;
#pragma unroll 1
    for (int byte = 0; byte < width; ++byte) {
      uint32_t bits = (values[0] & low_mask(width)) >> used;
      used += 8;
      if (used >= width) {
        used -= width;
        values += kLanes;
        if (used > 0) bits |= values[0] << (8 - used);
      }
      put(byte, bits);
    }
  }
}

// Shifts each of this lane's values up by `width`, 1 to 32, and puts its field of a packed block under it.
// `packed` is 16-byte aligned.
COMET_DEVICE void append_fields(const uint32_t* packed, int width, Group<uint32_t>& group) {
  const uint32_t start = lane_index() * width, end = start + width;
  const Group<uint32_t> last = load_wide<kLanes>(packed + (end - 1) / 32 * kLanes);
  Group<uint32_t> first = {};
  if (start / 32 != (end - 1) / 32) first = load_wide<kLanes>(packed + start / 32 * kLanes);
#pragma unroll
  for (int k = 0; k < kGroup; ++k) {
    const uint32_t topmost = __funnelshift_l(first.at[k], last.at[k], 0 - end);
    group.at[k] = __funnelshift_lc(topmost, group.at[k], width);
  }
}

}  // namespace comet::cuda

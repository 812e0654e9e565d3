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
COMET_DEVICE void pack_block(SharedBlock& block, int width, uint32_t* packed) {
  const uint32_t lane = lane_index() % kLanes, quarter = lane_index() / kLanes;
  const uint32_t* values = &block[quarter * SharedBlock::kQuarter] + lane;
  if (width <= 8) {
    // Each value pushes the earlier ones down from the top of 64 bits.
    uint32_t low = 0, high = 0;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      if (k >= kGroup / 2) low = __funnelshift_r(low, high, width);
      high = __funnelshift_r(high, values[k * kLanes], width);
    }
    if (width == 1) {
      reinterpret_cast<uint8_t*>(packed + lane)[quarter] = uint8_t(high >> 24);
      return;
    }
    // The thread writes the words that start in its quarter. The last of them ends in the next.
    const uint32_t bits = kGroup * width, end = (quarter + 1) * bits, last = (end - 1) / 32;
    const uint32_t first_word = uint32_t((uint64_t(high) << 32 | low) >> (64 - bits));
    const uint32_t next = from_lane(first_word, (lane_index() + kLanes) % kWarp);
    const uint32_t own = end - 32 * last;  // the last word's bits that are this thread's
    if (own <= bits) packed[last * kLanes + lane] = __funnelshift_r(high, next, 0 - own);
    if (own + 32 <= bits) packed[(last - 1) * kLanes + lane] = __funnelshift_r(low, high, 0 - own);
  } else {
    // A byte has bits of two values at most.
    int used = 0;
#pragma unroll 1
    for (uint32_t byte = quarter * width; byte < (quarter + 1) * width; ++byte) {
      uint32_t bits = (values[0] & low_mask(width)) >> used;
      used += 8;
      if (used >= width) {
        used -= width;
        values += kLanes;
        if (used > 0) bits |= values[0] << (8 - used);
      }
      reinterpret_cast<uint8_t*>(packed + byte / 4 * kLanes + lane)[byte % 4] = uint8_t(bits);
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

// From a block's residuals to the bytes that Huffman's code takes, and back. A lane has a group of the block.
#pragma once

#include "../src/element.h"
#include "collective.cuh"

namespace comet::cuda {

constexpr int kShiftWords = sizeof(Shifts) / 4;

// The least and the greatest residual of a group.
struct Extremes {
  int32_t least, most;

  COMET_DEVICE static Extremes of(const Group<uint32_t>& group) {
    Extremes extremes = {int32_t(group.at[0]), int32_t(group.at[0])};
#pragma unroll
    for (int k = 1; k < kGroup; ++k) {
      extremes.least = lesser(extremes.least, int32_t(group.at[k]));
      extremes.most = greater(extremes.most, int32_t(group.at[k]));
    }
    return extremes;
  }

  // Whether a window about 0 holds the group.
  COMET_DEVICE bool fit(int32_t bias, int width, int shift) const {
    return (least >> shift >= -bias) & (most >> shift < (1 << width) - bias);
  }
};

// Chooses a block's shift for the least of escapes + patience × shift. Each lane finds the shift that its own
// group needs, and then prices one candidate from how many groups need more. This is one lane's part.
class alignas(16) ShiftChoice {
 public:
  static constexpr int kBits = 4, kCandidates = 1 << kBits;
  static_assert(kCandidates == kMaxShift + 1);

  COMET_DEVICE static ShiftChoice of(Window window, int patience) {
    const int candidate = lane_index() % kCandidates;
    ShiftChoice choice = {};
    choice.up_ = 2 / float((1u << window.width) - window.bias);
    choice.down_ = window.bias ? -2 / float(window.bias) : 0;
    choice.price_ = uint32_t(patience * candidate * kCandidates + kMaxShift - candidate);
#pragma unroll
    for (int bit = 0; bit < kBits; ++bit) choice.lacks_.at[bit] = candidate >> bit & 1 ? 0 : kAllLanes;
    return choice;
  }

  // The extremes are measured from the window's origin.
  COMET_DEVICE int best(Extremes extremes) const {
    // The least shift at which the window reaches both ends is the exponent of this.
    const float reach = fmaxf((float(extremes.most) + 0.5f) * up_, (float(extremes.least) + 0.5f) * down_);
    const uint32_t needed = bit_cast<uint32_t>(clamp(reach, 1.0f, float(1 << kMaxShift))) - 0x3f800000u;
    uint32_t beyond = 0;  // the lanes that need more than the candidate, compared a bit at a time
#pragma unroll
    for (int bit = 0; bit < kBits; ++bit) {
      const uint32_t set = lanes_where(opaque(needed & 1u << (Ieee<float>::kMantissa + bit)));
      beyond = (set & beyond) | ((set | beyond) & lacks_.at[bit]);
    }
    // Where many groups have an escape they have several, and all 32 must cost more than any shift.
    const uint32_t groups = __popc(beyond), escapes = groups + groups * groups * groups / 256;
    return kMaxShift - int(warp_min(escapes * kCandidates + price_) % kCandidates);
  }

 private:
  Array<uint32_t, kBits> lacks_;  // all ones for each bit that the candidate lacks
  float up_, down_;               // twice the inverse of the window's reach on each side
  uint32_t price_;    // of the candidate without escapes, above bits that give a tie to the higher
  uint32_t padding_;  // named, so that a copy reads nothing unwritten
};

// The entries for a group's kWidth symbols in a table. Each number in the group is a field less `bias`.
template <int kWidth, class T>
COMET_DEVICE Array<T*, kWidth> entries_of(const Group<uint32_t>& group, uint32_t bias, T* table) {
  constexpr int kFields = 8 / kWidth;
  const SharedAddress start =
      opaque(address_of(table) + bias * (0xff / low_mask(kWidth) * uint32_t(sizeof(T))));
  Array<T*, kWidth> entries;
#pragma unroll
  for (int symbol = 0; symbol < kWidth; ++symbol) {
    SharedAddress address = start;
#pragma unroll
    for (int k = 0; k < kFields; ++k) {
      address += group.at[symbol * kFields + k] * (uint32_t(sizeof(T)) << k * kWidth);
    }
    entries.at[symbol] = shared_at<T>(address);
  }
  return entries;
}

// The fields in a group's kWidth symbols, each plus `addend`. A dot product takes a field out of its byte and
// adds at once.
template <int kWidth>
COMET_DEVICE Group<uint32_t> fields_of(const uint8_t* symbols, uint32_t addend) {
  constexpr int kFields = 8 / kWidth;
  Array<uint32_t, 2> words = {};
  if constexpr (kWidth == 8) {
    words = load_wide<2>(reinterpret_cast<const uint32_t*>(symbols));
  } else {
    words.at[0] = uint32_t(load_bits(symbols, 0, kWidth));
  }
  Group<uint32_t> fields;
#pragma unroll
  for (int k = 0; k < kGroup; ++k) {
    const int byte = k / kFields;
    const uint32_t bytes = words.at[byte / 4] >> k % kFields * kWidth & 0x01010101u * low_mask(kWidth);
    fields.at[k] = __dp4a(bytes, 1u << byte % 4 * 8, addend);
  }
  return fields;
}

}  // namespace comet::cuda

// The random offsets that make rounding unbiased. docs/internals/format.md specifies both kinds.
#pragma once

#include "element.h"
#include "format.h"

namespace comet {

// SplitMix64's finalizer.
COMET_SHARED uint64_t mix(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
  z = (z ^ z >> 27) * 0x94d049bb133111ebu;
  return z ^ z >> 31;
}

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15u;

// A value's dither is an int32, in units of 2^-32 of a step. One hash seeds a multiplicative generator for
// each group of eight values, so a value costs one multiplication. A dither is odd, and therefore never zero.
class Dither {
 public:
  COMET_SHARED explicit Dither(uint64_t seed) : key_(mix(seed + kGoldenRatio)) {}

  // `group` is the value's index / kGroup, modulo 2^32.
  COMET_SHARED uint32_t hash(uint32_t group) const {
    uint32_t h = uint32_t(key_) + group * 0x9e3779b1u;
    h = (h ^ h >> 16 ^ uint32_t(key_ >> 32)) * 0x21f0aaadu;
    return (h ^ h >> 15) | 1;
  }

  // Of the group's `k`th value: kMultiplier to the power k + 1.
  COMET_SHARED static constexpr uint32_t factor(int k) {
    constexpr uint32_t kSquare = kMultiplier * kMultiplier;
    return kMultiplier * (k & 1 ? kMultiplier : 1) * (k & 2 ? kSquare : 1) * (k & 4 ? kSquare * kSquare : 1);
  }

  COMET_SHARED int32_t at(uint64_t index) const {
    return int32_t(hash(uint32_t(index / kGroup)) * factor(int(index % kGroup)));
  }

 private:
  static constexpr uint32_t kMultiplier = 0x93d765ddu;

  uint64_t key_;
};

// The dither of DitherKind::kPairs, for one chunk. Stored streams have it, and no encoder writes it.
class PairDither {
 public:
  COMET_SHARED PairDither(uint64_t seed, uint64_t chunk)
      : key_(uint32_t(mix(mix(seed) + (chunk + 1) * kGoldenRatio) >> 32)) {}

  COMET_SHARED int32_t at(uint32_t position) const {
    uint32_t h = key_ + position / 2 * 0x9e3779b1u;
    h = (h ^ h >> 16) * 0x21f0aaadu;
    h = (h ^ h >> 15) * 0x735a2d97u;
    const uint32_t half = position % 2 ? h >> 16 : h;
    return int32_t((half << 17 | (key_ & 0xffu) << 9) ^ 0x80000000u);
  }

 private:
  uint32_t key_;
};

template <class Real>
COMET_SHARED Real plus_dither(Real x, float dither) {
  return exact_multiply_add(Real(dither), Real(0x1p-32), x);
}

}  // namespace comet

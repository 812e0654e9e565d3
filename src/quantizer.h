// Values to integer codes and back. All backends run exactly this arithmetic, compiled without FMA
// contraction, so they agree to the bit. Every code is decoded and checked before it is accepted.
#pragma once

#include <type_traits>

#include "element.h"
#include "format.h"

namespace comet {

// What `encode` returns for a value that must be stored exactly. Its code in the stream is 0.
constexpr int32_t kOutlier = INT32_MIN;

// A value's code, and whether it decodes to within the bound.
struct Attempt {
  int32_t code;
  int32_t accepted;  // as a bool it would keep GCC from vectorising
};

// The random bits of one chunk.
struct Dither {
  uint32_t key;

  COMET_SHARED static Dither of(uint64_t seed, uint64_t chunk) {
    return {uint32_t(mix(mix(seed) + (chunk + 1) * 0x9e3779b97f4a7c15u) >> 32)};
  }

  // Each half serves one of the two values at positions 2 × pair and 2 × pair + 1.
  COMET_SHARED uint32_t hash(uint32_t pair) const {
    uint32_t h = key + pair * 0x9e3779b1u;
    h = (h ^ h >> 16) * 0x21f0aaadu;
    return (h ^ h >> 15) * 0x735a2d97u;
  }

  // Uniform in [-1/2, 1/2). The lowest bits are the same throughout the chunk.
  COMET_SHARED float from_half(uint32_t half) const {
    return bit_cast<float>((half << 8 & 0xffff00u) | (key & 0xffu) | 0x3f800000u) - 1.5f;
  }

  COMET_SHARED float at(uint32_t position) const {
    return from_half(hash(position / 2) >> position % 2 * 16);
  }

  // SplitMix64's finalizer.
  COMET_SHARED static uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
  }
};

template <class Real>
struct Grid {
  Real step;
  Real inverse;
  Real limit;  // a code is accepted if its error is below this
};

// What holds for all the grids of one tensor; survey.h finds it.
struct Spacing {
  double unit;    // the bound, or the factor on each entry of a table of bounds; exact as a Real
  int step_bits;  // fraction bits kept in half a step, or kLattice
};

// The values are whole multiples of `unit`, which is the step, and come back exactly.
constexpr int kLattice = -1;

// Ties go to even. Out of range the result is arbitrary, and the check refuses it.
COMET_SHARED int32_t nearest_integer(float t) {
  return int32_t(bit_cast<uint32_t>(t + 0x1.8p23f) - 0x4b400000u);
}
COMET_SHARED int32_t nearest_integer(double t) { return int32_t(bit_cast<uint64_t>(t + 0x1.8p52)); }

COMET_SHARED int32_t wrapping_add(int32_t a, int32_t b) { return int32_t(uint32_t(a) + uint32_t(b)); }
COMET_SHARED int32_t negated_if(bool negate, int32_t a) { return negate ? int32_t(0u - uint32_t(a)) : a; }

// The modes with an error bound. `u` is the value's dither, which the nearest modes ignore.
template <class E, Mode M>
struct Quantizer {
  using Element = E;
  using Stored = typename E::Stored;
  using Real = typename E::Real;
  static constexpr bool kBounded = true;
  static constexpr bool kDithered = M >= Mode::kDither;
  static constexpr bool kSigned = M == Mode::kNearestSign || M == Mode::kStochasticSign;

  COMET_SHARED explicit Quantizer(const Header&) {}

  // `entry` is the value's entry in the table of bounds, or 1 without a table. A bound that is negative
  // or NaN counts as 0.
  //
  // The largest error before the cast to E is the number just under the bound, cut to `step_bits` fraction
  // bits. That is a whole number of ulps of the values at hand, so the cast cannot carry an error past it.
  COMET_SHARED static Grid<Real> grid(Real entry, Spacing spacing) {
    using I = Ieee<Real>;
    using Bits = typename I::Bits;
    const Real bound = clamp<Real>(entry * Real(spacing.unit), 0, I::kMax);
    const bool lattice = spacing.step_bits == kLattice;
    const Bits kept = ~Bits{0} << (I::kMantissa - greater(spacing.step_bits, 0));
    const Real under = lesser<Real>(bound, E::kMax / 8);
    const Real error = bit_cast<Real>((bit_cast<Bits>(under) - 1) & kept);
    const Real step = lattice ? bound : M == Mode::kStochasticSign ? error : error + error;
    const bool usable = bound >= 4 * I::kMinNormal;
    const Real inverse = 1 / (usable ? step : Real(1));
    return {usable ? step : 0, usable ? inverse : 0, lattice ? I::kTiny : bound};
  }

  COMET_SHARED Attempt attempt(Stored stored, Grid<Real> grid, float u) const {
    const Real x = E::load(stored);
    const int32_t code = candidate(x, grid.inverse, u);
    // Rounding is monotonic, so a rounded difference below the limit is below it exactly too.
    if constexpr (M == Mode::kDitherZeros) {
      // `code` has yet to make room for zero's own. That wraps only at INT32_MAX, which gives kOutlier.
      const Real dithered = E::round((Real(code) - u) * grid.step), y = x == 0 ? 0 : dithered;
      const bool accepted = (magnitude(y - x) < grid.limit) & ((y == 0) == (x == 0));
      return {x == 0 ? 0 : wrapping_add(code, code >= 0), accepted};
    } else {
      const Real y = E::round(reconstruct(code, grid.step, u));
      bool accepted = magnitude(y - x) < grid.limit;
      if constexpr (kSigned) accepted &= (y == 0) == (x == 0);
      return {code, accepted};
    }
  }

  // Whatever this accepts, attempt() accepts with the same code. It is quicker, and refuses a little more.
  // The caller vouches that is_never_zero() holds for the value's step and dither.
  COMET_SHARED Attempt quick_attempt(Stored stored, Grid<Real> grid, float u) const {
    if constexpr (M == Mode::kDitherZeros) {
      const Real x = E::load(stored);
      const int32_t code = candidate(x, grid.inverse, u);
      const Real y = E::round((Real(code) - u) * grid.step);
      const bool accepted = (magnitude(y - x) < grid.limit) & (kHasWideRange || y != 0);
      return {x == 0 ? 0 : wrapping_add(code, int32_t(~uint32_t(code) >> 31)), accepted};
    } else {
      return attempt(stored, grid, u);
    }
  }

  // Whether no dithered value can round to zero, as far as quick_attempt() relies on that. A key with a low
  // bit keeps every dither at least 2^-23 from a whole number. Without one the least step is NaN, since a
  // plain condition would make a compiler write the caller's loop twice.
  COMET_SHARED static bool is_never_zero(Real step, Dither dither) {
    const float least = bit_cast<float>(bit_cast<uint32_t>(0x1p-100f) | ((dither.key & 0xffu) - 1));
    return M != Mode::kDitherZeros || !kHasWideRange || step >= least;
  }

  COMET_SHARED int32_t encode(Stored stored, Grid<Real> grid, float u) const {
    const auto [code, accepted] = attempt(stored, grid, u);
    return accepted ? code : kOutlier;
  }

  COMET_SHARED Stored decode(int32_t code, Real step, float u) const {
    return E::store(reconstruct(code, step, u));
  }

 private:
  static constexpr bool kHasWideRange = E::kTiny <= 0x1p-126f;

  COMET_SHARED static int32_t candidate(Real x, Real inverse, Real u) {
    if constexpr (M == Mode::kNearest) {
      return nearest_integer(x * inverse);
    } else if constexpr (M == Mode::kDither || M == Mode::kDitherZeros) {
      return nearest_integer(x * inverse + u);
    } else {
      const Real offset = M == Mode::kNearestSign ? Real(-0.5) : u;
      const int32_t level = clamp(nearest_integer(magnitude(x) * inverse + offset), 0, INT32_MAX - 1);
      return x == 0 ? 0 : negated_if(x < 0, level + 1);
    }
  }

  COMET_SHARED static Real reconstruct(int32_t code, Real step, Real u) {
    if constexpr (M == Mode::kNearest) {
      return Real(code) * step;
    } else if constexpr (M == Mode::kDither) {
      return (Real(code) - u) * step;
    } else if constexpr (M == Mode::kDitherZeros) {
      // It is `code - (code > 0)` wherever the code is not 0, in fewer instructions.
      const Real y = (Real(int32_t(uint32_t(code) + (uint32_t(code) >> 31) - 1)) - u) * step;
      return code == 0 ? 0 : y;
    } else {
      // The lowest level is far above the subnormals, which are slow in the arithmetic that follows.
      const Real lowest = greater<Real>(step * Real(0x1p-30), E::kTiny);
      const Real level = magnitude(Real(code)) - Real(M == Mode::kNearestSign ? 0.5 : 1);
      const Real size = greater(level * step, lowest);
      return code == 0 ? 0 : code < 0 ? -size : size;
    }
  }
};

// Keeps only how a value compares with two thresholds, ties included, so it serves a backward formula
// whichever way that treats them. The codes are ordered so that those of one activation lie side by side.
template <class E>
struct Quantizer<E, Mode::kGate> {
  using Element = E;
  using Stored = typename E::Stored;
  using Real = typename E::Real;
  static constexpr bool kBounded = false, kDithered = false;

  Real low, high;

  COMET_SHARED explicit Quantizer(const Header& header) : low(Real(header.low)), high(Real(header.high)) {}

  COMET_SHARED static Grid<Real> grid(Real, Spacing) { return {}; }

  COMET_SHARED int32_t encode(Stored stored, Grid<Real>, float) const {
    const Real x = E::load(stored);
    const int32_t code = (x == low) - (x < low) + 2 * ((x == high) - (x > high));
    return x == x ? code : kOutlier;
  }

  COMET_SHARED Stored decode(int32_t code, Real, float) const {
    const Real tie = code == 1 ? low : high;
    const Real outside = code == -1 ? -infinity<Real>() : infinity<Real>();
    const Real between = low / 2 + high / 2;
    return E::store(code == 0 ? between : code > 0 ? tie : outside);
  }
};

template <class E>
struct Quantizer<E, Mode::kInteger> {
  using Element = E;
  using Stored = typename E::Stored;
  using Real = typename E::Real;
  static constexpr bool kBounded = false, kDithered = false;

  COMET_SHARED explicit Quantizer(const Header&) {}

  COMET_SHARED static Grid<Real> grid(Real, Spacing) { return {}; }
  COMET_SHARED int32_t encode(Stored x, Grid<Real>, float) const {
    return Stored(int32_t(x)) == x ? int32_t(x) : kOutlier;
  }
  COMET_SHARED Stored decode(int32_t code, Real, float) const { return Stored(code); }
};

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
COMET_SHARED void visit_float(Dtype dtype, Visitor visitor) {
  if (dtype == Dtype::kFloat32) {
    visitor(Plain<float>());
  } else if (dtype == Dtype::kFloat16) {
    visitor(Float16());
  } else if (dtype == Dtype::kBfloat16) {
    visitor(Bfloat16());
  } else {
    visitor(Plain<double>());
  }
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class E, class Visitor>
COMET_SHARED auto visit_mode(const Header& header, Visitor&& visitor) {
  switch (header.mode) {
    case Mode::kNearest:
      return visitor(Quantizer<E, Mode::kNearest>(header));
    case Mode::kNearestSign:
      return visitor(Quantizer<E, Mode::kNearestSign>(header));
    case Mode::kDither:
      return visitor(Quantizer<E, Mode::kDither>(header));
    case Mode::kDitherZeros:
      return visitor(Quantizer<E, Mode::kDitherZeros>(header));
    case Mode::kStochasticSign:
      return visitor(Quantizer<E, Mode::kStochasticSign>(header));
    default:
      return visitor(Quantizer<E, Mode::kGate>(header));
  }
}

// Calls `visitor` with the quantizer of the header's dtype and mode.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
COMET_SHARED auto visit_quantizer(const Header& header, Visitor&& visitor) {
  switch (header.dtype) {
    case Dtype::kFloat32:
      return visit_mode<Plain<float>>(header, visitor);
    case Dtype::kFloat16:
      return visit_mode<Float16>(header, visitor);
    case Dtype::kBfloat16:
      return visit_mode<Bfloat16>(header, visitor);
    case Dtype::kFloat64:
      return visit_mode<Plain<double>>(header, visitor);
    case Dtype::kUint8:
      return visitor(Quantizer<Integer<uint8_t>, Mode::kInteger>(header));
    case Dtype::kInt16:
      return visitor(Quantizer<Integer<int16_t>, Mode::kInteger>(header));
    case Dtype::kInt32:
      return visitor(Quantizer<Integer<int32_t>, Mode::kInteger>(header));
    default:
      return visitor(Quantizer<Integer<int64_t>, Mode::kInteger>(header));
  }
}

}  // namespace comet

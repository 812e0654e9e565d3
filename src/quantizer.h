// Values to integer codes and back. All backends run exactly this arithmetic, compiled without FMA
// contraction, so they agree to the bit. Every code is decoded and checked before it is accepted.
#pragma once

#include <type_traits>

#include "dither.h"
#include "element.h"

namespace comet {

// What code_of() returns for a value that must be stored exactly. Its code in the stream is 0.
constexpr int32_t kOutlier = INT32_MIN;

// A value's code, and whether it decodes to within the bound. The verdict is a sign bit, which a GPU gets
// from one subtraction and gathers with one shift.
struct Attempt {
  int32_t code;
  int32_t verdict;  // negative if the code is accepted

  COMET_SHARED static Attempt of(int32_t code, bool accepted) { return {code, accepted ? -1 : 0}; }

  // Rounding is monotonic, so a rounded error below the limit is below it exactly too. NaN has no sign here.
  template <class Real>
  COMET_SHARED static Attempt within(int32_t code, Real error, Real limit) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Real) == sizeof(int32_t)) return {code, bit_cast<int32_t>(magnitude(error) - limit)};
#endif
    return of(code, magnitude(error) < limit);
  }

  COMET_SHARED Attempt only_if(bool condition) const { return {code, condition ? verdict : 0}; }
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

// A zero's candidate is 0 already, and the others make room for it. That wraps only at INT32_MAX, to
// kOutlier.
template <class Real>
COMET_SHARED int32_t with_room_for_zero(int32_t code, Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    // nvcc would make five instructions of these three.
    asm("{.reg .pred p; setp.neu.f32 p, %1, 0f00000000; setp.ge.and.s32 p, %0, 0, p; @p add.s32 %0, %0, 1;}"
        : "+r"(code)
        : "f"(x));
    return code;
  }
#endif
  return wrapping_add(code, (x != 0) & (code >= 0));
}

// The modes with an error bound. The nearest modes ignore a value's dither.
template <class E, Mode M>
struct Quantizer {
  using Element = E;
  using Stored = typename E::Stored;
  using Real = typename E::Real;
  static constexpr bool kBounded = true;
  static constexpr bool kDithered = is_dithered(M), kSubtractsDither = subtracts_dither(M);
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
    const bool usable = bound >= kLeastBound;
    const Real inverse = 1 / (usable ? step : Real(1));
    const Real limit = lattice || !usable ? lesser(bound, I::kTiny) : bound;
    return {usable ? step : 0, usable ? inverse : 0, limit};
  }

  COMET_SHARED Attempt attempt(Stored stored, Grid<Real> grid, int32_t dither) const {
    const Real x = E::load(stored);
    const float u = float(dither);
    const int32_t code = candidate(x, grid.inverse, u);
    if constexpr (M == Mode::kDitherZeros) {
      const Real y = E::round(plus_dither(Real(code), -u) * grid.step);
      const Attempt attempt = Attempt::within(with_room_for_zero(code, x), y - x, grid.limit);
      if constexpr (kHasWideRange) return attempt;
      return x == 0 ? Attempt::of(0, grid.limit > 0) : attempt.only_if(y != 0);
    } else {
      const Real y = E::round(reconstruct(code, grid.step, u));
      return Attempt::within(code, y - x, grid.limit).only_if(!kSigned || (y == 0) == (x == 0));
    }
  }

  COMET_SHARED Stored decode(int32_t code, Real step, int32_t dither) const {
    return E::store(reconstruct(code, step, float(dither)));
  }

 private:
  static constexpr bool kHasWideRange = E::kTiny <= 0x1p-126f;

  // Under it only zeros have a code. Above it a step has an inverse. A dithered value is at least 2^-32 steps
  // from zero, so above it a type with a wide range cannot round one to zero, and attempt() need not look.
  static constexpr Real kLeastBound = greater<Real>(
      4 * Ieee<Real>::kMinNormal, M == Mode::kDitherZeros && kHasWideRange ? E::kTiny * 0x1p32f : 0);

  COMET_SHARED static int32_t candidate(Real x, Real inverse, float u) {
    if constexpr (M == Mode::kNearest) {
      return nearest_integer(x * inverse);
    } else if constexpr (M == Mode::kDither || M == Mode::kDitherZeros) {
      return nearest_integer(plus_dither(x * inverse, u));
    } else {
      const Real steps = magnitude(x) * inverse;
      const Real offset = M == Mode::kNearestSign ? steps - Real(0.5) : plus_dither(steps, u);
      const int32_t level = clamp(nearest_integer(offset), 0, INT32_MAX - 1);
      return x == 0 ? 0 : negated_if(x < 0, level + 1);
    }
  }

  COMET_SHARED static Real reconstruct(int32_t code, Real step, float u) {
    if constexpr (M == Mode::kNearest) {
      return Real(code) * step;
    } else if constexpr (M == Mode::kDither) {
      return plus_dither(Real(code), -u) * step;
    } else if constexpr (M == Mode::kDitherZeros) {
      // Arithmetic takes the place of choices, since a GPU has twice as many units for it.
      const Real level = Real(code), offset = plus_dither(level - saturated(level), -u);
      return exact_multiply_add(offset, saturated(magnitude(level)), Real(0)) * step;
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
  static constexpr bool kBounded = false, kDithered = false, kSubtractsDither = false;

  Real low, high;

  COMET_SHARED explicit Quantizer(const Header& header) : low(Real(header.low)), high(Real(header.high)) {}

  COMET_SHARED static Grid<Real> grid(Real, Spacing) { return {}; }

  COMET_SHARED Attempt attempt(Stored stored, Grid<Real>, int32_t) const {
    const Real x = E::load(stored);
    return Attempt::of((x == low) - (x < low) + 2 * ((x == high) - (x > high)), x == x);
  }

  COMET_SHARED Stored decode(int32_t code, Real, int32_t) const {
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
  static constexpr bool kBounded = false, kDithered = false, kSubtractsDither = false;

  COMET_SHARED explicit Quantizer(const Header&) {}

  COMET_SHARED static Grid<Real> grid(Real, Spacing) { return {}; }
  COMET_SHARED Attempt attempt(Stored x, Grid<Real>, int32_t) const {
    return Attempt::of(int32_t(x), Stored(int32_t(x)) == x && int32_t(x) != kOutlier);
  }
  COMET_SHARED Stored decode(int32_t code, Real, int32_t) const { return Stored(code); }
};

// A value's code, or kOutlier.
template <class Q>
COMET_SHARED int32_t code_of(const Q& quantizer, typename Q::Stored value, Grid<typename Q::Real> grid,
                             int32_t dither) {
  const auto [code, verdict] = quantizer.attempt(value, grid, dither);
  return verdict < 0 ? code : kOutlier;
}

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

// Exponentials and logarithms, good to a few ulps. No two math libraries agree to the bit, so these use only
// the four operations that IEEE 754 fixes. They have no branches, and none is given NaN.
#pragma once

#include "quantizer.h"

namespace comet {

template <class Real>
struct Elementary {
  // The logarithm of 0. It is far enough under the least number's for any bound to leave its exponential 0.
  static constexpr Real kLogOfZero = sizeof(Real) == 4 ? -112 : -800;

  COMET_SHARED static Real exp(Real x) {
    const bool underflows = x < kLeastArgument;  // arithmetic that underflows is slow on a CPU
    const Reduced e = reduced(underflows ? 0 : lesser<Real>(x, 80));
    const Real result = (1 + e.rest) * power_of_two(e.octaves / 2) * power_of_two(e.octaves - e.octaves / 2);
    return underflows ? 0 : result;
  }

  COMET_SHARED static Real log(Real y) {
    constexpr int kLift = 64;  // makes a subnormal normal
    const Bits least = bit_cast<Bits>(Real(0.7071067811865476));
    const Real lifted = clamp<Real>(y, 0, Real(0x1p60)) * power_of_two(kLift);
    const Bits bits = bit_cast<Bits>(lifted) + (bit_cast<Bits>(Real(1)) - least);
    const Real octaves = Real(int32_t(bits >> I::kMantissa) - I::kBias - kLift);
    const Real m = bit_cast<Real>((bits & ((Bits{1} << I::kMantissa) - 1)) + least);  // from √½ to √2
    const Real result = octaves * kLog2High + (2 * small_atanh((m - 1) / (m + 1)) + octaves * kLog2Low);
    return y > 0 ? result : kLogOfZero;
  }

  COMET_SHARED static Real tanh(Real x) {
    const Reduced e = reduced(-2 * lesser(magnitude(x), kSaturated));
    const Real power = (1 + e.rest) * power_of_two(e.octaves);
    const Real ratio = (e.octaves == 0 ? 0 - e.rest : 2 * power) / (1 + power);
    const Real size = e.octaves == 0 ? ratio : 1 - ratio;
    return x < 0 ? -size : size;
  }

  COMET_SHARED static Real atanh(Real y) {
    const bool saturated = magnitude(y) >= 1;
    const Real a = saturated ? 0 : magnitude(y), near = small_atanh(a), far = log((1 + a) / (1 - a)) / 2;
    const Real size = saturated ? kSaturated : a < Real(0.17) ? near : far;
    return y < 0 ? -size : size;
  }

  COMET_SHARED static Real sigmoid(Real x) {
    const Real power = exp(-magnitude(x)), tail = power / (1 + power);
    return x < 0 ? tail : 1 - tail;
  }

  COMET_SHARED static Real logit(Real y) {
    const Real inside = y < 1 ? greater<Real>(y, 0) : 0, result = log(inside / (1 - inside));
    return y < 1 ? result : sizeof(Real) == 4 ? kSaturated : 2 * kSaturated;
  }

 private:
  using I = Ieee<Real>;
  using Bits = typename I::Bits;
  static constexpr bool kIsFloat = sizeof(Real) == 4;
  static constexpr Real kLeastArgument = kIsFloat ? -104 : -746;
  static constexpr Real kSaturated = 24;  // within any bound of it, tanh is 1
  // The first has so few bits that its product with a number of octaves is exact.
  static constexpr Real kLog2High = Real(kIsFloat ? 0x1.63p-1 : 0x1.62e42feep-1);
  static constexpr Real kLog2Low = Real(kIsFloat ? -2.1219444005469057e-4 : 0x1.a39ef35793c76p-33);

  // e^x = 2^octaves × (1 + rest)
  struct Reduced {
    int32_t octaves;
    Real rest;
  };

  COMET_SHARED static Reduced reduced(Real x) {
    const int32_t octaves = nearest_integer(x * Real(1.4426950408889634));
    const Real r = (x - Real(octaves) * kLog2High) - Real(octaves) * kLog2Low;
    return {octaves, r * exp_series<1, 1>(r)};
  }

  COMET_SHARED static Real power_of_two(int32_t n) {
    return bit_cast<Real>(Bits(n + I::kBias) << I::kMantissa);
  }

  template <int kTerm, uint64_t kFactorial>
  COMET_SHARED static Real exp_series(Real r) {
    constexpr Real kCoefficient = Real(1.0 / kFactorial);
    if constexpr (kTerm == (kIsFloat ? 7 : 13)) {
      return kCoefficient;
    } else {
      return kCoefficient + r * exp_series<kTerm + 1, kFactorial*(kTerm + 1)>(r);
    }
  }

  template <int kPower>
  COMET_SHARED static Real atanh_series(Real square) {
    constexpr Real kCoefficient = Real(1.0 / kPower);
    if constexpr (kPower == (kIsFloat ? 9 : 21)) {
      return kCoefficient;
    } else {
      return kCoefficient + square * atanh_series<kPower + 2>(square);
    }
  }

  // Up to 0.172.
  COMET_SHARED static Real small_atanh(Real s) { return s * atanh_series<1>(s * s); }
};

}  // namespace comet

// The value types. Each names how it is `Stored` and the `Real` type that its arithmetic is done in.
// `round` gives the nearest Real that the type can hold; neither it nor `store` is ever given NaN.
#pragma once

#include "portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace comet {

COMET_SHARED float magnitude(float x) { return __builtin_fabsf(x); }
COMET_SHARED double magnitude(double x) { return __builtin_fabs(x); }

// Clamped to [0, 1].
template <class Real>
COMET_SHARED Real saturated(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) return __saturatef(x);
#endif
  return clamp<Real>(x, 0, 1);
}

// a × b + c, where the product is exact. A fused multiply-add then gives the same bits as two operations.
template <class Real>
COMET_SHARED Real exact_multiply_add(Real a, Real b, Real c) {
#ifdef __CUDA_ARCH__
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <class Real>
struct Ieee;

template <>
struct Ieee<float> {
  using Bits = uint32_t;
  static constexpr int kMantissa = 23;
  static constexpr int kBias = 127;
  static constexpr float kMinNormal = 0x1p-126f;
  static constexpr float kTiny = 0x1p-149f;
  static constexpr float kMax = 0x1.fffffep127f;
};

template <>
struct Ieee<double> {
  using Bits = uint64_t;
  static constexpr int kMantissa = 52;
  static constexpr int kBias = 1023;
  static constexpr double kMinNormal = 0x1p-1022;
  static constexpr double kTiny = 0x1p-1074;
  static constexpr double kMax = 0x1.fffffffffffffp1023;
};

// floor(log2 |x|) for normal numbers.
template <class Real>
COMET_SHARED int exponent(Real x) {
  using I = Ieee<Real>;
  return int(bit_cast<typename I::Bits>(magnitude(x)) >> I::kMantissa) - I::kBias;
}

template <class Real>
COMET_SHARED Real infinity() {
  using I = Ieee<Real>;
  return bit_cast<Real>(typename I::Bits(2 * I::kBias + 1) << I::kMantissa);
}

template <class T>
struct Plain : Ieee<T> {
  using Stored = T;
  using Real = T;

  COMET_SHARED static Real load(Stored x) { return x; }
  COMET_SHARED static Real round(Real x) { return x; }
  COMET_SHARED static Stored store(Real x) { return x; }
};

struct Bfloat16 {
  using Stored = uint16_t;
  using Real = float;
  static constexpr int kMantissa = 7;
  static constexpr float kTiny = 0x1p-133f;
  static constexpr float kMax = 0x1.fep127f;

  COMET_SHARED static Real load(Stored x) { return bit_cast<float>(uint32_t(x) << 16); }
  COMET_SHARED static Real round(Real x) {
#ifdef __CUDA_ARCH__
    // Converting a pair is one fast instruction, and leaves the result where a float has it.
    return bit_cast<float>(__floats2bfloat162_rn(0.0f, x));
#else
    const uint32_t bits = bit_cast<uint32_t>(x);
    return bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u);
#endif
  }
  COMET_SHARED static Stored store(Real x) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
    return Stored(bit_cast<uint32_t>(round(x)) >> 16);
#endif
  }
};

// The host's conversions have no branches, so that loops over them vectorise on every instruction set.
struct Float16 {
  using Stored = uint16_t;
  using Real = float;
  static constexpr int kMantissa = 10;
  static constexpr float kTiny = 0x1p-24f;
  static constexpr float kMax = 65504.0f;

  COMET_SHARED static Real load(Stored x) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(x));
#else
    const uint32_t shifted = uint32_t(x & 0x7fff) << 13;
    const float size = bit_cast<float>(shifted) * 0x1p112f;
    const uint32_t special = size > kMax ? 0x7f800000u : 0;
    return bit_cast<float>(bit_cast<uint32_t>(size) | special | uint32_t(x & 0x8000) << 16);
#endif
  }
  COMET_SHARED static Real round(Real x) {
#ifdef __CUDA_ARCH__
    return load(store(x));
#else
    const float size = round_magnitude(x);
    return __builtin_copysignf(size > kMax ? infinity<float>() : size, x);
#endif
  }
  COMET_SHARED static Stored store(Real x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
    return Stored(sign | bit_cast<uint32_t>(round_magnitude(x) * 0x1p-112f) >> 13);
#endif
  }

 private:
  // Adding a number whose ulp is float16's makes the adder do the rounding. Overflow gives 65536.
  COMET_SHARED static float round_magnitude(float x) {
    const float size = lesser(magnitude(x), 65536.0f);
    const float carrier =
        bit_cast<float>(bit_cast<uint32_t>(greater(size, 0x1p-14f)) & 0x7f800000u) * 0x1p13f;
    return (size + carrier) - carrier;
  }
};

template <class T>
struct Integer {
  using Stored = T;
  using Real = float;  // of the steps, which are present and unused
};

}  // namespace comet

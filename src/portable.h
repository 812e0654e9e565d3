// Small helpers that compile for the host and for the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Shared code is always inlined. The CPU stages are compiled once per instruction set, and the linker
// could otherwise hand an AVX-512 copy of a function to a caller on a machine without it.
#ifdef __CUDACC__
#define COMET_SHARED __host__ __device__ __forceinline__
#else
#define COMET_SHARED inline __attribute__((always_inline))
#endif

namespace comet {

// The unsigned integer as large as T.
template <class T>
using BitsOf = std::conditional_t<
    sizeof(T) == 1, uint8_t,
    std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;

template <class To, class From>
COMET_SHARED To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
COMET_SHARED constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
COMET_SHARED constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

// NaN gives `low`.
template <class T>
COMET_SHARED constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
COMET_SHARED constexpr T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
COMET_SHARED constexpr T round_up(T a, T multiple) {
  return divide_up(a, multiple) * multiple;
}

COMET_SHARED int bit_width(uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(value);
#else
  return value ? 32 - __builtin_clz(value) : 0;
#endif
}

// The lowest `bits` bits set, for 0 to 32.
COMET_SHARED constexpr uint32_t low_mask(int bits) { return uint32_t((uint64_t{1} << bits) - 1); }

}  // namespace comet

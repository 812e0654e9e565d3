// A block's residuals to the bytes that Huffman's code takes, and back.
#pragma once

#include "../plan.h"
#include "lanes.h"

namespace comet::cpu {
namespace {

// How a block sits in the window.
struct Fit {
  int shift;
  bool escapes;
  bool all_zero;
};

Fit fit_block(const uint32_t* residuals, Window window, int patience) {
  int32_t least = INT32_MAX, most = INT32_MIN;
  for (int i = 0; i < kBlock; ++i) {
    least = lesser(least, int32_t(residuals[i] - window.origin));
    most = greater(most, int32_t(residuals[i] - window.origin));
  }
  ShiftSearch search(covering_shift(window, least, most), patience);
  while (search.goes_on()) {
    const uint32_t low = window.low(search.next), limit = 1u << (window.width + search.next);
    int misses = 0;
    for (int i = 0; i < kBlock; ++i) misses += residuals[i] - low >= limit;
    search.take(misses);
  }
  const int shift = search.best;
  const uint32_t offset = window.bias << shift;
  return {shift, ((least + offset) | (most + offset)) >> (window.width + shift) != 0,
          least == most && least + window.origin == 0};
}

// Joins fields of kWidth bits pair by pair, until they fill bytes.
template <int kWidth, int kCount>
COMET_SHARED void join_fields(const uint8_t* __restrict fields, uint8_t* __restrict symbols) {
  if constexpr (kWidth == 8) {
    memcpy(symbols, fields, kCount);
  } else {
    alignas(64) uint8_t joined[kCount / 2];
    for (int i = 0; i < kCount / 2; ++i) {
      const uint16_t pair = load<uint16_t>(fields + 2 * i);
      joined[i] = uint8_t(pair | pair >> (8 - kWidth));
    }
    join_fields<2 * kWidth, kCount / 2>(joined, symbols);
  }
}

template <int kWidth>
COMET_SHARED void make_symbols(const uint32_t* __restrict residuals, uint32_t low, int shift,
                               uint8_t* __restrict symbols) {
  alignas(64) uint8_t fields[kBlock];
  for (int i = 0; i < kBlock; ++i) fields[i] = uint8_t((residuals[i] - low) >> shift & low_mask(kWidth));
  join_fields<kWidth, kBlock>(fields, symbols);
}

// Takes kCount fields of kWidth bits from the symbols in a decoding table's `entries`, by halving.
template <int kWidth, int kCount>
COMET_SHARED void split_fields(const uint16_t* __restrict entries, uint8_t* __restrict fields) {
  if constexpr (kWidth == 8) {
    for (int i = 0; i < kCount; ++i) fields[i] = uint8_t(entries[i] >> 8);
  } else if constexpr (kWidth == 4) {
    for (int i = 0; i < kCount / 2; ++i) {
      store(fields + 2 * i, uint16_t((entries[i] >> 8 & 15) | (entries[i] >> 4 & 0xf00)));
    }
  } else {
    alignas(64) uint8_t joined[kCount / 2];
    split_fields<2 * kWidth, kCount / 2>(entries, joined);
    for (int i = 0; i < kCount / 2; ++i) {
      const uint16_t both = joined[i];
      store(fields + 2 * i, uint16_t((both | both << (8 - kWidth)) & low_mask(kWidth) * 0x101));
    }
  }
}

// Without their low bits, and without what escapes add.
template <int kWidth>
COMET_SHARED void make_residuals(const uint16_t* __restrict entries, uint32_t low, int shift,
                                 uint32_t* __restrict residuals) {
  alignas(64) uint8_t fields[kBlock];
  split_fields<kWidth, kBlock>(entries, fields);
  for (int i = 0; i < kBlock; ++i) residuals[i] = (uint32_t(fields[i]) << shift) + low;
}

uint32_t count_symbols(const uint32_t* residuals, Window window, int patience, uint32_t* counts) {
  const int shift = fit_block(residuals, window, patience).shift;
  const uint32_t low = window.low(shift);
  alignas(64) uint8_t symbols[kBlock];
  visit_field_width(window.width, [&](auto width) { make_symbols<width>(residuals, low, shift, symbols); });
  for (int i = 0; i < kBlock * window.width / 8; ++i) ++counts[symbols[i]];
  uint32_t escapes = 0;
  for (int i = 0; i < kBlock; ++i) escapes += (residuals[i] - low) >> (window.width + shift) != 0;
  return 8 * (packed_bytes(shift) + sizeof(Escape) * escapes);
}

}  // namespace
}  // namespace comet::cpu

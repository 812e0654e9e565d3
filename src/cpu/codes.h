// Symbols to their Huffman codes.
#pragma once

#include "../codebook.h"
#include "lanes.h"

namespace comet::cpu {
namespace {

constexpr int kCodesAtOnce = 32;

// Replaces kCodesAtOnce symbols by their entries.
COMET_SHARED void look_up(const EncodeTable& table, uint16_t* symbols) {
#ifdef __AVX512BW__
  // The table fits in registers.
  const __m512i index = load<__m512i>(symbols);
  const auto quarter = [&](int k) {
    return _mm512_permutex2var_epi16(load<__m512i>(table.entry + 64 * k), index,
                                     load<__m512i>(table.entry + 64 * k + 32));
  };
  const __mmask32 odd = _mm512_test_epi16_mask(index, _mm512_set1_epi16(64));
  const __mmask32 high = _mm512_test_epi16_mask(index, _mm512_set1_epi16(128));
  store(symbols, _mm512_mask_blend_epi16(high, _mm512_mask_blend_epi16(odd, quarter(0), quarter(1)),
                                         _mm512_mask_blend_epi16(odd, quarter(2), quarter(3))));
#else
  // Volatile, lest the compiler take the symbols out of a vector, which is slower than loading each.
  const volatile uint16_t* each = symbols;
  for (int first = 0; first < kCodesAtOnce; first += kShorts) {
    Halves entries = {};
#pragma GCC unroll 16
    for (int k = 0; k < kShorts; ++k) entries[k] = table.entry[each[first + k]];
    store(symbols + first, entries);
  }
#endif
}

// Neighbours' codes are joined in vectors, so that the serial part has few to put.
template <int kCount>
COMET_SHARED void put_entries(const uint16_t* entries, BitWriter& to) {
  alignas(64) uint64_t fours[kCount / 4], lengths[kCount / 4];
  for (int i = 0; i < kCount; i += kShorts) {
    const Words pairs = load<Words>(entries + i);
    const auto twos = Longs((pairs >> 4 & 0xfff) | pairs >> 20 << (pairs & 15));
    const auto two_lengths = Longs((pairs & 15) + (pairs >> 16 & 15));
    store(fours + i / 4, (twos & 0xffffffff) | twos >> 32 << (two_lengths & 0xffffffff));
    store(lengths + i / 4, (two_lengths & 0xffffffff) + (two_lengths >> 32));
  }
  BitWriter writer = to;
#pragma GCC unroll 4
  for (int i = 0; i < kCount / 4; i += 2) {
    writer.put(fours[i], uint32_t(lengths[i]));
    if (__builtin_expect(writer.filled + lengths[i + 1] > BitWriter::kMostBits, 0)) writer.flush();
    writer.put(fours[i + 1], uint32_t(lengths[i + 1]));
    writer.flush();
  }
  to = writer;
}

}  // namespace
}  // namespace comet::cpu

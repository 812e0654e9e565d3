// Symbols to their Huffman codes.
#pragma once

#include "../codebook.h"
#include "lanes.h"

#ifdef __AVX512BW__
#include <immintrin.h>
#endif

namespace comet::cpu {
namespace {

#ifdef __AVX512BW__

// The table fits in registers. Neighbours' codes are joined there, so that the serial part has few to put.
class CodeWriter {
 public:
  static constexpr int kSymbolsAtOnce = 32;

  COMET_SHARED explicit CodeWriter(const EncodeTable& table) : entries_(table.entry) {}

  COMET_SHARED void put(const uint8_t* symbols, BitWriter& writer) const {
    const __m512i index = _mm512_cvtepu8_epi16(load<__m256i>(symbols));
    const auto quarter = [&](int k) {
      return _mm512_permutex2var_epi16(load<__m512i>(entries_ + 64 * k), index,
                                       load<__m512i>(entries_ + 64 * k + 32));
    };
    const __mmask32 odd = _mm512_test_epi16_mask(index, _mm512_set1_epi16(64));
    const __mmask32 high = _mm512_test_epi16_mask(index, _mm512_set1_epi16(128));
    const auto entries =
        Words(_mm512_mask_blend_epi16(high, _mm512_mask_blend_epi16(odd, quarter(0), quarter(1)),
                                      _mm512_mask_blend_epi16(odd, quarter(2), quarter(3))));
    const auto twos = Longs((entries >> 4 & 0xfff) | entries >> 20 << (entries & 15));
    const auto two_lengths = Longs((entries & 15) + (entries >> 16 & 15));
    const Longs fours = (twos & 0xffffffff) | twos >> 32 << (two_lengths & 0xffffffff);
    const Longs lengths = (two_lengths & 0xffffffff) + (two_lengths >> 32);

    const Longs next = Longs(_mm512_bsrli_epi128(__m512i(lengths), 8));
    if (_mm512_cmpgt_epu64_mask(__m512i(lengths + next), _mm512_set1_epi64(BitWriter::kMostBits))) {
      put_lanes<1>(fours, lengths, writer);
    } else {
      put_lanes<2>(fours | Longs(_mm512_bsrli_epi128(__m512i(fours), 8)) << lengths, lengths + next, writer);
    }
  }

 private:
  typedef uint32_t Words __attribute__((vector_size(64)));
  typedef uint64_t Longs __attribute__((vector_size(64)));

  // Going through memory is faster than taking the lanes out one by one, which the compiler would do.
  template <int kStep>
  COMET_SHARED static void put_lanes(Longs codes, Longs lengths, BitWriter& writer) {
    const volatile Longs stored[2] = {codes, lengths};
    const auto* lanes = reinterpret_cast<const volatile uint64_t*>(stored);
#pragma GCC unroll 8
    for (int k = 0; k < 8; k += kStep) {
      writer.put(lanes[k], uint32_t(lanes[8 + k]));
      writer.flush();
    }
  }

  const uint16_t* entries_;
};

#else

class CodeWriter {
 public:
  static constexpr int kSymbolsAtOnce = 16;

  COMET_SHARED explicit CodeWriter(const EncodeTable& table) : table_(table) {}

  COMET_SHARED void put(const uint8_t* symbols, BitWriter& writer) const {
#pragma GCC unroll 16
    for (int i = 0; i < kSymbolsAtOnce; ++i) {
      const uint8_t symbol = symbols[i];
      writer.put(table_.code[symbol], table_.length[symbol]);
      if (i % 4 == 3) writer.flush();
    }
  }

 private:
  const EncodeTable& table_;
};

#endif

}  // namespace
}  // namespace comet::cpu

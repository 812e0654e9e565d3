// Huffman tables on the host.
#pragma once

#include "format.h"

namespace comet {

// `lengths` is always the stream's section: 4 bits for each symbol.

// Every symbol gets a code, since the counts come from a sample.
void build_code_lengths(const uint32_t* counts, uint8_t* lengths);

// Whether every length is from 1 to kMaxCodeBits and every string of bits starts with a code.
bool is_complete_code(const uint8_t* lengths);

struct EncodeTable {
  alignas(64) uint16_t entry[kSymbols];  // code << 4 | length, with the code's first bit lowest

  void build(const uint8_t* lengths);
};

struct DecodeTable {
  uint16_t entry[1 << kMaxCodeBits];  // symbol << 8 | length, by the next bits

  void build(const uint8_t* lengths);
};

}  // namespace comet

// Reading a Huffman chunk's bit section on the host, for the decoder and for validation.
#pragma once

#include "bits.h"
#include "codebook.h"

namespace comet {

// A copy with room behind it, so that no block's codes can run out of it, whatever they are.
struct BitSection {
  alignas(64) uint8_t bytes[kMaxHuffmanBytes + kBlock * kMaxCodeBits / 8 + 8];
  uint32_t starts[kBlocks + 1];  // in bits; the last is the end

  COMET_SHARED void read(const uint8_t* from, int size, ChunkHeader chunk, int blocks) {
    size = lesser(size, kMaxHuffmanBytes);  // any more is padding
    memcpy(bytes, from, size);
    memset(bytes + size, 0, sizeof bytes - kMaxHuffmanBytes);
    starts[0] = blocks * chunk.length_bits;
    for (int block = 0; block < blocks; ++block) {
      const uint32_t extra = peek_bits(bytes, block * chunk.length_bits) & low_mask(chunk.length_bits);
      starts[block + 1] = starts[block] + chunk.length_base + extra;
    }
  }

  // The look-ups within a block depend on each other, so this many blocks advance side by side.
  static constexpr int kTogether = 8;

  // Writes the table's entry for each symbol of kTogether blocks from `first`, and leaves in `starts` where
  // each block ended. Blocks past the last give entries that mean nothing. The stores are volatile lest
  // the compiler gather them into vectors, which is slower.
  template <int kWidth>
  COMET_SHARED void decode(const DecodeTable& table, int first, int blocks, uint16_t* entries,
                           Prefetcher output = {}) {
    constexpr int kPerBlock = kBlock * kWidth / 8;
    for (int block = blocks; block < first + kTogether; ++block) starts[block] = 0;
    uint32_t* at = starts + first;
    for (uint16_t* to = entries; to < entries + kPerBlock; to += 4) {
      output.pass<4 * kTogether * 8 / kWidth>();
      uint64_t bits[kTogether];  // under a marker bit, whose place shows how many were used
#pragma GCC unroll 8
      for (int k = 0; k < kTogether; ++k) bits[k] = peek_bits(bytes, at[k]) | uint64_t{1} << 63;
#pragma GCC unroll 32
      for (int turn = 0; turn < 4 * kTogether; ++turn) {
        const int k = turn % kTogether;
        const uint32_t entry = table.entry[bits[k] & low_mask(kMaxCodeBits)];
        bits[k] >>= entry & 63;
        *static_cast<volatile uint16_t*>(to + k * kPerBlock + turn / kTogether) = uint16_t(entry);
      }
#pragma GCC unroll 8
      for (int k = 0; k < kTogether; ++k) {
        *static_cast<volatile uint32_t*>(at + k) = at[k] + __builtin_clzll(bits[k]);
      }
    }
  }
};

}  // namespace comet

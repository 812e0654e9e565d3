// Reading Huffman chunks. A chunk's 32 streams are work for one warp, so the eight warps first decode eight
// chunks' symbols side by side. Then the whole block turns one chunk's symbols after another into residuals.
#pragma once

#include "bitpack.cuh"
#include "prefix_code.cuh"
#include "symbols.cuh"

namespace comet::cuda {

// May share its memory with the tile.
union HuffmanDecoderStorage {
  static constexpr int kWarpWords = 1260;  // all that shared memory has left, which is 4.9 bits a value

  uint32_t sections[kWarps][kWarpWords];
  struct {
    uint32_t section[kSectionWords];
    alignas(16) uint32_t symbols[kChunk / 4];
  } alone;  // for a chunk that was not decoded beside others
};

// Decodes `pieces` times 16 symbols. A word of the section is loaded a whole word before it is needed, which
// leaves only the table look-ups in the chain of dependences.
COMET_DEVICE void decode_stream(const uint32_t* section, uint32_t bit, const DecodeTable& table,
                                uint32_t* symbols, int pieces) {
  const uint32_t* next = section + bit / 32 + 2;
  uint32_t low = next[-2], high = next[-1], ahead = next[0];
  bit %= 32;
#pragma unroll 1
  for (int piece = 0; piece < pieces; ++piece) {
    Array<uint32_t, 4> words;
#pragma unroll
    for (uint32_t& word : words.at) {
      Array<uint32_t, 2> pairs;
#pragma unroll
      for (uint32_t& pair : pairs.at) {
        const uint32_t window = __funnelshift_r(low, high, bit);
        const uint32_t first = table.entries[window % kTableEntries];
        const uint32_t second = table.entries[__funnelshift_r(window, 0, first) % kTableEntries];
        pair = __byte_perm(first, second, 0x51);
        bit = (bit + first + second) & 63;
        if (bit >= 32) {
          low = high;
          high = ahead;
          ahead = *++next;
        }
        bit &= 31;
      }
      word = __byte_perm(pairs.at[0], pairs.at[1], 0x5410);
    }
    store_wide(symbols + 4 * piece, words);
  }
}

// Where the parts of a Huffman chunk lie. The whole warp makes it.
class HuffmanChunk {
 public:
  // `size` is that of the chunk, in bytes.
  COMET_DEVICE HuffmanChunk(const uint8_t* chunk, int size, int value_size, int blocks)
      : head_(bit_cast<ChunkHeader>(*reinterpret_cast<const uint64_t*>(chunk))), blocks_(blocks) {
    const int body_at = head_.body_at(value_size);
    body_ = reinterpret_cast<const uint32_t*>(chunk + body_at);
    if (head_.shifted) {
      layout_ = LowBitsLayout::of(shifts().of(lane_index()));
    }
    section_words_ = (size - body_at) / 4 - section_at();
  }

  // With the three words that a reader holds at the section's end.
  COMET_DEVICE int padded_words() const { return lesser(section_words_ + 3, kSectionWords); }

  // kTakers threads call it, each with its place among them.
  template <int kTakers>
  COMET_DEVICE void copy_section(uint32_t* to, int place) const {
    constexpr int kAtOnce = 8;
    const uint32_t* from = body_ + section_at() + place;
    to += place;
    if (place < padded_words() - section_words_) to[section_words_] = 0;
#pragma unroll 1
    for (int left = lesser(section_words_, kSectionWords) - place; left > 0; left -= kAtOnce * kTakers) {
      Array<uint32_t, kAtOnce> words;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) words.at[k] = k * kTakers < left ? from[k * kTakers] : 0;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (k * kTakers < left) to[k * kTakers] = words.at[k];
      }
      from += kAtOnce * kTakers;
      to += kAtOnce * kTakers;
    }
  }

  // One warp calls it, with a lane for each block's stream. `symbols` is 16-byte aligned.
  COMET_DEVICE void decode_symbols(const uint32_t* section, int width, const DecodeTable& table,
                                   uint32_t* symbols) const {
    const int block = lane_index();
    const uint32_t at = block < blocks_ ? block * head_.length_bits : 0;
    const uint32_t field = __funnelshift_r(section[at / 32], section[at / 32 + 1], at);
    const uint32_t length = head_.length_base + (field & low_mask(head_.length_bits));
    const uint32_t start = blocks_ * head_.length_bits + inclusive_sum(length) - length;
    if (block < blocks_) {
      decode_stream(section, start, table, symbols + block * width * kLanes, 2 * width);
    }
  }

  // For a chunk that was not decoded beside others. Ends with a barrier.
  COMET_DEVICE void decode_alone(int width, const DecodeTable& table, HuffmanDecoderStorage& storage) const {
    copy_section<kThreads>(storage.alone.section, thread_index());
    __syncthreads();
    if (warp_index() == 0) {
      decode_symbols(storage.alone.section, width, table, storage.alone.symbols);
    }
    __syncthreads();
  }

  // Fills the whole tile, which `symbols` may lie in, and leaves it settled.
  COMET_DEVICE void fill(const Header& header, const uint32_t* symbols, Tile& tile) const {
    const int width = header.width;
    const uint32_t low = header.window().low(layout_.own_shift);
    Share run;
    visit_field_width(width, [&](auto constant) {
      run = fields_of<decltype(constant)::value>(symbols, head_.shifted ? 0 : low);
    });
    __syncthreads();
    store_wide(tile.run(), run);
    __syncthreads();

    if (head_.shifted) {
      const uint32_t unit = opaque_power_of_two(layout_.own_shift);
      unpack_bundles<2>(body_, escapes_at() + head_.escapes + layout_.own_at, layout_.own_shift,
                        [&](int k, uint32_t bits) { tile.in_lane(k) = tile.in_lane(k) * unit + low + bits; });
      __syncthreads();
    }
    if (head_.escapes) {
#pragma unroll 1
      for (int index = thread_index(); index < head_.escapes; index += kThreads) {
        const Escape escape = {body_[escapes_at() + index]};
        const int shift = head_.shifted ? shifts().of(escape.position() / kBlock) : 0;
        tile[escape.position()] += escape.addend(width + shift);
      }
      __syncthreads();
    }
  }

 private:
  // Of this thread's run, each plus `addend`. A dot product takes a field out of its byte and adds at once.
  template <int kWidth>
  COMET_DEVICE Share fields_of(const uint32_t* symbols, uint32_t addend) const {
    constexpr int kFields = 8 / kWidth;
    using Piece = std::conditional_t<kWidth == 1, uint32_t, Widest<4 * kWidth>>;
    Array<uint32_t, kWidth> words = {};
    if (own_block() < blocks_) words = load_wide<kWidth, uint32_t, Piece>(symbols + thread_index() * kWidth);
    Share run;
#pragma unroll
    for (int k = 0; k < kShare; ++k) {
      const int byte = k / kFields;
      const uint32_t bytes = words.at[byte / 4] >> k % kFields * kWidth & 0x01010101u * low_mask(kWidth);
      run.at[k] = __dp4a(bytes, 1u << byte % 4 * 8, addend);
    }
    return run;
  }

  COMET_DEVICE const Shifts& shifts() const { return *reinterpret_cast<const Shifts*>(body_); }
  COMET_DEVICE int escapes_at() const { return head_.shifted * kShiftWords; }  // in words
  COMET_DEVICE int section_at() const { return escapes_at() + head_.escapes + layout_.words; }

  ChunkHeader head_;
  int blocks_;
  const uint32_t* body_;
  LowBitsLayout layout_ = {};
  int section_words_;  // with the chunk's padding
};

}  // namespace comet::cuda

// Huffman chunks. A thread turns its run of 32 residuals into symbols and codes, or back.
#pragma once

#include "bitpack.cuh"
#include "prefix_code.cuh"
#include "symbols.cuh"

namespace comet::cuda {

// The largest bit section, a word of padding, and the three words that a reader holds at its end.
constexpr int kSectionWords = kMaxHuffmanBytes / 4 + 4;
constexpr int kShiftWords = sizeof(Shifts) / 4;

struct HuffmanEncoderStorage {
  alignas(16) uint32_t section[kSectionWords];
  uint32_t table[kSymbols];
  uint32_t block_totals[kBlocks];
  uint32_t shifts[kBlocks];
  uint32_t lows[kBlocks];  // of each block's window

  // A barrier must pass before an encoder is made.
  COMET_DEVICE void prepare(const uint32_t* codes) {
    constexpr int kWords = kSectionWords / kThreads;
    table[thread_index()] = codes[thread_index()];
    store_wide(&section[thread_index() * kWords], Array<uint32_t, kWords>{});
    if (thread_index() < kSectionWords % kThreads) section[kThreads * kWords + thread_index()] = 0;
  }
};

class HuffmanEncoder {
 public:
  static constexpr ChunkKind kKind = ChunkKind::kHuffman;

  // Holds barriers.
  COMET_DEVICE HuffmanEncoder(Window window, int patience, Tile& tile, int blocks,
                              HuffmanEncoderStorage& storage)
      : tile_(tile), storage_(storage), blocks_(blocks), width_(window.width) {
    const int shift = block_shift(load_wide<kShare>(tile_.run()), window, patience);
    if (own_lane() == 0) {
      storage.shifts[own_block()] = own_block() < blocks ? shift : 0;
      storage.lows[own_block()] = window.low(shift);
    }
    __syncthreads();
    Tally tally = {};
    if (own_block() < blocks) {
      visit_field_width(width_, [&](auto width) { tally = look_up<decltype(width)::value>(); });
    }
    escaped_ = tally.escaped;
    bool unfit = false;
#pragma unroll 1
    for (uint32_t rest = escaped_; rest;) {
      unfit |= !Escape::fits(high_part(take_lowest(rest)));
    }

    const uint32_t own = tally.bits + __popc(escaped_) * kEscape, within = inclusive_sum<kLanes>(own);
    if (own_lane() == kLanes - 1) storage.block_totals[own_block()] = within;
    const bool all_zero = !__syncthreads_or(tally.ored != 0);
    const uint32_t block_total = storage.block_totals[lane_index()], end = inclusive_sum(block_total);
    before_ = from_lane(end - block_total, own_block()) + within - own;
    total_ = from_lane(end, kWarp - 1);
    lane_length_ = block_total % kEscape;
    low_words_ = int(warp_sum(storage.shifts[lane_index()])) * kLanes;
    length_base_ = warp_min(lane_index() < blocks ? lane_length_ : UINT32_MAX);
    length_bits_ = bit_width(warp_max(lane_length_) - length_base_);
    const bool too_large = escapes() > kMaxEscapes || section_bytes() > kMaxHuffmanBytes;
    suits_ = !__syncthreads_or(unfit) && !too_large && !all_zero;
  }

  // If not, the chunk is bitpacked.
  COMET_DEVICE bool suits() const { return suits_; }

  COMET_DEVICE ChunkHeader header() const {
    return {0, uint16_t(escapes()), uint16_t(length_base_), uint8_t(length_bits_), low_words_ > 0};
  }
  COMET_DEVICE int body_bytes() const { return 4 * section_at() + section_bytes(); }

  // Assembles the bit section in shared memory. A barrier must pass before write().
  COMET_DEVICE void stage() const {
    if (thread_index() < blocks_) {
      SectionWriter writer(storage_.section, thread_index() * length_bits_);
      writer.append(lane_length_ - length_base_, length_bits_);
      writer.finish();
    }
    if (own_block() < blocks_) {
      SectionWriter writer(storage_.section, blocks_ * length_bits_ + before_ % kEscape);
      visit_field_width(width_, [&](auto width) {
#pragma unroll
        for (int k = 0; k < 2 * decltype(width)::value; ++k)
          writer.append(pairs_.at[k] >> 8, pairs_.at[k] & 0xff);
      });
      writer.finish();
    }
  }

  // `words` includes the chunk's padding.
  COMET_DEVICE void write(uint32_t* body, int words) const {
    uint32_t* escape = body + escapes_at() + before_ / kEscape;
#pragma unroll 1
    for (uint32_t rest = escaped_; rest;) {
      const int k = take_lowest(rest);
      *escape++ = Escape::of(thread_index() * kShare + k, high_part(k)).word;
    }
    if (low_words_ > 0) {
      write_low_bits(body);
    }
    uint32_t* section = body + section_at();
#pragma unroll 1
    for (int word = thread_index(); word < words - section_at(); word += kThreads) {
      section[word] = storage_.section[word];
    }
  }

 private:
  // One sum counts bits, and escapes in units of this, which a chunk's bits cannot reach.
  static constexpr uint32_t kEscape = 1 << 17;
  static_assert(kChunk * kMaxCodeBits < kEscape && 2 * kMaxShift <= 32);

  struct Tally {
    uint32_t bits;
    uint32_t escaped;  // a bit for each residual of the run
    uint32_t ored;
  };

  // Neighbours share the words at the ends of their runs, so words are ORed into place.
  struct SectionWriter {
    uint32_t* word;
    BitWriter writer;

    COMET_DEVICE SectionWriter(uint32_t* section, uint32_t bit)
        : word(section + bit / 32), writer{0, int(bit % 32)} {}
    COMET_DEVICE void append(uint32_t bits, int count) {
      writer.append(bits, count, [&](uint32_t full) { atomicOr(word++, full); });
    }
    COMET_DEVICE void finish() { atomicOr(word, writer.pending); }
  };

  template <int kWidth>
  COMET_DEVICE Tally look_up() {
    const Share run = load_wide<kShare>(tile_.run());
    Tally tally = {};
#pragma unroll
    for (uint32_t residual : run.at) tally.ored |= residual;
    tally.escaped = for_each_symbol<kWidth>(run, low(), shift(), [&](int index, uint32_t symbol) {
      const uint32_t entry = storage_.table[symbol];
      uint32_t& pair = pairs_.at[index / 2];
      pair = index % 2 ? pair + ((entry & ~0xffu) << (pair & 31)) + (entry & 0xff) : entry;
      tally.bits += entry & 0xff;
    });
    return tally;
  }

  // The whole block takes part.
  COMET_DEVICE void write_low_bits(uint32_t* body) const {
    if (thread_index() < kBlocks / 2) {
      const uint32_t* pair = &storage_.shifts[2 * thread_index()];
      reinterpret_cast<Shifts*>(body)->pairs[thread_index()] = uint8_t(pair[0] | pair[1] << 4);
    }
    const int at = kShiftWords + escapes() + LowBitsLayout::of(storage_.shifts[lane_index()]).own_at;
    if (shift() > 0) {
      const uint32_t mask = low_mask(shift());
      Share lows;
#pragma unroll
      for (int k = 0; k < kShare; ++k) lows.at[k] = (tile_.in_lane(k) - low()) & mask;
      pack_bundles<2>(lows, 0, shift(), body, at);
    }
  }

  COMET_DEVICE int shift() const { return int(storage_.shifts[own_block()]); }
  COMET_DEVICE uint32_t low() const { return storage_.lows[own_block()]; }
  COMET_DEVICE int32_t high_part(int k) const {
    return int32_t(tile_.run()[k] - low()) >> (width_ + shift());
  }
  COMET_DEVICE int escapes() const { return int(total_ / kEscape); }
  COMET_DEVICE int escapes_at() const { return low_words_ > 0 ? kShiftWords : 0; }  // in words
  COMET_DEVICE int section_at() const { return escapes_at() + escapes() + low_words_; }
  COMET_DEVICE int section_bytes() const {
    return int(divide_up(blocks_ * length_bits_ + total_ % kEscape, 8u));
  }

  Tile& tile_;
  HuffmanEncoderStorage& storage_;
  int blocks_;
  int width_;
  int low_words_;
  Array<uint32_t, kShare / 2> pairs_ = {};  // table entries, each with the codes of two symbols
  uint32_t escaped_;
  uint32_t before_, total_;  // bits and escapes
  uint32_t lane_length_;     // in lane b of every warp, the bits of block b
  uint32_t length_base_;
  int length_bits_;
  bool suits_;
};

// May share its memory with the tile.
struct HuffmanDecoderStorage {
  uint32_t section[kSectionWords];
  uint32_t symbols[kBlocks]
                  [kBlock / 4 + 1];  // four to a word; the odd length spreads a column over the banks
};

// Decodes `words` words of symbols. A word of the section is loaded a whole word before it is needed, which
// leaves only the table look-ups in the chain of dependences.
COMET_DEVICE void decode_stream(const uint32_t* section, uint32_t bit, const DecodeTable& table,
                                uint32_t* symbols, int words) {
  const uint32_t* next = section + bit / 32 + 2;
  uint32_t low = next[-2], high = next[-1], ahead = next[0];
  bit %= 32;
#pragma unroll 1
  for (int word = 0; word < words; ++word) {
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
    symbols[word] = __byte_perm(pairs.at[0], pairs.at[1], 0x5410);
  }
}

// One warp decodes, with a lane for each block's stream. Ends with a barrier.
COMET_DEVICE void decode_section(const uint32_t* section, int words, ChunkHeader chunk, int blocks, int width,
                                 const DecodeTable& table, HuffmanDecoderStorage& storage) {
#pragma unroll 1
  for (int word = thread_index(); word < lesser(words + 3, kSectionWords); word += kThreads) {
    storage.section[word] = word < words ? section[word] : 0;
  }
  __syncthreads();
  if (warp_index() == 0) {
    const int block = lane_index();
    const uint32_t at = block < blocks ? block * chunk.length_bits : 0;
    const uint32_t field = __funnelshift_r(storage.section[at / 32], storage.section[at / 32 + 1], at);
    const uint32_t length = chunk.length_base + (field & low_mask(chunk.length_bits));
    const uint32_t start = blocks * chunk.length_bits + inclusive_sum(length) - length;
    if (block < blocks) {
      decode_stream(storage.section, start, table, storage.symbols[block], width * kLanes);
    }
  }
  __syncthreads();
}

// Fills the whole tile, and leaves it settled. `words` is the size of the body with the chunk's padding.
COMET_DEVICE void decode_huffman(const Header& header, ChunkHeader chunk, const uint32_t* body, int words,
                                 int blocks, const DecodeTable& table, HuffmanDecoderStorage& storage,
                                 Tile& tile) {
  const int width = header.width, escapes_at = chunk.shifted * kShiftWords;
  const Shifts& shifts = *reinterpret_cast<const Shifts*>(body);
  LowBitsLayout layout = {};
  if (chunk.shifted) {
    layout = LowBitsLayout::of(shifts.of(lane_index()));
  }
  const int shift = layout.own_shift, section_at = escapes_at + chunk.escapes + layout.words;
  const uint32_t low = header.window().low(shift), unit = 1u << shift;
  const bool used = own_block() < blocks;
  decode_section(body + section_at, words - section_at, chunk, blocks, width, table, storage);

  Share run;
  visit_field_width(width, [&](auto constant) {
    constexpr int kWidth = decltype(constant)::value, kFields = 32 / kWidth;
#pragma unroll
    for (int word = 0; word < kWidth; ++word) {
      const uint32_t fields = used ? storage.symbols[own_block()][own_lane() * kWidth + word] : 0;
#pragma unroll
      for (int k = 0; k < kFields; ++k) {
        run.at[word * kFields + k] = (fields >> k * kWidth) % (1 << kWidth) * unit + low;
      }
    }
  });
  __syncthreads();
  store_wide(tile.run(), run);
  __syncthreads();

  if (chunk.shifted) {
    unpack_bundles<2>(body, escapes_at + chunk.escapes + layout.own_at, shift,
                      [&](int k, uint32_t bits) { tile.in_lane(k) += bits; });
    __syncthreads();
  }
#pragma unroll 1
  for (int index = thread_index(); index < chunk.escapes; index += kThreads) {
    const Escape escape = {body[escapes_at + index]};
    tile[escape.position()] +=
        escape.addend(width + (chunk.shifted ? shifts.of(escape.position() / kBlock) : 0));
  }
  __syncthreads();
}

}  // namespace comet::cuda

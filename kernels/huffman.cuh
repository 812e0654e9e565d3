// Writing Huffman chunks. A thread turns its run of 32 residuals into symbols and codes.
#pragma once

#include "bitpack.cuh"
#include "prefix_code.cuh"
#include "symbols.cuh"

namespace comet::cuda {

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
    const Share run = load_wide<kShare>(tile_.run());
    const Extremes extremes(run);
    const bool used = own_block() < blocks;
    const Fit fit = fit_window(run, extremes, window, patience);
    if (own_lane() == 0) {
      storage.shifts[own_block()] = used ? fit.shift : 0;
      storage.lows[own_block()] = window.low(fit.shift);
    }
    escaped_ = used ? fit.escaped : 0;
    const bool any = __syncthreads_or(used && (extremes.least | extremes.most));
    uint32_t bits = 0;
    visit_field_width(width_, [&](auto width) { bits = look_up<decltype(width)::value>(); });
    bool unfit = false;
#pragma unroll 1
    for (uint32_t rest = escaped_; rest;) {
      unfit |= !Escape::fits(high_part(take_lowest(rest)));
    }

    const uint32_t own = (used ? bits : 0) + __popc(escaped_) * kEscape, within = inclusive_sum<kLanes>(own);
    if (own_lane() == kLanes - 1) storage.block_totals[own_block()] = within;
    const bool all_fit = !__syncthreads_or(unfit);
    const uint32_t block_total = storage.block_totals[lane_index()], end = inclusive_sum(block_total);
    before_ = from_lane(end - block_total, own_block()) + within - own;
    total_ = from_lane(end, kWarp - 1);
    lane_length_ = block_total % kEscape;
    low_words_ = int(warp_sum(storage.shifts[lane_index()])) * kLanes;
    length_base_ = warp_min(lane_index() < blocks ? lane_length_ : UINT32_MAX);
    length_bits_ = bit_width(warp_max(lane_length_) - length_base_);
    const bool too_large = escapes() > kMaxEscapes || section_bytes() > kMaxHuffmanBytes;
    suits_ = any && all_fit && !too_large;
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
      put_bits(thread_index() * length_bits_, lane_length_ - length_base_);
    }
    if (own_block() < blocks_) {
      uint32_t at = blocks_ * length_bits_ + before_ % kEscape;
      visit_field_width(width_, [&](auto width) {
#pragma unroll
        for (int k = 0; k < 2 * decltype(width)::value; ++k) {
          put_bits(at, pairs_.at[k] >> 8);
          at += pairs_.at[k] & 0xff;
        }
      });
    }
  }

  // `words` includes the chunk's padding.
  COMET_DEVICE void write(uint32_t* body, int words) const {
    constexpr int kAtOnce = 4;
    uint32_t* escape = body + escapes_at() + before_ / kEscape;
#pragma unroll 1
    for (uint32_t rest = escaped_; rest;) {
      const int k = take_lowest(rest);
      *escape++ = Escape::of(thread_index() * kShare + k, high_part(k)).word;
    }
    if (low_words_ > 0) {
      write_low_bits(body);
    }
    uint32_t* to = body + section_at() + thread_index();
    const uint32_t* from = storage_.section + thread_index();
#pragma unroll 1
    for (int left = words - section_at() - thread_index(); left > 0; left -= kAtOnce * kThreads) {
#pragma unroll
      for (int word = 0; word < kAtOnce * kThreads; word += kThreads) {
        if (word < left) to[word] = from[word];
      }
      to += kAtOnce * kThreads;
      from += kAtOnce * kThreads;
    }
  }

 private:
  // One sum counts bits, and escapes in units of this, which a chunk's bits cannot reach.
  static constexpr uint32_t kEscape = 1 << 17;
  static_assert(kChunk * kMaxCodeBits < kEscape && 2 * kMaxShift <= 32);

  // Neighbours share words, so bits are ORed into place. Doing so for both words costs less than a branch.
  COMET_DEVICE void put_bits(uint32_t at, uint32_t bits) const {
    uint32_t* word = storage_.section + at / 32;
    atomicOr(word, __funnelshift_l(0, bits, at));
    atomicOr(word + 1, __funnelshift_l(bits, 0, at));
  }

  // Returns the length of the run's codes.
  template <int kWidth>
  COMET_DEVICE uint32_t look_up() {
    uint32_t bits = 0;
    for_each_symbol<kWidth>(load_wide<kShare>(tile_.run()), low(), shift(), [&](int index, uint32_t symbol) {
      const uint32_t entry = storage_.table[symbol];
      uint32_t& pair = pairs_.at[index / 2];
      pair = index % 2 ? pair + __funnelshift_l(0, entry & ~0xffu, pair) + (entry & 0xff) : entry;
      if (index % 2) bits = __dp4a(pair, 1u, bits);
    });
    return bits;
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
  Array<uint32_t, kShare / 2> pairs_;  // table entries, each with the codes of two symbols
  uint32_t escaped_;
  uint32_t before_, total_;  // bits and escapes
  uint32_t lane_length_;     // in lane b of every warp, the bits of block b
  uint32_t length_base_;
  int length_bits_;
  bool suits_;
};

}  // namespace comet::cuda

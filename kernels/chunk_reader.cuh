// A bitpack or a Huffman chunk to tiles of residuals.
//
// The warp loads as many of the chunk's blocks as its arena holds, which is usually all of them. Each lane
// decodes the symbols of one block there, and the whole warp then reads block after block.
#pragma once

#include "packing.cuh"
#include "prefix_code.cuh"
#include "symbols.cuh"
#include "tile.cuh"

namespace comet::cuda {

// A lane's place in the bit section. A word is loaded a whole word before it is needed, which leaves only the
// table look-ups in the chain of dependences.
class BitReader {
 public:
  // The window starts a bit early, so that a mask alone makes an entry's offset in bytes of it.
  COMET_DEVICE BitReader(const uint32_t* section, int bit)
      : bit_(bit - 1),
        next_(section + ((bit - 1) >> 5) + 2),
        low_(bit ? next_[-2] : 0),
        high_(next_[-1]),
        ahead_(next_[0]) {}

  // Returns two symbols, in the low bytes.
  COMET_DEVICE uint32_t read_pair(SharedAddress table) {
    const auto entry_at = [&](uint32_t window) -> uint32_t {
      return *shared_at<uint16_t>(table + (window & 2 * (kTableEntries - 1)));
    };
    const uint32_t window = __funnelshift_r(low_, high_, bit_);
    const uint32_t first = entry_at(window), second = entry_at(__funnelshift_r(window, 0, first));
    const uint32_t after = bit_ + first + second;
    refill_if((after ^ bit_) & 32);
    bit_ = after;
    return __byte_perm(first, second, 0x51);
  }

 private:
  COMET_DEVICE void refill_if(uint32_t condition) {
#ifdef __CUDA_ARCH__
    // nvcc would load into a spare register, and then wait for the load in order to move it.
    SharedAddress address = address_of(next_);
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %4, 0; @p mov.u32 %0, %1; @p mov.u32 %1, %2; @p add.u32 %3, %3, 4;"
        "@p ld.shared.u32 %2, [%3];}"
        : "+r"(low_), "+r"(high_), "+r"(ahead_), "+r"(address)
        : "r"(condition));
    next_ = shared_at<uint32_t>(address);
#else
    if (condition) low_ = high_, high_ = ahead_, ahead_ = *++next_;
#endif
  }

  uint32_t bit_;  // only its lowest bits count, so whole entries are added to it
  const uint32_t* next_;
  uint32_t low_, high_, ahead_;
};

// `count` is a multiple of 32.
COMET_DEVICE void decode_symbols(BitReader reader, SharedAddress table, uint32_t* symbols, int count) {
#pragma unroll 1
  for (const uint32_t* end = symbols + count / 4; symbols < end;) {
#pragma unroll
    for (int piece = 0; piece < 4; ++piece, symbols += 2) {
      Array<uint32_t, 2> words;
#pragma unroll
      for (uint32_t& word : words.at) {
        const uint32_t pair = reader.read_pair(table);
        word = __byte_perm(pair, reader.read_pair(table), 0x5410);
      }
      store_wide(symbols, words);
    }
  }
}

class ChunkReader {
 public:
  // Two blocks of any kind fit in it. With much less, few lanes would decode at once.
  static constexpr int kLeastWords = 2048;

  // `size` is that of the body, in words. Tiles are read from the block `first` on.
  COMET_DEVICE ChunkReader(const Header& header, const DecodeTable& table, const Arena& arena, ChunkKind kind,
                           ChunkHeader head, const uint32_t* body, int size, int blocks, int first)
      : table_(from_lane(address_of(table.entries), 0)),
        arena_(arena),
        width_(kind == ChunkKind::kHuffman ? header.width : 0),
        blocks_(blocks),
        escape_(body + head.shifted * kShiftWords),
        escapes_end_(escape_ + head.escapes),
        low_bits_(width_ ? escapes_end_ : body + divide_up(blocks, 4)),
        body_end_(body + size) {
    const int block = lane_index();
    if (width_) {
      own_shift_ = head.shifted ? reinterpret_cast<const Shifts*>(body)->of(block) : 0;
      own_low_ = header.window().low(own_shift_);
    } else if (block < blocks) {
      const BlockWidth width = reinterpret_cast<const BlockWidth*>(body)[block];
      own_shift_ = width.bits();
      own_low_ = 0 - width.bias();
    }
    low_end_ = int(inclusive_sum(own_shift_)) * kLanes;
    section_ = low_bits_ + from_lane(low_end_, kWarp - 1);
    if (width_ && block < blocks) {
      const uint32_t at = block * head.length_bits;
      const uint32_t field =
          __funnelshift_r(word_at(section_ + at / 32), word_at(section_ + at / 32 + 1), at);
      own_length_ = head.length_base + int(field & low_mask(head.length_bits));
    }
    bit_end_ = blocks * head.length_bits + int(inclusive_sum(own_length_));
    if (first > 0) skip_escapes(first * kBlock);
    load_escape();
  }

  // Makes the blocks from `first` ready to be read, up to `end` at most. Returns where they end.
  COMET_DEVICE int load(int first, int end) {
    const int block = lane_index(), bit_start = bit_end_ - own_length_;
    const int low_first = int(from_lane(low_end_ - own_shift_ * kLanes, first));
    const int word_first = int(from_lane(bit_start, first)) / 32;

    // What the arena must hold if the blocks end with this lane's. A reader holds three words past its codes.
    const int low_words = low_end_ - low_first, words = width_ ? bit_end_ / 32 + 3 - word_first : 0;
    const int needed = low_words + (block + 1 - first) * symbol_words() + words;
    end = lesser(end, __popc(lanes_where(needed <= arena_.size)) / kTileBlocks * kTileBlocks);

    const int all_low_words = int(from_lane(low_words, end - 1));
    uint32_t* symbols = arena_.words + all_low_words;
    uint32_t* section = symbols + (end - first) * symbol_words();
    __syncwarp();
#pragma unroll 1
    for (int part = !all_low_words; part <= (width_ > 0); ++part) {
      copy_words(part ? section_ + word_first : low_bits_ + low_first,
                 part ? int(from_lane(words, end - 1)) : all_low_words, part ? section : arena_.words);
    }
    __syncwarp();
    if (width_ && block >= first && block < end) {
      // A block past the chunk's end has no codes, and any symbols do for it.
      uint32_t* own = symbols + (block - first) * symbol_words();
      if (block < blocks_)
        decode_symbols({section, bit_start - 32 * word_first}, table_, opaque_shared(own), 32 * width_);
#pragma unroll 1
      for (int word = 0; block >= blocks_ && word < symbol_words(); ++word) own[word] = 0;
    }
    __syncwarp();
    next_low_bits_ = arena_.words;
    next_symbols_ = reinterpret_cast<const uint8_t*>(symbols) + lane_index() * width_;
    shifted_ = lanes_where(own_shift_ > 0);
    plain_low_ = from_lane(own_low_, __ffs(int(~shifted_)) - 1);
    return end;
  }

  // Tiles are read in order.
  COMET_DEVICE Tile read(int first) {
    const int block = uint32_t(first) / kBlock;
    const bool is_shifted = shifted_ >> block & low_mask(kTileBlocks);
    Tile tile;
    visit_field_width(width_, [&](auto width) {
      constexpr int kWidth = decltype(width)::value, kStride = 4 * symbol_words(kWidth);
      tile = {};
      if (kWidth == 1 && !width_) return;  // a bitpack chunk takes the rarest turn
#pragma unroll
      for (int k = 0; k < kTileBlocks; ++k) {
        tile.at[k] = fields_of<kWidth>(next_symbols_ + k * kStride, is_shifted ? 0 : plain_low_);
      }
      next_symbols_ += kTileBlocks * kStride;
    });
    if (is_shifted) {
#pragma unroll
      for (int k = 0; k < kTileBlocks; ++k) add_low_bits(tile.at[k], block + k);
    }
    if (next_escape_ < first + kTile) add_escapes(tile, first);
    return tile;
  }

 private:
  // Of a block. The padding keeps the lanes on different banks.
  COMET_DEVICE static constexpr int symbol_words(int width) { return width ? width * kLanes + 2 : 0; }
  COMET_DEVICE int symbol_words() const { return symbol_words(width_); }

  COMET_DEVICE uint32_t word_at(const uint32_t* word) const { return word < body_end_ ? *word : 0; }

  // Many loads are in flight at once, since the warp has nothing else to do. Zeros follow the chunk's end.
  COMET_DEVICE void copy_words(const uint32_t* from, int count, uint32_t* to) const {
    constexpr int kAtOnce = 16;
    const int present = lesser(count, int(body_end_ - from));
#pragma unroll 1
    for (int first = lane_index(); first < count; first += kAtOnce * kWarp) {
      Array<uint32_t, kAtOnce> words;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k)
        words.at[k] = k * kWarp < present - first ? from[first + k * kWarp] : 0;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (k * kWarp < count - first) to[first + k * kWarp] = words.at[k];
      }
    }
  }

  COMET_DEVICE void add_low_bits(Group<uint32_t>& group, int block) {
    const int shift = int(from_lane(own_shift_, block));
    const uint32_t low = from_lane(own_low_, block);
    if (shift) append_fields(next_low_bits_, shift, group);
    next_low_bits_ += shift * kLanes;
#pragma unroll
    for (uint32_t& residual : group.at) residual += low;
  }

  COMET_DEVICE void skip_escapes(int position) {
    int before = 0;
#pragma unroll 1
    for (const uint32_t* word = escape_ + lane_index(); word < escapes_end_; word += kWarp) {
      before += Escape{*word}.position() < position;
    }
    escape_ += warp_sum(before);
  }

  COMET_DEVICE void load_escape() {
    next_escape_ = kChunk;
    if (escape_ < escapes_end_) next_escape_ = (pending_ = {*escape_++}).position();
  }

  COMET_DEVICE void add_escapes(Tile& tile, int first) {
#pragma unroll
    for (int k = 0; k < kTileBlocks; ++k) {
#pragma unroll 1
      while (next_escape_ < first + (k + 1) * kBlock) {
        const uint32_t addend = pending_.addend(width_ + int(from_lane(own_shift_, next_escape_ / kBlock)));
        const uint32_t own = __funnelshift_lc(0, 1, next_escape_ - group_start(first, k));
        load_escape();
#pragma unroll
        for (int place = 0; place < kGroup; ++place) {
          if (own >> place & 1) tile.at[k].at[place] += addend;
        }
      }
    }
  }

  const SharedAddress table_;
  const Arena& arena_;
  const int width_;  // 0 in a bitpack chunk, whose bits are all low bits
  const int blocks_;
  const uint32_t *escape_, *escapes_end_, *low_bits_, *section_, *body_end_;

  // Lane b has these of block b. The ends are in words of the low bits, and in bits of the section.
  int own_shift_ = 0, own_length_ = 0, low_end_, bit_end_;
  uint32_t own_low_ = 0;

  uint32_t shifted_;    // a bit for each block that has low bits
  uint32_t plain_low_;  // of the others
  const uint32_t* next_low_bits_;
  const uint8_t* next_symbols_;
  Escape pending_ = {};
  int next_escape_;  // the position of `pending_`, or kChunk
};

}  // namespace comet::cuda

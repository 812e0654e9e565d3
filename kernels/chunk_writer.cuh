// Tiles of residuals to a bitpack or a Huffman chunk.
//
// A chunk's place in the stream is taken once its size is known, so its parts wait in the warp's arena. The
// bit section always fits there. Low bits or escapes that do not are only counted, and the chunk is then
// coded a second time, straight into its place.
#pragma once

#include "packing.cuh"
#include "prefix_code.cuh"
#include "symbols.cuh"
#include "tile.cuh"

namespace comet::cuda {

// What every warp of a block needs of the stream's code.
struct CodeTables {
  uint32_t codes[kSymbols];
  ShiftChoice choices[ShiftChoice::kCandidates];

  // The whole block calls it, and a barrier must follow.
  COMET_DEVICE void set(const Header& header, const uint32_t* entries) {
    codes[thread_index()] = entries[thread_index()];
    if (thread_index() < ShiftChoice::kCandidates) {
      choices[thread_index()] = ShiftChoice::of(header.window(), header.patience);
    }
  }
};

// Where a list's words go, and how many it has room for.
struct alignas(16) Room {
  uint32_t* words;
  int64_t size;
};

// The start of the arena. The bit section and then the low bits follow it.
struct alignas(16) ChunkLists {
  static constexpr int kEscapes = 256;

  Room escape_room, low_room;
  uint8_t outliers[kChunk / kGroup];  // a bit for each position
  SharedBlock block;
  uint32_t escapes[kEscapes];
};

// A chunk's codes start here in the section, which leaves room before them for the blocks' lengths.
constexpr int kCodesAt = kBlocks * kMaxCodeBits;

// In bits. A narrow width has so few symbols that its codes cannot reach the format's limit.
COMET_DEVICE constexpr int most_code_bits(int width) {
  return lesser(kChunk / 8 * width * kMaxCodeBits, 8 * kMaxHuffmanBytes);
}

// The last codes may touch two more words than they fill.
COMET_DEVICE constexpr int section_words(int width) { return (kCodesAt + most_code_bits(width)) / 32 + 4; }

class ChunkWriter {
 public:
  static constexpr int kLeastWords = sizeof(ChunkLists) / 4 + section_words(8);

  COMET_DEVICE ChunkWriter(const Header& header, const CodeTables& tables, const Arena& arena, int count)
      : header_(header),
        tables_(tables),
        lists_(*reinterpret_cast<ChunkLists*>(arena.words)),
        arena_words_(arena.size - int(sizeof(ChunkLists) / 4)),
        blocks_(divide_up<uint32_t>(count, kBlock)),
        bias_(header.bias) {}

  // Starts a pass over the chunk's tiles. `body` is null, or the place for what the last pass measured.
  COMET_DEVICE void start(bool is_huffman, uint32_t* body) {
    const int section = is_huffman ? section_words(header_.width) : 0;
    __syncwarp();
    if (lane_index() == 0) {
      lists_.escape_room =
          body ? Room{body + escapes_at(), escapes_} : Room{lists_.escapes, ChunkLists::kEscapes};
      lists_.low_room = body ? Room{body + low_bits_at(), low_words_}
                             : Room{this->section() + section, arena_words_ - section};
    }
    width_ = is_huffman ? header_.width : 0;
    origin_ = is_huffman ? header_.origin : 0;
    escapes_ = low_words_ = bits_ = 0;
    own_width_ = own_length_ = ored_ = own_outliers_ = 0;
    store_wide(reinterpret_cast<uint32_t*>(lists_.outliers) + lane_index() * kGroup, Group<uint32_t>{});
#pragma unroll 4
    for (int word = 4 * lane_index(); word < section; word += 4 * kWarp) {
      store_wide(this->section() + word, Array<uint32_t, 4>{});
    }
    __syncwarp();
  }

  // `outliers` has a byte for each block.
  COMET_DEVICE void mark(uint32_t outliers, int first) {
    own_outliers_ += __popc(outliers);
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      lists_.outliers[group_start(first, block) / kGroup] = uint8_t(outliers >> block * kGroup);
    }
  }

  // Tiles are added in order.
  COMET_DEVICE void add(Tile& tile, int first) {
    if (origin_) {
#pragma unroll
      for (int k = 0; k < kTileBlocks * kGroup; ++k) tile.at[k / kGroup].at[k % kGroup] -= origin_;
    }
    static_assert(kTileBlocks == 2);
    const Extremes one = Extremes::of(tile.at[0]), other = Extremes::of(tile.at[1]);
    const Extremes both = {lesser(one.least, other.least), greater(one.most, other.most)};
    ored_ |= (both.least + origin_) | (both.most + origin_);
    if (!width_) {
      add_packed(tile.at[0], one, uint32_t(first) / kBlock);
      add_packed(tile.at[1], other, uint32_t(first) / kBlock + 1);
      return;
    }
    if (any_lane(!both.fit(bias_, width_, 0))) {
      const ShiftChoice choice = tables_.choices[lane_index() % ShiftChoice::kCandidates];
      const int shifts[] = {choice.best(one), choice.best(other)};
      add_shifted(tile.at[0], one, shifts[0], uint32_t(first) / kBlock);
      add_shifted(tile.at[1], other, shifts[1], uint32_t(first) / kBlock + 1);
    }
    visit_field_width(width_, [&](auto width) { add_codes<decltype(width)::value>(tile, first); });
  }

  // Leaves what absorb() needs in the arena. A barrier must follow.
  COMET_DEVICE void hand_over() {
    lists_.block.fill({{own_width_, own_length_, own_outliers_, ored_, uint32_t(escapes_),
                        uint32_t(low_words_), uint32_t(bits_), 0}});
  }

  // Appends the tiles of the writer whose arena lies so many words further, as if they had been added here.
  COMET_DEVICE void absorb(int distance) {
    ChunkLists& other = *reinterpret_cast<ChunkLists*>(reinterpret_cast<uint32_t*>(&lists_) + distance);
    const auto [width, length, outliers, ored, escapes, low_words, bits, unused] = other.block.own_group().at;
    own_width_ |= width, own_length_ |= length, own_outliers_ += outliers, ored_ |= ored;
    const auto append = [](Room from, int count, Room to, int& used) {
      if (used + count <= to.size) copy_words(from.words, count, to.words + used);
      used += count;
    };
    append(other.escape_room, int(from_lane(escapes, 0)), lists_.escape_room, escapes_);
    append(other.low_room, int(from_lane(low_words, 0)), lists_.low_room, low_words_);
    if (any_lane(outliers)) {
      auto* marks = const_cast<uint32_t*>(own_marks());
#pragma unroll
      for (int word = 0; word < kBlock / 32; ++word) marks[word] |= marks[word + distance];
    }
    const int at = kCodesAt + bits_, count = int(from_lane(bits, 0));
    bits_ += count;
    if (!width_ || bits_ > most_code_bits(width_)) return;
    const uint32_t* codes = section() + distance + kCodesAt / 32;
#pragma unroll 2
    for (int word = 2 * lane_index(); 32 * word < count; word += 2 * kWarp) {
      put(at + 32 * word, {codes[word], codes[word + 1], 0});
    }
  }

  // Ends a pass. Returns false if a Huffman chunk breaks a limit, or would be all zeros, which bitpack for
  // free.
  COMET_DEVICE bool finish() {
    __syncwarp();
    if (!width_) return true;
    own_length_ = own_length_ >> lane_index() % kTileBlocks * 16 & 0xffff;
    const bool is_used = lane_index() < blocks_;
    const bool is_whole = bits_ <= most_code_bits(width_);
    bits_ = int(warp_sum(is_used ? own_length_ : 0));
    length_base_ = int(warp_min(is_used ? own_length_ : UINT32_MAX));
    length_bits_ = bit_width(warp_max(is_used ? own_length_ : 0) - length_base_);
    return any_lane(ored_) && is_whole && escapes_ <= kMaxEscapes && section_bits() <= 8 * kMaxHuffmanBytes;
  }

  COMET_DEVICE int outliers() const { return int(warp_sum(own_outliers_)); }

  // Lane b gets a bit for each outlier of block b.
  COMET_DEVICE const uint32_t* own_marks() const {
    return reinterpret_cast<const uint32_t*>(lists_.outliers) + lane_index() * (kBlock / 32);
  }

  COMET_DEVICE ChunkKind kind() const { return width_ ? ChunkKind::kHuffman : ChunkKind::kBitpack; }
  COMET_DEVICE ChunkHeader header() const {
    if (!width_) return {};
    return {0, uint16_t(escapes_), uint16_t(length_base_), uint8_t(length_bits_), low_words_ > 0};
  }
  COMET_DEVICE int body_words() const { return section_at() + divide_up(section_bits(), 32); }
  COMET_DEVICE bool has_overflowed() const {
    return escapes_ > lists_.escape_room.size || low_words_ > lists_.low_room.size;
  }

  // `words` includes the chunk's padding.
  COMET_DEVICE void write(uint32_t* body, int words) const {
    auto* widths = reinterpret_cast<uint8_t*>(body);
    const uint32_t next_width = from_lane(own_width_, lane_index() | 1);
    if (!width_ && lane_index() < 4 * escapes_at()) widths[lane_index()] = uint8_t(own_width_);
    if (width_ && low_words_ > 0 && lane_index() % 2 == 0) {
      widths[lane_index() / 2] = uint8_t(own_width_ | next_width << 4);
    }
    copy_words(lists_.escape_room.words, escapes_, body + escapes_at());
    copy_words(lists_.low_room.words, low_words_, body + low_bits_at());
    if (width_) write_section(body + section_at());
    if (lane_index() == 0 && words > body_words()) body[words - 1] = 0;
  }

 private:
  COMET_DEVICE uint32_t* section() const { return reinterpret_cast<uint32_t*>(&lists_ + 1); }
  COMET_DEVICE int section_bits() const { return width_ ? blocks_ * length_bits_ + bits_ : 0; }

  // In words, from the body's start.
  COMET_DEVICE int escapes_at() const {
    return !width_ ? divide_up(blocks_, 4) : low_words_ > 0 ? kShiftWords : 0;
  }
  COMET_DEVICE int low_bits_at() const { return escapes_at() + escapes_; }
  COMET_DEVICE int section_at() const { return low_bits_at() + low_words_; }

  // Of the shared block.
  COMET_DEVICE void add_low_bits(int count) {
    const Room room = lists_.low_room;
    uint32_t* words = room.words + uint32_t(low_words_);
    low_words_ += count * kLanes;
    if (low_words_ <= int(room.size)) pack_block(lists_.block, count, words);
  }

  COMET_DEVICE void add_packed(Group<uint32_t> group, Extremes extremes, int block) {
    const uint32_t folded = warp_max(uint32_t(greater(extremes.most, ~extremes.least)));
    const BlockWidth width = BlockWidth::covering(any_lane(extremes.least < 0) ? UINT32_MAX : folded, folded);
    if (block >= blocks_ || !width.bits()) return;
    if (lane_index() == block) own_width_ = width.byte;
#pragma unroll
    for (uint32_t& residual : group.at) residual += width.bias();
    lists_.block.fill(group);
    add_low_bits(width.bits());
  }

  // Writes a Huffman block's low bits and escapes, and leaves in the group only what its symbols hold.
  COMET_DEVICE void add_shifted(Group<uint32_t>& group, Extremes extremes, int shift, int block) {
    uint32_t escaping = lanes_where(!extremes.fit(bias_, width_, shift));
    if (!(shift | escaping)) return;
    if (lane_index() == block) own_width_ = shift;
    lists_.block.fill(group);
    if (shift) add_low_bits(shift);
    if (escaping) {
      __syncwarp();
#pragma unroll 1
      while (escaping) add_escapes(block, take_lowest(escaping), shift);
      group = lists_.block.own_group();
    }
#pragma unroll
    for (uint32_t& residual : group.at) residual = uint32_t(int32_t(residual) >> shift);
  }

  // Takes the excess out of one group of the shared block. The first lanes have a value each.
  COMET_DEVICE void add_escapes(int block, int group, int shift) {
    const int place = group * kGroup + lane_index();
    const uint32_t residual = lane_index() < kGroup ? lists_.block[place] : 0;
    const int32_t high = int32_t(residual + (bias_ << shift)) >> (width_ + shift);
    const uint32_t lanes = lanes_where(high != 0);
    const int index = escapes_ + __popc(lanes & ((1u << lane_index()) - 1));
    if (high != 0) {
      lists_.block[place] = residual - (uint32_t(high) << (width_ + shift));
      const Room room = lists_.escape_room;
      if (index < int(room.size)) room.words[index] = Escape::of(block * kBlock + place, high).word;
    }
    // An excess that the format cannot hold makes the chunk one with too many escapes.
    escapes_ += any_lane(!Escape::fits(high)) ? kMaxEscapes + 1 : __popc(lanes);
  }

  // The codes of up to four symbols, the first lowest.
  struct Codes {
    uint32_t low, high;
    uint32_t length;
  };

  template <int kCount>
  COMET_DEVICE static Codes look_up(const uint32_t* const* entries) {
    Codes codes = {};
#pragma unroll
    for (int k = kCount - 1; k >= 0; --k) {
      const uint32_t entry = *entries[k];
      if (k < kCount - 2) codes.high = __funnelshift_l(codes.low, codes.high, entry);
      codes.low = __funnelshift_l(entry, codes.low, entry);
      codes.length += entry;
    }
    codes.length &= 0xff;
    return codes;
  }

  // Neighbours share words, so bits are ORed into place.
  COMET_DEVICE void put(uint32_t at, Codes codes) const {
    uint32_t* word = opaque_shared(section() + at / 32);
    atomicOr(word, __funnelshift_l(0, codes.low, at));
    atomicOr(word + 1, __funnelshift_l(codes.low, codes.high, at));
    if (const uint32_t rest = __funnelshift_l(codes.high, 0, at)) atomicOr(word + 2, rest);
  }

  // A block past the chunk's end gets codes too, which write_section() cuts off.
  template <int kWidth>
  COMET_DEVICE void add_codes(const Tile& tile, int first) {
    constexpr int kJoined = lesser(kWidth, 4), kParts = kWidth / kJoined;
    static_assert(kTileBlocks == 2, "one sum has both blocks' lengths, in its halves");
    Array<Array<Codes, kParts>, kTileBlocks> codes;
    uint32_t lengths = 0;
#pragma unroll
    for (int k = 0; k < kTileBlocks; ++k) {
      const auto entries = entries_of<kWidth>(tile.at[k], bias_, tables_.codes);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        codes.at[k].at[part] = look_up<kJoined>(entries.at + part * kJoined);
        lengths += codes.at[k].at[part].length << 16 * k;
      }
    }
    const uint32_t ends = inclusive_sum(lengths), totals = from_lane(ends, kWarp - 1);
    const uint32_t starts = ends - lengths + (totals << 16), tile_at = kCodesAt + bits_;
    if (uint32_t(lane_index()) / kTileBlocks == uint32_t(first) / kTile) own_length_ = totals;
    bits_ += (totals & 0xffff) + (totals >> 16);
    if (kWidth == 8 && bits_ > most_code_bits(kWidth)) return;
#pragma unroll
    for (int k = 0; k < kTileBlocks; ++k) {
      uint32_t at = tile_at + (starts >> 16 * k & 0xffff);
#pragma unroll
      for (const Codes& part : codes.at[k].at) {
        put(at, part);
        at += part.length;
      }
    }
  }

  COMET_DEVICE void write_section(uint32_t* to) const {
    const int start = kCodesAt - blocks_ * length_bits_, words = divide_up(section_bits(), 32);
    if (lane_index() < blocks_) put(start + lane_index() * length_bits_, {own_length_ - length_base_, 0, 0});
    __syncwarp();
    const uint32_t* from = section() + start / 32;
#pragma unroll 4
    for (int word = lane_index(); word < words - 1; word += kWarp) {
      to[word] = __funnelshift_r(from[word], from[word + 1], start);
    }
    const uint32_t last = __funnelshift_r(from[words - 1], from[words], start);
    if (lane_index() == 0) to[words - 1] = last & low_mask(section_bits() - 32 * (words - 1));
  }

  // A second pass has written its lists in place.
  COMET_DEVICE static void copy_words(const uint32_t* from, int count, uint32_t* to) {
    if (from == to) return;
#pragma unroll 4
    for (int word = lane_index(); word < count; word += kWarp) to[word] = from[word];
  }

  const Header& header_;
  const CodeTables& tables_;
  ChunkLists& lists_;
  const int arena_words_;  // after the lists
  const int blocks_;
  const uint32_t bias_;

  int width_ = 0;  // 0 in a bitpack chunk
  uint32_t origin_ = 0;
  int escapes_ = 0, low_words_ = 0, bits_ = 0;
  uint32_t own_width_ = 0,
           own_length_ = 0;  // lane b has the shift or the BlockWidth of block b, and its bits
  uint32_t own_outliers_ = 0;
  uint32_t ored_ = 0;  // not 0 if any residual is not
  int length_base_ = 0, length_bits_ = 0;
};

}  // namespace comet::cuda

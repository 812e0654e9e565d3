// The body of a Huffman chunk.
#pragma once

#include "../huffman_reader.h"
#include "bitpack.h"
#include "codes.h"
#include "stages.h"
#include "symbols.h"

namespace comet::cpu {
namespace {

// Takes a chunk's blocks in order.
class HuffmanWriter {
 public:
  static constexpr ChunkKind kKind = ChunkKind::kHuffman;

  explicit HuffmanWriter(const Encoder& encoder) : encoder_(encoder), window_(encoder.job.header.window()) {}

  void add(const uint32_t* residuals, Prefetcher& input) {
    const Block block(residuals, window_, encoder_.job.header.patience);
    const int shift = block.shift();
    const uint32_t low = window_.low(shift);
    all_zero_ &= block.is_all_zero();
    if (block.has_escapes() && fits_) list_escapes(block, residuals, low, window_.width + shift);
    if (shift) pack_block(residuals, 0 - low, shift, low_bits_ + low_bytes_);
    low_bytes_ += packed_bytes(shift);
    shifts_.pairs[blocks_ / 2] |= uint8_t(shift << blocks_ % 2 * 4);

    const uint32_t start = code_bits();
    visit_field_width(window_.width, [&](auto width) { put_codes<width>(block, input); });
    const uint32_t length = lengths_[blocks_++] = code_bits() - start;
    shortest_ = lesser(shortest_, length);
    longest_ = greater(longest_, length);
  }

  // If not, the chunk is bitpacked.
  bool suits() const { return fits_ && !all_zero_ && section_bytes() <= kMaxHuffmanBytes; }

  ChunkHeader header() const {
    return {0, uint16_t(escape_count_), uint16_t(shortest_), uint8_t(length_bits()), low_bytes_ > 0};
  }
  int body_bytes() const { return shift_bytes() + 4 * escape_count_ + low_bytes_ + section_bytes(); }

  void write(uint8_t* body) const {
    const auto append = [&](const void* from, size_t size) {
      memcpy(body, from, size);
      body += size;
    };
    append(&shifts_, shift_bytes());
    append(escapes_, 4 * escape_count_);
    append(low_bits_, low_bytes_);
    uint8_t section[kMaxHuffmanBytes + 16];
    BitWriter writer = {section};
    for (int block = 0; block < blocks_; ++block) {
      writer.put(lengths_[block] - shortest_, length_bits());
      writer.flush();
    }
    if (writer.filled == 0) {  // as in every whole chunk
      append(section, writer.next - section);
      append(codes_, divide_up(code_bits(), 8u));
      return;
    }
    for (uint32_t bit = 0; bit < code_bits(); bit += 8) {
      writer.put(codes_[bit / 8], 8);
      writer.flush();
    }
    append(section, section_bytes());
  }

 private:
  uint32_t code_bits() const { return writer_.position(codes_); }
  int length_bits() const { return bit_width(longest_ - shortest_); }
  int shift_bytes() const { return low_bytes_ ? sizeof(Shifts) : 0; }
  int section_bytes() const { return divide_up<int>(blocks_ * length_bits() + code_bits(), 8); }

  void list_escapes(const Block& block, const uint32_t* residuals, uint32_t low, int bits) {
    block.for_each_escape([&](int i) {
      const int32_t high = int32_t(residuals[i] - low) >> bits;
      fits_ &= Escape::fits(high);
      escapes_[escape_count_++] = Escape::of(blocks_ * kBlock + i, high);
    });
    fits_ &= escape_count_ <= kMaxEscapes;
  }

  template <int kWidth>
  __attribute__((noinline)) void put_codes(const Block& block, Prefetcher& input) {
    constexpr int kCount = kBlock * kWidth / 8;
    alignas(64) uint16_t entries[kCount];
    block.make_symbols<kWidth>(entries);
    Prefetcher ahead = input;
    for (int at = 0; at < kCount; at += kCodesAtOnce) {
      ahead.pass<kCodesAtOnce * 8 / kWidth>();
      look_up(encoder_.table, entries + at);
    }
    input = ahead;
    put_entries<kCount>(entries, writer_);
  }

  const Encoder& encoder_;
  const Window window_;
  int blocks_ = 0, escape_count_ = 0, low_bytes_ = 0;
  uint32_t shortest_ = UINT32_MAX, longest_ = 0;
  bool fits_ = true, all_zero_ = true;
  Shifts shifts_ = {};
  uint32_t lengths_[kBlocks];
  Escape escapes_[kMaxEscapes + kBlock];
  alignas(64) uint8_t low_bits_[kBlocks * packed_bytes(kMaxShift)];
  uint8_t codes_[kChunk * kMaxCodeBits / 8 + 8];
  BitWriter writer_ = {codes_};
};

class HuffmanReader {
 public:
  HuffmanReader(const Decoder& decoder, const uint8_t* body, int size, ChunkHeader head, int blocks)
      : table_(decoder.table),
        window_(decoder.header.window()),
        blocks_(blocks),
        shifts_(head.shifted ? load<Shifts>(body) : Shifts{}),
        escape_(body + head.shifted * sizeof(Shifts)),
        escapes_end_(escape_ + 4 * head.escapes),
        low_bits_(escapes_end_),
        next_chunk_{reinterpret_cast<uintptr_t>(body + size), 1} {
    const uint8_t* codes = low_bits_;
    for (int block = 0; head.shifted && block < blocks; ++block) codes += packed_bytes(shifts_.of(block));
    section_.read(codes, int(body + size - codes), head, blocks);
  }

  // Blocks are read in order. `output` is where their values will go.
  void read(int block, uint32_t* residuals, Prefetcher output) {
    next_chunk_.pass<kBlock / 2>();
    const int shift = shifts_.of(block), place = block % BitSection::kTogether;
    visit_field_width(window_.width, [&](auto width) {
      if (place == 0) decode<width>(block, output);
      make_residuals<width>(entries_ + place * kBlock * width / 8, window_.low(shift), shift, residuals);
    });
    if (shift) add_block(low_bits_, shift, residuals);
    low_bits_ += packed_bytes(shift);
    for (; escape_ < escapes_end_ && load<Escape>(escape_).position() / kBlock == block; escape_ += 4) {
      const auto escape = load<Escape>(escape_);
      residuals[escape.position() % kBlock] += escape.addend(window_.width + shift);
    }
  }

 private:
  template <int kWidth>
  __attribute__((noinline)) void decode(int first, Prefetcher output) {
    section_.decode<kWidth>(table_, first, blocks_, entries_, output);
  }

  const DecodeTable& table_;
  const Window window_;
  const int blocks_;
  const Shifts shifts_;
  const uint8_t *escape_, *escapes_end_, *low_bits_;
  Prefetcher next_chunk_;  // which mostly lies after this one, and takes four bits a value or so
  BitSection section_;
  alignas(64) uint16_t entries_[BitSection::kTogether * kBlock + kShorts];
};

}  // namespace
}  // namespace comet::cpu

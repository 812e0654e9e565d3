// Blocks of residuals at a fixed width.
#pragma once

#include "lanes.h"

namespace comet::cpu {
namespace {

constexpr int kRows = kBlock / kLanes;

// Calls visit(width), with a constant for the common widths so that the loops over rows unroll.
template <int kWidth = 1, class Visit>
COMET_SHARED void visit_width(int width, Visit visit) {
  if constexpr (kWidth > 12) {
    visit(width);
  } else if (width == kWidth) {
    visit(std::integral_constant<int, kWidth>());
  } else {
    visit_width<kWidth + 1>(width, visit);
  }
}

// Packs the low `bits` bits, 1 to 32, of each residual + bias.
__attribute__((flatten)) void pack_block(const uint32_t* residuals, uint32_t bias, int bits,
                                         uint8_t* packed) {
  visit_width(bits, [&](auto width) {
    Lanes word = {};
#pragma GCC unroll 32
    for (int row = 0; row < kRows; ++row) {
      const Lanes field = (lanes_at(residuals + row * kLanes) + bias) & low_mask(width);
      const int at = row * width % 32;
      word |= field << at;
      if (at + width >= 32) {
        lanes_at(packed + row * width / 32 * sizeof(Lanes)) = word;
        word = field >> 1 >> (31 - at);
      }
    }
  });
}

// Calls put(the lanes of `residuals`, their fields) for each row.
template <class Put>
COMET_SHARED void unpack_fields(const uint8_t* packed, int bits, uint32_t* residuals, Put put) {
  visit_width(bits, [&](auto width) {
#pragma GCC unroll 32
    for (int row = 0; row < kRows; ++row) {
      const uint8_t* word = packed + row * width / 32 * sizeof(Lanes);
      const int at = row * width % 32;
      Lanes field = lanes_at(word) >> at;
      if (at + width > 32) field |= lanes_at(word + sizeof(Lanes)) << (32 - at);
      field &= low_mask(width);
      put(lanes_at(residuals + row * kLanes), field);
    }
  });
}

__attribute__((flatten)) void add_block(const uint8_t* packed, int bits, uint32_t* residuals) {
  unpack_fields(packed, bits, residuals, [](Lanes& to, const Lanes& field) { to += field; });
}

// Takes a chunk's blocks in order.
class BitpackWriter {
 public:
  static constexpr ChunkKind kKind = ChunkKind::kBitpack;

  void add(const uint32_t* residuals, Prefetcher& input) {
    input.pass<kBlock>();
    uint32_t ored = 0, folded = 0;
    for (int i = 0; i < kBlock; ++i) {
      ored |= residuals[i];
      folded |= residuals[i] ^ uint32_t(int32_t(residuals[i]) >> 31);
    }
    const BlockWidth width = widths_[blocks_++] = BlockWidth::covering(ored, folded);
    if (width.bits()) pack_block(residuals, width.bias(), width.bits(), words_ + filled_);
    filled_ += packed_bytes(width.bits());
  }

  ChunkHeader header() const { return {}; }
  int body_bytes() const { return round_up(blocks_, 4) + filled_; }

  void write(uint8_t* body) const {
    memcpy(body, widths_, round_up(blocks_, 4));
    memcpy(body + round_up(blocks_, 4), words_, filled_);
  }

 private:
  int blocks_ = 0, filled_ = 0;
  BlockWidth widths_[kBlocks] = {};
  alignas(64) uint8_t words_[kBlocks * packed_bytes(32)];
};

class BitpackReader {
 public:
  BitpackReader(const uint8_t* body, int blocks) : widths_(body), packed_(body + round_up(blocks, 4)) {}

  // Blocks are read in order. `output` is where their values will go.
  __attribute__((flatten)) void read(int block, uint32_t* residuals, Prefetcher output) {
    output.next += kTile * output.value_size;
    output.pass<kBlock>();
    const BlockWidth width = {widths_[block]};
    if (width.bits() == 0) {
      memset(residuals, 0, kBlock * sizeof *residuals);
      return;
    }
    unpack_fields(packed_, width.bits(), residuals,
                  [bias = width.bias()](Lanes& to, const Lanes& field) { to = field - bias; });
    packed_ += packed_bytes(width.bits());
  }

 private:
  const uint8_t* widths_;
  const uint8_t* packed_;
};

}  // namespace
}  // namespace comet::cpu

// The layout of a stream, which every backend reads and writes. docs/internals/format.md specifies it in
// full.
//
//   Header | steps | centres | code lengths | directory | chunks
//
// Everything is little-endian, every section and chunk starts at a multiple of 8 bytes, and padding is
// zero. In memory the chunks lie in the order in which they were finished; the byte form sorts them.
#pragma once

#include <type_traits>

#include "portable.h"

namespace comet {

constexpr int kChunkLog2 = 13;
constexpr int kChunk = 1 << kChunkLog2;  // values in a chunk
constexpr int kBlock = 256;              // values in a bitpack block, and in a Huffman stream
constexpr int kBlocks = kChunk / kBlock;
constexpr int kGroup = 8;  // adjacent values that share a hash, and that a GPU's thread takes at once
constexpr int kLanes = 8;  // a block's bits are packed in this many interleaved sequences of words
constexpr int kSymbols = 256;
constexpr int kMaxCodeBits = 12;
constexpr int kMaxShift = 15;
constexpr int kMaxEscapes = kChunk / 8;
constexpr int kMaxHuffmanBytes = kChunk;  // of a chunk's bit section, stream lengths included
constexpr int kMinLag = 16;
constexpr int kMaxLag = kChunk / 4;
constexpr uint64_t kMaxValues = uint64_t{1} << 40;

enum class Dtype : uint8_t { kFloat32, kFloat16, kBfloat16, kFloat64, kUint8, kInt16, kInt32, kInt64 };

enum class Mode : uint8_t {
  kNearest,
  kNearestSign,
  kDither,
  kDitherZeros,
  kStochasticSign,
  kGate,     // which side of two thresholds a value lies on
  kInteger,  // the only mode of the integer types, and of no other
};

// Whether the decoder needs each value's dither. kStochasticSign needs it only to encode.
COMET_SHARED constexpr bool subtracts_dither(Mode mode) {
  return mode == Mode::kDither || mode == Mode::kDitherZeros;
}
COMET_SHARED constexpr bool is_dithered(Mode mode) {
  return subtracts_dither(mode) || mode == Mode::kStochasticSign;
}

// See dither.h. A stream that subtracts no dither has the first.
enum class DitherKind : uint8_t { kPairs, kGroups };

// The Lorenzo predictors subtract the code before (kLeft), the one `lag` before (kUp), or do both in turn.
// Codes before the chunk's start count as 0, and all arithmetic on codes wraps at 32 bits.
enum class Predictor : uint8_t { kNone, kLeft, kUp, kLeftUp, kChannel };
constexpr int kPredictors = 5;

COMET_SHARED bool uses_left(Predictor p) { return p == Predictor::kLeft || p == Predictor::kLeftUp; }
COMET_SHARED bool uses_up(Predictor p) { return p == Predictor::kUp || p == Predictor::kLeftUp; }

enum class ChunkKind : uint8_t { kConstant, kRaw, kBitpack, kHuffman };

COMET_SHARED int value_bytes(Dtype dtype) { return (0x84218224u >> (4 * int(dtype))) & 15; }
COMET_SHARED int step_bytes(Dtype dtype) { return dtype == Dtype::kFloat64 ? 8 : 4; }

// Maps a value's index to an entry of a table of `count`: one for each channel or row.
struct Axis {
  uint64_t inner;
  uint64_t count;

  COMET_SHARED uint64_t entry(uint64_t index) const { return count == 1 ? 0 : index / inner % count; }
};

// The residuals that a Huffman symbol can name. Each block keeps its own number of low bits raw, its `shift`,
// which widens the window about `origin`. So one table serves quiet channels and loud ones.
struct Window {
  uint32_t origin;
  int width;
  uint32_t bias;  // the field of the origin; under 2^width

  COMET_SHARED uint32_t low(int shift) const { return origin - (bias << shift); }
};

struct Header {
  uint64_t size;  // of the whole stream, in bytes
  uint64_t count;
  uint64_t seed;
  Axis step_axis;
  Axis centre_axis;  // {0, 0} unless the predictor is kChannel
  // kGate: its thresholds. Otherwise `low` is the bound, or the factor on a table of bounds, which
  // decoding does not need, and `high` is 0.
  double low;
  double high;
  int32_t origin;  // see Window
  uint32_t lag;    // 0 unless the predictor uses it
  Dtype dtype;
  Mode mode;
  Predictor predictor;
  uint8_t width;  // bits of a residual in a Huffman symbol: 1, 2, 4 or 8, or 0 in a stream without a table
  uint8_t bias;
  uint8_t chunk_log2;
  uint8_t patience;  // the encoder's, which decoding does not need: see Spread in plan.h
  DitherKind dither;

  COMET_SHARED bool has_pair_dither() const { return subtracts_dither(mode) && dither == DitherKind::kPairs; }
  COMET_SHARED Window window() const { return {uint32_t(origin), width, bias}; }
  COMET_SHARED uint64_t chunks() const { return divide_up<uint64_t>(count, kChunk); }
  COMET_SHARED int values_in(uint64_t chunk) const {
    return int(lesser<uint64_t>(kChunk, count - chunk * kChunk));
  }

  // Byte offsets of the sections: steps (float or double), centres (int16), code lengths (4 bits a symbol,
  // even symbols in the low half), and one ChunkEntry a chunk.
  COMET_SHARED uint64_t steps_at() const { return sizeof(Header); }
  COMET_SHARED uint64_t centres_at() const {
    return steps_at() + round_up<uint64_t>(step_axis.count * step_bytes(dtype), 8);
  }
  COMET_SHARED uint64_t lengths_at() const {
    return centres_at() + round_up<uint64_t>(centre_axis.count * sizeof(int16_t), 8);
  }
  COMET_SHARED uint64_t directory_at() const { return lengths_at() + (width ? kSymbols / 2 : 0); }
  COMET_SHARED uint64_t chunks_at() const { return directory_at() + 8 * chunks(); }
};
static_assert(sizeof(Header) == 88);

// Where a chunk lies in the stream, and how it is coded.
struct ChunkEntry {
  uint64_t bits;

  COMET_SHARED static ChunkEntry of(uint64_t offset, int size, ChunkKind kind) {
    return {offset / 8 | uint64_t(size / 8) << 44 | uint64_t(kind) << 60};
  }
  COMET_SHARED uint64_t offset() const { return (bits & ((uint64_t{1} << 44) - 1)) * 8; }
  COMET_SHARED int size() const { return int(bits >> 44 & 0xffff) * 8; }
  COMET_SHARED ChunkKind kind() const { return ChunkKind(bits >> 60); }
};

// A constant chunk is one value and a raw chunk is its decoded values. The other two kinds hold residuals,
// padded to whole blocks with any values, and start alike:
//
//   ChunkHeader | outlier values | outlier positions (uint16, ascending) | padding to 4 bytes | body
//
//   bitpack body:  a BlockWidth for each block | padding to 4 bytes | each block's packed words
//   Huffman body:  Shifts, if `shifted` | escapes (uint32, ascending) | each block's low bits | bit section
//
// Packing at w bits: value 8k + l of a block takes bits [kw, kw + w) of lane l, whose word j is the
// block's word 8j + l.
//
// With z = residual - window.low(shift), a Huffman symbol is a byte of 8 / width adjacent fields
// (z >> shift) mod 2^width, the first lowest. The bit section is read from each byte's lowest bit. It holds
// each block's length in bits, less `length_base`, in `length_bits` bits; then the blocks' codes without
// gaps. Codes are canonical (by length, then symbol), and their highest bit comes first.
struct ChunkHeader {
  uint16_t outliers;
  uint16_t escapes;
  uint16_t length_base;
  uint8_t length_bits;
  uint8_t shifted;  // 0 stands for a shift of 0 in every block

  // Byte offsets within the chunk.
  COMET_SHARED int positions_at(int value_size) const { return 8 + outliers * value_size; }
  COMET_SHARED int body_at(int value_size) const {
    return round_up(positions_at(value_size) + 2 * outliers, 4);
  }
};
static_assert(sizeof(ChunkHeader) == 8);

// Calls `visitor` with a Huffman symbol's field width as a constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
COMET_SHARED void visit_field_width(int width, Visitor visitor) {
  if (width & 4) {
    visitor(std::integral_constant<int, 4>());
  } else if (width & 8) {
    visitor(std::integral_constant<int, 8>());
  } else if (width & 2) {
    visitor(std::integral_constant<int, 2>());
  } else {
    visitor(std::integral_constant<int, 1>());
  }
}

COMET_SHARED constexpr int packed_bytes(int width) { return width * kBlock / 8; }

// Four bits for each block, even blocks in the low half.
struct Shifts {
  uint8_t pairs[kBlocks / 2];

  COMET_SHARED int of(int block) const { return pairs[block / 2] >> block % 2 * 4 & 15; }
};

// A bitpack block stores residual + bias() in bits() bits.
struct BlockWidth {
  uint8_t byte;

  // `ored` is the OR of the block's residuals r, and `folded` the OR of r ^ (r >> 31).
  COMET_SHARED static BlockWidth covering(uint32_t ored, uint32_t folded) {
    return {uint8_t(ored >> 31 ? 0x80 | (bit_width(folded) + 1) : bit_width(ored))};
  }
  COMET_SHARED int bits() const { return byte & 0x7f; }
  COMET_SHARED uint32_t bias() const { return byte & 0x80 ? 1u << (bits() - 1) : 0; }
};

// What a residual outside the window lacks: `high` is z >> (width + shift), with its sign.
struct Escape {
  uint32_t word;

  COMET_SHARED static bool fits(int32_t high) { return high >= -(1 << 18) && high < (1 << 18); }
  COMET_SHARED static Escape of(int position, int32_t high) {
    return {uint32_t(position) | uint32_t(high) << kChunkLog2};
  }
  COMET_SHARED int position() const { return word & (kChunk - 1); }
  COMET_SHARED uint32_t addend(int window_bits) const {
    return uint32_t(int32_t(word) >> kChunkLog2) << window_bits;
  }
};

}  // namespace comet

#include "stream.h"

#include <algorithm>
#include <cmath>

#include "huffman_reader.h"
#include "quantizer.h"

namespace comet {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw CorruptData(fault);
}

bool is_valid(Axis axis, uint64_t values) {
  const uint64_t most = std::max<uint64_t>(values, 1);
  return axis.inner >= 1 && axis.count >= 1 && axis.inner <= most && axis.count <= most / axis.inner;
}

void validate_header(const Header& header, uint64_t size) {
  require(header.size == size, "the stream's length is not the one in its header");
  require(header.count <= kMaxValues, "the stream claims more than 2**40 values");
  require(header.dtype <= Dtype::kInt64 && header.mode <= Mode::kInteger &&
              (header.dtype >= Dtype::kUint8) == (header.mode == Mode::kInteger),
          "the stream's dtype or mode is unknown");
  require(int(header.predictor) < kPredictors, "the stream's predictor is unknown");
  require(header.chunk_log2 == kChunkLog2, "the stream's chunk size is unknown");
  require(header.dither <= (subtracts_dither(header.mode) ? DitherKind::kGroups : DitherKind::kPairs),
          "the stream's dither is unknown");
  require(is_valid(header.step_axis, header.count), "the stream's bounds do not fit its values");
  require(header.predictor == Predictor::kChannel
              ? is_valid(header.centre_axis, header.count)
              : (header.centre_axis.inner | header.centre_axis.count) == 0,
          "the stream's channels do not fit its values");
  require(uses_up(header.predictor) ? header.lag >= kMinLag && header.lag <= kMaxLag : header.lag == 0,
          "the stream's row length is out of range");
  require(header.width <= 8 && (header.width & (header.width - 1)) == 0 && header.bias >> header.width == 0,
          "the stream's residual width or bias is out of range");
  const double most = header.dtype == Dtype::kFloat64 ? Ieee<double>::kMax : Ieee<float>::kMax;
  require(header.mode != Mode::kGate || (std::abs(header.low) <= most && std::abs(header.high) <= most),
          "the stream's thresholds are not finite");
  require(header.chunks_at() <= size, "the stream is too short for the values that it claims");
}

template <class Real>
void validate_steps(const uint8_t* steps, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) {
    const Real step = load<Real>(steps + i * sizeof(Real));
    require(!std::signbit(step) && std::isfinite(step), "a quantization step is negative or not finite");
  }
}

template <class Position>
void validate_positions(int entries, int limit, Position position) {
  for (int i = 0; i < entries; ++i) {
    require(position(i) < limit && (i == 0 || position(i) > position(i - 1)),
            "a chunk's outliers or escapes are out of place");
  }
}

// Each returns the bytes that the body uses.
int validate_bitpack(const uint8_t* body, int room, ChunkHeader head, int blocks) {
  require((head.escapes | head.length_base | head.length_bits | head.shifted) == 0,
          "a bitpack chunk has Huffman fields");
  int size = round_up(blocks, 4);
  require(size <= room, "a chunk is too short for its widths");
  for (int block = 0; block < blocks; ++block) {
    const BlockWidth width = {body[block]};
    require(width.bits() <= 32 && width.byte != 0x80, "a block's width is out of range");
    size += packed_bytes(width.bits());
  }
  return size;
}

int validate_huffman(const Header& header, const DecodeTable& table, const uint8_t* body, int room,
                     ChunkHeader head, int blocks) {
  require(header.width != 0, "a Huffman chunk is in a stream without a table");
  require(head.escapes <= kMaxEscapes && head.length_bits <= 12 && head.shifted <= 1,
          "a Huffman chunk's header is out of range");
  const int escapes_at = head.shifted * sizeof(Shifts);
  require(escapes_at <= room, "a chunk is too short for its shifts");
  const Shifts shifts = head.shifted ? load<Shifts>(body) : Shifts{};
  int front = escapes_at + 4 * head.escapes;
  for (int block = 0; block < kBlocks; ++block) {
    require(block < blocks || shifts.of(block) == 0, "a chunk has shifts for blocks that it lacks");
    front += packed_bytes(shifts.of(block));
  }
  require(front <= room && room - front < kMaxHuffmanBytes + 8, "a Huffman chunk's size is out of range");
  validate_positions(head.escapes, blocks * kBlock,
                     [&](int i) { return load<Escape>(body + escapes_at + 4 * i).position(); });

  const int size = std::min(room - front, kMaxHuffmanBytes);
  BitSection section;
  section.read(body + front, size, head, blocks);
  require(section.starts[blocks] <= 8u * size, "a chunk is too short for its codes");
  uint32_t ends[kBlocks];
  std::copy_n(section.starts + 1, blocks, ends);
  uint16_t entries[BitSection::kTogether * kBlock];
  visit_field_width(header.width, [&](auto width) {
    for (int first = 0; first < blocks; first += BitSection::kTogether) {
      section.decode<width>(table, first, blocks, entries);
    }
  });
  require(std::equal(ends, ends + blocks, section.starts), "a block's codes do not match its length");
  return front + divide_up(int(ends[blocks - 1]), 8);
}

void validate_chunk(const Header& header, const DecodeTable& table, const uint8_t* chunk, ChunkEntry entry,
                    int count) {
  const int size = value_bytes(header.dtype), blocks = divide_up(count, kBlock);
  require(entry.kind() <= ChunkKind::kHuffman, "a chunk's kind is unknown");
  int used = entry.kind() == ChunkKind::kConstant ? size : count * size;
  if (entry.kind() >= ChunkKind::kBitpack) {
    const auto head = load<ChunkHeader>(chunk);
    const int body = head.body_at(size), room = entry.size() - body;
    require(room >= 0, "a chunk is too short for its outliers");
    validate_positions(head.outliers, count,
                       [&](int i) { return load<uint16_t>(chunk + head.positions_at(size) + 2 * i); });
    used = body + (entry.kind() == ChunkKind::kBitpack
                       ? validate_bitpack(chunk + body, room, head, blocks)
                       : validate_huffman(header, table, chunk + body, room, head, blocks));
  }
  require(round_up(used, 8) == entry.size(), "a chunk's size does not match its contents");
}

}  // namespace

bool sort_chunks(const uint8_t* stream, uint64_t size, uint8_t* sorted) {
  if (size < sizeof(Header)) return false;
  const auto header = load<Header>(stream);
  if (header.count > kMaxValues || header.directory_at() > size || header.chunks_at() > size) return false;
  memcpy(sorted, stream, header.directory_at());
  uint64_t offset = header.chunks_at();
  for (uint64_t at = header.directory_at(); at < header.chunks_at(); at += 8) {
    const auto entry = load<ChunkEntry>(stream + at);
    if (std::max(offset, entry.offset()) + entry.size() > size) return false;
    store(sorted + at, ChunkEntry::of(offset, entry.size(), entry.kind()));
    memcpy(sorted + offset, stream + entry.offset(), entry.size());
    offset += entry.size();
  }
  return offset == size;
}

void validate(const uint8_t* stream, uint64_t size) {
  require(size >= sizeof(Header), "the stream is shorter than a header");
  const auto header = load<Header>(stream);
  validate_header(header, size);
  (header.dtype == Dtype::kFloat64
       ? validate_steps<double>
       : validate_steps<float>)(stream + header.steps_at(), header.step_axis.count);
  DecodeTable table;
  if (header.width) {
    require(is_complete_code(stream + header.lengths_at()), "the Huffman table is not a complete code");
    table.build(stream + header.lengths_at());
  }
  uint64_t offset = header.chunks_at();
  for (uint64_t chunk = 0; chunk < header.chunks(); ++chunk) {
    const auto entry = load<ChunkEntry>(stream + header.directory_at() + 8 * chunk);
    require(entry.offset() == offset && entry.size() > 0 && uint64_t(entry.size()) <= size - offset,
            "a chunk is out of place");
    validate_chunk(header, table, stream + offset, entry, header.values_in(chunk));
    offset += entry.size();
  }
  require(offset == size, "the stream has bytes after its last chunk");
}

}  // namespace comet

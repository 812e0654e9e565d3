// How a warp decodes a chunk, or a part of one. Each block of threads builds the Huffman table once.
#pragma once

#include "chunk_reader.cuh"
#include "dequantize.cuh"
#include "predict.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {
  alignas(16) Header header;
  DecodeTable table;
};

// The positions of a chunk that one warp writes.
struct Part {
  uint32_t chunk;
  ChunkEntry entry;
  int first, end;
};

// Draws a chunk into the cache, since finding its parts takes four loads of which each needs the one before.
class Prefetch {
 public:
  COMET_DEVICE void start(const uint8_t* stream, ChunkEntry entry) {
    constexpr int kSector = 32;  // bytes
    if (!entry.bits) return;
    const auto* words = reinterpret_cast<const uint32_t*>(stream + entry.offset());
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      words_.at[k] = words[lesser<uint32_t>((k * kWarp + lane_index()) * kSector, entry.size() - 4) / 4];
    }
  }

  // Loads whose results are never used would be left out, so they go to a word that nothing reads.
  COMET_DEVICE void finish(uint32_t* unread) const {
    uint32_t ored = 0;
#pragma unroll
    for (uint32_t word : words_.at) ored |= word;
    __syncwarp();
    if (lane_index() == 0) *unread = ored;
  }

 private:
  static constexpr int kLoads = 5;  // for five bits a value

  Array<uint32_t, kLoads> words_ = {};
};

// Copies a raw chunk's values, or repeats a constant chunk's.
template <bool kMapped>
COMET_DEVICE void copy_values(const uint8_t* chunk, bool is_constant, Part part, const Sink<kMapped>& sink) {
  const uint64_t first = repeated(load_bits(chunk, 0, sink.size), sink.size);
  if (!kMapped && is_aligned(sink.bytes(), 8)) {
    const int words = part.end * sink.size / 8;
#pragma unroll 8
    for (int word = part.first * sink.size / 8 + lane_index(); word < words; word += kWarp) {
      const uint64_t bits = is_constant ? first : reinterpret_cast<const uint64_t*>(chunk)[word];
      reinterpret_cast<uint64_t*>(sink.bytes())[word] = bits & sink.kept;
    }
    part.first = words * 8 / sink.size;
  }
#pragma unroll 1
  for (int position = part.first + lane_index(); position < part.end; position += kWarp) {
    sink.put(position, is_constant ? first : load_bits(chunk, position, sink.size));
  }
}

// Positions are read by the byte, since an odd number of uint8 values may precede them.
template <bool kMapped>
COMET_DEVICE void restore_outliers(const uint8_t* chunk, ChunkHeader head, Part part,
                                   const Sink<kMapped>& sink) {
  __syncwarp();  // they overwrite what other lanes have stored
#pragma unroll 1
  for (int index = lane_index(); index < head.outliers; index += kWarp) {
    const uint8_t* bytes = chunk + head.positions_at(sink.size) + 2 * index;
    const int position = bytes[0] | bytes[1] << 8;
    const uint64_t bits = load_bits(chunk + sizeof head, index, sink.size);
    if (position >= part.first && position < part.end) sink.put(position, bits);
  }
}

// Calls `look_ahead` once the part's own bytes have been read.
template <bool kMapped, class LookAhead>
COMET_DEVICE void decode_part(const DecodeJob& job, const Header& header, Part part, const Arena& arena,
                              LookAhead look_ahead) {
  const int size = value_bytes(header.dtype);
  const uint64_t kept = job.magnitudes ? ~repeated(uint64_t{1} << (8 * size - 1), size) : ~uint64_t{0};
  const Sink<kMapped> sink = {job.output, uint64_t(part.chunk) * kChunk, size, kept};
  const ChunkEntry entry = part.entry;
  const uint8_t* chunk = job.stream + entry.offset();
  if (entry.kind() == ChunkKind::kConstant || entry.kind() == ChunkKind::kRaw) {
    return copy_values(chunk, entry.kind() == ChunkKind::kConstant, part, sink);
  }

  const auto head = bit_cast<ChunkHeader>(*reinterpret_cast<const uint64_t*>(chunk));
  const int body_at = head.body_at(size);
  arena.axes->set(header, job.stream, part.chunk);
  Prediction prediction(header, *arena.axes);
  Dequantizer<kMapped> dequantizer(header, job.stream, arena.axes->bounds, sink);
  ChunkReader reader(header, shared_storage<Storage>().table, arena, entry.kind(), head,
                     reinterpret_cast<const uint32_t*>(chunk + body_at), (entry.size() - body_at) / 4,
                     divide_up(header.values_in(part.chunk), kBlock), part.first / kBlock);
#pragma unroll 1
  for (int first = part.first; first < part.end;) {
    const int loaded = kBlock * reader.load(first / kBlock, round_up(part.end, kTile) / kBlock);
    if (loaded >= part.end) look_ahead();
#pragma unroll 1
    for (; first < loaded; first += kTile) {
      dequantizer.fetch_steps(first);
      Tile tile = reader.read(first);
      prediction.add(tile, first);
      dequantizer.write(tile, first);
    }
  }
  if (head.outliers) restore_outliers(chunk, head, part, sink);
}

template <bool kMapped>
COMET_DEVICE void decode_chunks(const DecodeJob& job, int shared_bytes) {
  Header& header = shared_storage<Storage>().header;
  copy_header(*reinterpret_cast<const Header*>(job.stream), header);
  const Arena arena = Arena::of<Storage>(header, shared_bytes, ChunkReader::kLeastWords);
  const bool is_serial = uses_left(header.predictor) || uses_up(header.predictor);
  const Schedule schedule = Schedule::of(header, arena, !is_serial);
  const uint32_t chunks = uint32_t(header.chunks());
  const auto entry_of = [&](uint32_t chunk) {
    const auto* directory = reinterpret_cast<const ChunkEntry*>(job.stream + header.directory_at());
    return chunk < chunks ? directory[chunk] : ChunkEntry{};
  };
  ChunkEntry next = entry_of(schedule.first_chunk);
  const int code_length = header.width ? own_code_length(job.stream + header.lengths_at()) : 0;
  Prefetch prefetch;
  prefetch.start(job.stream, next);
  if (header.width) {
    struct Building {
      Storage storage;
      DecodeTableStorage scratch;  // where the arenas will be
    }& building = shared_storage<Building>();
    build_decode_table(code_length, building.storage.table, building.scratch);
  }
#pragma unroll 1
  for (uint32_t chunk = schedule.first_chunk; chunk < chunks; chunk += schedule.stride) {
    const Part part = {chunk, next, schedule.first(), lesser(schedule.end(), header.values_in(chunk))};
    next = entry_of(chunk + schedule.stride);
    prefetch.finish(arena.words + arena.size - 1);
    if (part.first < part.end) {
      decode_part<kMapped>(job, header, part, arena, [&] { prefetch.start(job.stream, next); });
    }
  }
}

template <class Kernel>
void launch_decoder(Kernel kernel, const DecodeJob& job, Target target) {
  const Residency card(target);
  const uint64_t blocks = lesser(divide_up<uint64_t>(job.count, kChunk), card.blocks);
  launch_with_arenas("launch the decode kernel", kernel, blocks, card, target, job);
}

}  // namespace
}  // namespace comet::cuda

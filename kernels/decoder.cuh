// How a block decodes its portion of a stream. It builds the Huffman table once, and then takes eight chunks
// at a time. Without `kMapped`, the job has no mapping.
#pragma once

#include "huffman_decoder.cuh"
#include "predict.cuh"
#include "quantize.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

// The values that one block writes. They are whole rows if it renormalises, so that it waits for no other
// block. A chunk that two blocks share is then decoded by both.
struct Portion {
  uint64_t each;
  uint64_t count;
  void* stages;

  COMET_DEVICE uint64_t begin() const { return blockIdx.x * each; }
  COMET_DEVICE uint64_t end() const { return lesser(begin() + each, count); }
};

// What a warp has found out about its chunk, for the whole block.
struct Prepared {
  const uint8_t* chunk;
  uint8_t* values;          // in the tensor, or the block's stage
  const uint32_t* symbols;  // null unless they have been decoded
  int size;                 // of the chunk, in bytes
  int count;
  uint32_t index;
  ChunkKind kind;
  bool is_staged;
  uint8_t padding[2];  // named, so that a copy reads nothing unwritten

  COMET_DEVICE ChunkHeader head() const {
    return bit_cast<ChunkHeader>(*reinterpret_cast<const uint64_t*>(chunk));
  }
};

struct Storage {
  union {
    Tile tile;
    HuffmanDecoderStorage huffman;
    DecodeTableStorage building;
  };
  DecodeTable table;
  ScanStorage scan;
  ChunkView view;
  Prepared prepared[kWarps];
};

// Copies a raw chunk's values, or repeats a constant chunk's.
COMET_DEVICE void copy_values(const uint8_t* chunk, bool constant, const Sink& sink) {
  const int size = sink.value_size;
  const uint64_t first = repeated(load_bits(chunk, 0, size), size);
  const int words = is_aligned(sink.values, 8) ? sink.count * size / 8 : 0;
#pragma unroll 4
  for (int word = thread_index(); word < words; word += kThreads) {
    const uint64_t bits = constant ? first : reinterpret_cast<const uint64_t*>(chunk)[word];
    static_cast<uint64_t*>(sink.values)[word] = bits & sink.kept;
  }
#pragma unroll 1
  for (int position = words * 8 / size + thread_index(); position < sink.count; position += kThreads) {
    store_bits(sink.values, position, size,
               (constant ? first : load_bits(chunk, position, size)) & sink.kept);
  }
}

// Positions are read by the byte, since an odd number of uint8 values may precede them.
COMET_DEVICE void restore_outliers(const uint8_t* chunk, ChunkHeader head, const Sink& sink) {
  const int size = sink.value_size;
#pragma unroll 1
  for (int index = thread_index(); index < head.outliers; index += kThreads) {
    const uint8_t* position = chunk + head.positions_at(size) + 2 * index;
    store_bits(sink.values, position[0] | position[1] << 8, size,
               load_bits(chunk + sizeof head, index, size) & sink.kept);
  }
}

// Each warp takes a chunk, if there is one at its index. A Huffman chunk's symbols wait in the memory that
// its values will take, since shared memory has no room for eight chunks' worth. Holds barriers.
template <bool kMapped>
COMET_DEVICE void prepare_chunks(const DecodeJob& job, const Portion& portion, uint64_t index,
                                 Storage& storage) {
  const Header& header = *reinterpret_cast<const Header*>(job.stream);
  const Mapping& mapping = job.output.mapping;
  const int size = value_bytes(header.dtype), final_size = kMapped ? value_bytes(mapping.dtype) : size;
  const uint64_t start = index * kChunk;
  Prepared own = {};
  uint8_t* place = nullptr;  // of the chunk's values in the tensor, if all are this block's
  if (start < portion.end()) {
    const ChunkEntry entry = reinterpret_cast<const ChunkEntry*>(job.stream + header.directory_at())[index];
    const int count = int(lesser<uint64_t>(job.count - start, kChunk));
    const bool is_whole = !kMapped || (start >= portion.begin() && start + count <= portion.end());
    const bool is_staged = kMapped && (mapping.maps() || !is_whole);
    place = is_whole ? static_cast<uint8_t*>(job.output.values) + start * final_size : nullptr;
    uint8_t* values = is_staged ? own_stage(portion.stages, size) : place;
    own = {job.stream + entry.offset(),
           values,
           nullptr,
           entry.size(),
           count,
           uint32_t(index),
           entry.kind(),
           is_staged,
           {}};
  }
  const int blocks = divide_up(own.count, kBlock), gap = int((0 - reinterpret_cast<uintptr_t>(place)) % 16);
  const bool has_room = own.kind == ChunkKind::kHuffman && place &&
                        gap + blocks * packed_bytes(header.width) <= own.count * final_size;
  uint32_t* section = storage.huffman.sections[warp_index()];
  if (has_room) {
    const HuffmanChunk chunk(own.chunk, own.size, size, blocks);
    if (chunk.padded_words() <= HuffmanDecoderStorage::kWarpWords) {
      chunk.copy_section<kWarp>(section, lane_index());
      own.symbols = reinterpret_cast<uint32_t*>(place + gap);
    }
  }
  __syncthreads();
  if (lane_index() == 0) storage.prepared[warp_index()] = own;
  if (own.symbols) {
    const HuffmanChunk chunk(own.chunk, own.size, size, blocks);
    chunk.decode_symbols(section, header.width, storage.table, reinterpret_cast<uint32_t*>(place + gap));
  }
  __syncthreads();
}

COMET_DEVICE void decode_residuals(const uint8_t* stream, const Prepared& prepared, const Sink& sink,
                                   Storage& storage) {
  const Header& header = *reinterpret_cast<const Header*>(stream);
  storage.view.prepare(header, prepared.index);
  const int blocks = int(divide_up<uint32_t>(sink.count, kBlock));
  if (prepared.kind == ChunkKind::kHuffman) {
    const HuffmanChunk chunk(prepared.chunk, prepared.size, sink.value_size, blocks);
    const uint32_t* symbols = prepared.symbols;
    if (!symbols) {
      chunk.decode_alone(header.width, storage.table, storage.huffman);
      symbols = storage.huffman.alone.symbols;
    }
    chunk.fill(header, symbols, storage.tile);
  } else {
    const uint8_t* body = prepared.chunk + prepared.head().body_at(sink.value_size);
    decode_bitpack(reinterpret_cast<const uint32_t*>(body), blocks, storage.tile);
  }
  unpredict(header, stream, storage.view, storage.tile, storage.scan);
  visit_quantizer(header, [&](auto quantizer) {
    dequantize(quantizer, header, stream, storage.view, storage.tile, sink);
  });
  // Outliers overwrite what other threads have stored, and the next chunk overwrites the tile.
  __syncthreads();
  if (const ChunkHeader head = prepared.head(); head.outliers) {
    restore_outliers(prepared.chunk, head, sink);
  }
}

// Takes a chunk from the stage to the tensor. After a `turn` that ends a batch, it renormalises the rows that
// the batch has completed. Holds barriers.
COMET_DEVICE void finish_chunk(const Output& output, const Portion& portion, int turn,
                               const Prepared& prepared) {
  const uint64_t index = prepared.index, start = index * kChunk, end = lesser(start + kChunk, portion.end());
  __syncthreads();
  if (prepared.is_staged) {
    const int first = int(greater(start, portion.begin()) - start);
    unmap_chunk(output.mapping, prepared.values, start, first, int(end - start), output.values);
    __syncthreads();
  }
  if (output.mapping.row && (turn == kWarps - 1 || end == portion.end())) {
    const uint64_t batch = greater((index - turn) * kChunk, portion.begin());
    renormalise(output.mapping, output.values, batch / output.mapping.row, end / output.mapping.row);
  }
}

template <bool kMapped>
COMET_DEVICE void decode_chunks(const DecodeJob& job, const Portion& portion, Storage& storage) {
  const Header& header = *reinterpret_cast<const Header*>(job.stream);
  if (header.width) {
    build_decode_table(job.stream + header.lengths_at(), storage.table, storage.building);
  }
  const int size = value_bytes(header.dtype);
  const uint64_t kept = job.magnitudes ? ~repeated(uint64_t{1} << (8 * size - 1), size) : ~uint64_t{0};
  const uint32_t end = uint32_t(divide_up<uint64_t>(portion.end(), kChunk));
  int turn = 0;
#pragma unroll 1
  for (uint32_t index = uint32_t(portion.begin() / kChunk); index < end;
       ++index, turn = (turn + 1) % kWarps) {
    if (turn == 0) {
      prepare_chunks<kMapped>(job, portion, index + warp_index(), storage);
    }
    const Prepared& prepared = storage.prepared[turn];
    const Sink sink = {prepared.values, prepared.count, size, kept};
    if (prepared.kind == ChunkKind::kConstant || prepared.kind == ChunkKind::kRaw) {
      copy_values(prepared.chunk, prepared.kind == ChunkKind::kConstant, sink);
    } else {
      decode_residuals(job.stream, prepared, sink, storage);
    }
    if constexpr (kMapped) {
      finish_chunk(job.output, portion, turn, prepared);
    }
  }
}

template <class Kernel>
void launch_decoder(Kernel kernel, const DecodeJob& job, void* stages, Target target) {
  int resident = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kThreads, sizeof(Storage)),
        "fit the decode kernel to the device");
  const uint64_t row = job.output.mapping.row, unit = row && kChunk % row ? row : kChunk;
  const uint64_t fitting = lesser(divide_up<uint64_t>(job.count, kChunk), multiprocessors(target) * resident);
  const uint64_t most = stages ? lesser<uint64_t>(fitting, kMostStages) : fitting;
  const uint64_t each = divide_up(divide_up(job.count, unit), most) * unit;
  launch<Storage>("launch the decode kernel", kernel, divide_up(job.count, each), target, job,
                  Portion{each, job.count, stages});
}

}  // namespace
}  // namespace comet::cuda

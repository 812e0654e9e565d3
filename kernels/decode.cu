// The decoder, a single kernel. A block builds the Huffman table once, and then takes eight chunks at a time.
#include "huffman_decoder.cuh"
#include "predict.cuh"
#include "quantize.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

// What a warp has found out about its chunk, for the whole block.
struct Prepared {
  const uint8_t* chunk;
  uint8_t* values;
  const uint32_t* symbols;  // null unless they have been decoded
  int size;                 // of the chunk, in bytes
  int count;
  ChunkKind kind;
  uint8_t padding[7];  // named, so that a copy reads nothing unwritten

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
COMET_DEVICE void prepare_chunks(const DecodeJob& job, const Header& header, uint64_t index,
                                 Storage& storage) {
  const int size = value_bytes(header.dtype);
  Prepared own = {};
  if (index * kChunk < job.count) {
    const ChunkEntry entry = reinterpret_cast<const ChunkEntry*>(job.stream + header.directory_at())[index];
    own = {job.stream + entry.offset(),
           static_cast<uint8_t*>(job.values) + index * kChunk * size,
           nullptr,
           entry.size(),
           int(lesser<uint64_t>(job.count - index * kChunk, kChunk)),
           entry.kind(),
           {}};
  }
  const int blocks = divide_up(own.count, kBlock),
            gap = int((0 - reinterpret_cast<uintptr_t>(own.values)) % 16);
  const bool has_room =
      own.kind == ChunkKind::kHuffman && gap + blocks * packed_bytes(header.width) <= own.count * size;
  uint32_t* section = storage.huffman.sections[warp_index()];
  if (has_room) {
    const HuffmanChunk chunk(own.chunk, own.size, size, blocks);
    if (chunk.padded_words() <= HuffmanDecoderStorage::kWarpWords) {
      chunk.copy_section<kWarp>(section, lane_index());
      own.symbols = reinterpret_cast<uint32_t*>(own.values + gap);
    }
  }
  __syncthreads();
  if (lane_index() == 0) storage.prepared[warp_index()] = own;
  if (own.symbols) {
    const HuffmanChunk chunk(own.chunk, own.size, size, blocks);
    chunk.decode_symbols(section, header.width, storage.table, reinterpret_cast<uint32_t*>(own.values + gap));
  }
  __syncthreads();
}

COMET_DEVICE void decode_residuals(const uint8_t* stream, uint64_t index, const Prepared& prepared,
                                   const Sink& sink, Storage& storage) {
  const Header& header = *reinterpret_cast<const Header*>(stream);
  storage.view.prepare(header, index);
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

COMET_DEVICE void decode_chunks(const DecodeJob& job, Storage& storage) {
  const Header& header = *reinterpret_cast<const Header*>(job.stream);
  if (header.width) {
    build_decode_table(job.stream + header.lengths_at(), storage.table, storage.building);
  }
  const int size = value_bytes(header.dtype);
  const uint64_t kept = job.magnitudes ? ~repeated(uint64_t{1} << (8 * size - 1), size) : ~uint64_t{0};
  const uint32_t chunks = uint32_t(divide_up<uint64_t>(job.count, kChunk));
  int turn = 0;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < chunks; index += gridDim.x, turn = (turn + 1) % kWarps) {
    if (turn == 0) {
      prepare_chunks(job, header, index + warp_index() * gridDim.x, storage);
    }
    const Prepared& prepared = storage.prepared[turn];
    const Sink sink = {prepared.values, prepared.count, size, kept};
    if (prepared.kind == ChunkKind::kConstant || prepared.kind == ChunkKind::kRaw) {
      copy_values(prepared.chunk, prepared.kind == ChunkKind::kConstant, sink);
    } else {
      decode_residuals(job.stream, index, prepared, sink, storage);
    }
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks) decode_kernel(const DecodeJob job) {
  decode_chunks(job, shared_storage<Storage>());
}

}  // namespace

void launch_decode(const DecodeJob& job, Target target) {
  int multiprocessors = 0, resident = 0;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, target.device),
        "count the device's multiprocessors");
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, decode_kernel, kThreads, sizeof(Storage)),
        "fit the decode kernel to the device");
  const uint64_t blocks =
      lesser<uint64_t>(divide_up<uint64_t>(job.count, kChunk), multiprocessors * resident);
  launch<Storage>("launch the decode kernel", decode_kernel, blocks, target, job);
}

}  // namespace comet::cuda

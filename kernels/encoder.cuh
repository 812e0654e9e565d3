// How a warp quantizes, predicts, codes and places one chunk.
#pragma once

#include "chunk_writer.cuh"
#include "predict.cuh"
#include "quantize.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {
  CodeTables tables;
  alignas(16) Header header;
};

template <bool kMapped>
class ChunkEncoder {
 public:
  COMET_DEVICE ChunkEncoder(const EncodeJob& job, const Workspace& workspace, Placed* placed, uint32_t chunk,
                            const Arena& arena)
      : job_(job),
        header_(shared_storage<Storage>().header),
        placed_(placed),
        chunk_(chunk),
        size_(value_bytes(job.header.dtype)),
        arena_(arena),
        source_(job, workspace, chunk, arena.axes->bounds),
        writer_(header_, shared_storage<Storage>().tables, arena, source_.count()) {}

  COMET_DEVICE void run() {
    arena_.axes->set(header_, chunk_);
    if (source_.is_constant()) {
      const uint64_t bits = source_.bits_at(0);
      uint8_t* chunk = place(8, ChunkKind::kConstant);
      if (chunk && lane_index() == 0) *reinterpret_cast<uint64_t*>(chunk) = bits;
    } else if (!write_residuals()) {
      write_raw();
    }
    if (stream_size_) close_stream();
  }

 private:
  COMET_DEVICE int raw_bytes() const { return round_up(source_.count() * size_, 8); }

  COMET_DEVICE uint32_t* body_of(uint8_t* chunk, ChunkHeader head) const {
    return reinterpret_cast<uint32_t*>(chunk + head.body_at(size_));
  }

  // Takes room at the stream's end, so that no warp waits for another. Returns null if that room lies past
  // the buffer's end.
  COMET_DEVICE uint8_t* place(int size, ChunkKind kind) {
    Placed before = {};
    if (lane_index() == 0) before.bits = atomicAdd(&placed_->bits, Placed::one_chunk(size).bits);
    before.bits = wide_from_lane(before.bits, 0);
    const uint64_t offset = header_.size + before.bytes();
    if (lane_index() == 0) {
      auto* directory = reinterpret_cast<ChunkEntry*>(job_.stream + header_.size) - job_.header.chunks();
      directory[chunk_] = ChunkEntry::of(offset, size, kind);
    }
    if (before.chunks() + 1 == job_.header.chunks()) stream_size_ = offset + size;
    return offset + size <= job_.capacity ? job_.stream + offset : nullptr;
  }

  // The warp that placed the last chunk knows the stream's size. All else that a receipt holds was written by
  // earlier kernels, so no other warp needs a fence.
  COMET_DEVICE void close_stream() const {
    static_assert(offsetof(Header, size) == 0 && sizeof(Receipt) / 8 <= kWarp);
    constexpr int kHeaderWords = sizeof(Header) / 8;
    if (lane_index() == 0) *reinterpret_cast<uint64_t*>(job_.stream) = stream_size_;
    if (!job_.receipt) return;
    const auto* fields = reinterpret_cast<const uint64_t*>(&header_);
    const auto* lengths = reinterpret_cast<const uint64_t*>(job_.stream + header_.lengths_at());
    volatile uint64_t* to = reinterpret_cast<uint64_t*>(job_.receipt);
    const int word = lane_index();
    if (word > 0 && word < (header_.width ? int(sizeof(Receipt) / 8) : kHeaderWords)) {
      to[word] = word < kHeaderWords ? fields[word] : lengths[word - kHeaderWords];
    }
    __syncwarp();
    __threadfence_system();
    if (word == 0) to[0] = stream_size_;
  }

  // Returns the outliers of this lane's values.
  COMET_DEVICE int code_tiles() {
    Prediction prediction(header_, job_.stream, arena_);
    int outliers = 0;
    source_.fetch(0);
#pragma unroll 1
    for (int first = 0; first < source_.count(); first += kTile) {
      Tile tile;
      const uint32_t refused = source_.quantize(tile, first);
      source_.fetch(first + kTile);
      if (refused) {
        outliers += __popc(refused);
        writer_.mark(refused, first);
        replace(tile, refused, 0);
      }
      prediction.subtract(tile, first);
      if (source_.count() - first < kTile) replace(tile, past_end(first), uint32_t(header_.origin));
      writer_.add(tile, first);
    }
    return outliers;
  }

  // `chosen` has a byte for each block.
  COMET_DEVICE static void replace(Tile& tile, uint32_t chosen, uint32_t code) {
#pragma unroll
    for (int k = 0; k < kTileBlocks * kGroup; ++k) {
      if (chosen >> k & 1) tile.at[k / kGroup].at[k % kGroup] = code;
    }
  }

  COMET_DEVICE uint32_t past_end(int first) const {
    uint32_t chosen = 0;
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      const int present = clamp(source_.count() - group_start(first, block), 0, kGroup);
      chosen |= (0xffu << present & 0xffu) << block * kGroup;
    }
    return chosen;
  }

  // Returns false, with nothing written, if the chunk would be no smaller than its values. Nearly every chunk
  // takes one pass. One that does not suit the Huffman table takes another, and so does one that overflows.
  COMET_DEVICE bool write_residuals() {
    bool is_huffman = header_.width > 0;
    uint8_t* chunk = nullptr;
    ChunkHeader head = {};
    int size;
#pragma unroll 1
    for (;;) {
      writer_.start(is_huffman, chunk ? body_of(chunk, head) : nullptr);
      const int outliers = int(warp_sum(code_tiles()));
      if (outliers * (size_ + 2) >= raw_bytes()) return false;
      if (!writer_.finish()) {
        is_huffman = false;
        head = {};
        continue;
      }
      head = writer_.header();
      head.outliers = uint16_t(outliers);
      size = round_up(head.body_at(size_) + 4 * writer_.body_words(), 8);
      if (size >= raw_bytes()) return false;
      if (!chunk) chunk = place(size, writer_.kind());
      if (!chunk) return true;
      if (!writer_.has_overflowed()) break;
    }
    if (lane_index() == 0) *reinterpret_cast<uint64_t*>(chunk) = bit_cast<uint64_t>(head);
    writer_.write(body_of(chunk, head), (size - head.body_at(size_)) / 4);
    if (head.outliers) write_outliers(chunk, head);
    return true;
  }

  // A lane lists the positions in its block, and then the lanes share the values. Every uint8 has a code, so
  // values here have an even size, and positions are aligned.
  COMET_DEVICE void write_outliers(uint8_t* chunk, ChunkHeader head) const {
    constexpr int kWords = kBlock / 32;
    const uint32_t* marks = writer_.own_outliers();
    uint16_t* positions = reinterpret_cast<uint16_t*>(chunk + head.positions_at(size_));
    uint32_t own = 0;
#pragma unroll
    for (uint32_t word : load_wide<kWords>(marks).at) own += __popc(word);
    uint16_t* next = positions + inclusive_sum(own) - own;
#pragma unroll 1
    for (int word = 0; word < kWords; ++word) {
#pragma unroll 1
      for (uint32_t rest = marks[word]; rest;) {
        *next++ = uint16_t(lane_index() * kBlock + word * 32 + take_lowest(rest));
      }
    }
    if (lane_index() == 0 && !is_aligned(positions + head.outliers, 4)) positions[head.outliers] = 0;
    __syncwarp();
#pragma unroll 1
    for (int index = lane_index(); index < head.outliers; index += kWarp) {
      store_bits(chunk + sizeof head, index, size_, source_.bits_at(positions[index]));
    }
  }

  COMET_DEVICE void write_raw() {
    uint8_t* chunk = place(raw_bytes(), ChunkKind::kRaw);
    if (!chunk) return;
#pragma unroll 1
    for (int position = lane_index(); position * size_ < raw_bytes(); position += kWarp) {
      store_bits(chunk, position, size_, position < source_.count() ? source_.decoded_bits(position) : 0);
    }
  }

  const EncodeJob& job_;
  const Header& header_;  // whose size is that of the stream without its chunks
  Placed* placed_;
  const uint32_t chunk_;
  const int size_;  // of a value
  const Arena& arena_;
  Source<kMapped> source_;
  ChunkWriter writer_;
  uint64_t stream_size_ = 0;  // once this warp has placed the last chunk
};

// `placed` is the one part of the workspace that the kernel writes.
template <bool kMapped>
COMET_DEVICE void encode_chunks(const EncodeJob& job, const Workspace& workspace, Placed* placed,
                                int shared_bytes) {
  if (workspace.header.width) shared_storage<Storage>().tables.set(workspace.header, workspace.codes);
  copy_header(workspace.header, shared_storage<Storage>().header);
  const Arena arena = Arena::of<Storage>(workspace.header, shared_bytes, ChunkWriter::kLeastWords);
#pragma unroll 1
  for (uint32_t chunk = arena.first_task(); chunk < job.header.chunks(); chunk += arena.all_workers()) {
    ChunkEncoder<kMapped>(job, workspace, placed, chunk, arena).run();
  }
}

template <class Kernel>
void launch_encoder(Kernel kernel, const EncodeJob& job, Workspace* workspace, Target target) {
  const Residency card(target);
  launch_with_arenas("launch the encode kernel", kernel, lesser(job.header.chunks(), card.blocks), card, target,
                     job, static_cast<const Workspace*>(workspace), &workspace->placed);
}

}  // namespace
}  // namespace comet::cuda

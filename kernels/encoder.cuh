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
  Rounding rounding;
  alignas(16) Schedule schedules[kWarps];  // here they take no registers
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
        source_(job, workspace, chunk, arena.axes->bounds, shared_storage<Storage>().rounding),
        writer_(header_, shared_storage<Storage>().tables, arena, source_.count()) {}

  // Nearly every chunk takes one pass. One that does not suit the Huffman table takes another, and so does
  // one that overflows the arena. A team shares the first pass, which then holds a barrier, and leaves the
  // rest to its first member. A team that has no chunk only comes to the barrier.
  COMET_DEVICE void run(const Schedule& schedule, bool has_chunk) {
    arena_.axes->set(header_, job_.stream, chunk_);
    int first = schedule.first(), end = has_chunk ? lesser(schedule.end(), source_.count()) : 0;
    writer_.start(header_.width > 0, nullptr);
#pragma unroll 1
    for (Pass pass = Pass::kFirst; pass != Pass::kDone;) {
      code_tiles(first, end);
      if (pass == Pass::kFirst && schedule.team_log2) {
        writer_.hand_over();
        __syncthreads();
        if (schedule.member || !has_chunk) return;
#pragma unroll 1
        for (int member = 1; member < 1 << schedule.team_log2; ++member)
          writer_.absorb(member * arena_.stride);
      }
      pass = conclude(pass);
      first = 0, end = source_.count();
    }
  }

 private:
  enum class Pass { kFirst, kBitpack, kInPlace, kDone };

  COMET_DEVICE int raw_bytes() const { return round_up(source_.count() * size_, 8); }
  COMET_DEVICE ChunkEntry& entry() const {
    return (reinterpret_cast<ChunkEntry*>(job_.stream + header_.size) - job_.header.chunks())[chunk_];
  }

  // Writes the chunk, or starts the writer on the pass that it returns.
  COMET_DEVICE Pass conclude(Pass pass) {
    const bool suits = writer_.finish();
    const int outliers = writer_.outliers();
    ChunkHeader head = writer_.header();
    head.outliers = uint16_t(outliers);
    const int body_at = head.body_at(size_);
    ChunkKind kind = writer_.kind();
    int size = round_up(body_at + 4 * writer_.body_words(), 8);
    if (pass == Pass::kFirst && source_.is_constant()) {
      kind = ChunkKind::kConstant, size = 8;
    } else if (!suits && body_at < raw_bytes()) {
      writer_.start(false, nullptr);
      return Pass::kBitpack;
    } else if (size >= raw_bytes()) {
      kind = ChunkKind::kRaw, size = raw_bytes();
    }

    const uint64_t offset = pass == Pass::kInPlace ? wide_from_lane(entry().offset(), 0) : place(size, kind);
    if (offset + size > job_.capacity) return Pass::kDone;
    uint8_t* chunk = job_.stream + offset;
    if (kind == ChunkKind::kConstant || kind == ChunkKind::kRaw) {
      write_values(chunk, size, kind == ChunkKind::kConstant);
      return Pass::kDone;
    }
    auto* body = reinterpret_cast<uint32_t*>(chunk + body_at);
    if (writer_.has_overflowed()) {
      writer_.start(kind == ChunkKind::kHuffman, body);
      return Pass::kInPlace;
    }
    if (lane_index() == 0) *reinterpret_cast<uint64_t*>(chunk) = bit_cast<uint64_t>(head);
    writer_.write(body, (size - body_at) / 4);
    if (outliers) write_outliers(chunk, head);
    return Pass::kDone;
  }

  // Takes room at the stream's end, so that no warp waits for another, and returns its offset. It may lie
  // past the buffer's end.
  COMET_DEVICE uint64_t place(int size, ChunkKind kind) const {
    Placed before = {};
    if (lane_index() == 0) before.bits = atomicAdd(&placed_->bits, Placed::one_chunk(size).bits);
    before.bits = wide_from_lane(before.bits, 0);
    const uint64_t offset = header_.size + before.bytes();
    if (lane_index() == 0) entry() = ChunkEntry::of(offset, size, kind);
    if (before.chunks() + 1 == job_.header.chunks()) close_stream(offset + size);
    return offset;
  }

  // The warp that places the last chunk knows the stream's size. All else that a receipt holds was written by
  // earlier kernels, so no other warp needs a fence.
  COMET_DEVICE void close_stream(uint64_t size) const {
    static_assert(offsetof(Header, size) == 0 && sizeof(Receipt) / 8 <= kWarp);
    constexpr int kHeaderWords = sizeof(Header) / 8;
    if (lane_index() == 0) *reinterpret_cast<uint64_t*>(job_.stream) = size;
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
    if (word == 0) to[0] = size;
  }

  // A member of a team first goes through the tiles that its predictor looks back to.
  COMET_DEVICE void code_tiles(int start, int end) {
    Prediction prediction(header_, *arena_.axes);
    int first = start < end ? greater(start - round_up(prediction.reach(), kTile), 0) : end;
    source_.fetch(first, end);
#pragma unroll 1
    for (; first < end; first += kTile) {
      Tile tile;
      const uint32_t outliers = source_.quantize(tile, first);
      source_.fetch(first + kTile, end);
      if (outliers) {
        if (first >= start) writer_.mark(outliers, first);
        replace(tile, outliers, 0);
      }
      prediction.subtract(tile, first);
      if (first < start) continue;
      if (end - first < kTile) replace(tile, past(end, first), uint32_t(header_.origin));
      writer_.add(tile, first);
    }
  }

  // `chosen` has a byte for each block.
  COMET_DEVICE static void replace(Tile& tile, uint32_t chosen, uint32_t code) {
#pragma unroll
    for (int k = 0; k < kTileBlocks * kGroup; ++k) {
      if (chosen >> k & 1) tile.at[k / kGroup].at[k % kGroup] = code;
    }
  }

  COMET_DEVICE static uint32_t past(int end, int first) {
    uint32_t chosen = 0;
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      const int present = clamp(end - group_start(first, block), 0, kGroup);
      chosen |= (0xffu << present & 0xffu) << block * kGroup;
    }
    return chosen;
  }

  // A lane lists the positions in its block, and then the lanes share the values. Every uint8 has a code, so
  // values here have an even size, and positions are aligned.
  COMET_DEVICE void write_outliers(uint8_t* chunk, ChunkHeader head) const {
    constexpr int kWords = kBlock / 32;
    const uint32_t* marks = writer_.own_marks();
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

  // A constant chunk's one value, or a raw chunk's decoded ones, and then the padding.
  COMET_DEVICE void write_values(uint8_t* chunk, int bytes, bool is_constant) const {
    const int count = is_constant ? 1 : source_.count();
#pragma unroll 1
    for (int position = lane_index(); position * size_ < bytes; position += kWarp) {
      store_bits(chunk, position, size_, position < count ? source_.decoded_bits(position, is_constant) : 0);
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
};

// `placed` is the one part of the workspace that the kernel writes.
template <bool kMapped>
COMET_DEVICE void encode_chunks(const EncodeJob& job, const Workspace& workspace, Placed* placed,
                                int shared_bytes) {
  if (wants_table(job)) shared_storage<Storage>().tables.set(workspace.header, workspace.codes);
  if (thread_index() == kWarp) shared_storage<Storage>().rounding.set(job, workspace);
  copy_header(workspace.header, shared_storage<Storage>().header);
  const Header& header = shared_storage<Storage>().header;
  const Arena arena = Arena::of<Storage>(header, shared_bytes, ChunkWriter::kLeastWords);
  Schedule& schedule = shared_storage<Storage>().schedules[arena.worker];
  if (lane_index() == 0) schedule = Schedule::of(header, arena, true);
  __syncwarp();
  const uint32_t chunks = uint32_t(job.header.chunks());
  // Every warp must come to a team's barrier.
#pragma unroll 1
  for (uint32_t chunk = schedule.first_chunk; chunk < (schedule.team_log2 ? schedule.stride : chunks);
       chunk += schedule.stride) {
    ChunkEncoder<kMapped>(job, workspace, placed, lesser(chunk, chunks - 1), arena)
        .run(schedule, chunk < chunks);
  }
}

template <class Kernel>
void launch_encoder(Kernel kernel, const EncodeJob& job, Workspace* workspace, Target target) {
  const Residency card(target);
  launch_with_arenas("launch the encode kernel", kernel, lesser(job.header.chunks(), card.blocks), card,
                     target, job, static_cast<const Workspace*>(workspace), &workspace->placed);
}

}  // namespace
}  // namespace comet::cuda

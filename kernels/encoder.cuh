// How a block quantizes, predicts, codes and places one chunk.
#pragma once

#include "huffman.cuh"
#include "predict.cuh"
#include "quantize.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

// Reading these from shared memory where they are needed leaves the registers to the residuals.
struct Extent {
  uint64_t values_at;  // in the input, or in the stages
  uint64_t entry_at;   // in the stream's directory
  int count;
  int blocks;
  int value_size;
  int raw_bytes;

  COMET_DEVICE static Extent of(const Header& header, uint64_t chunk) {
    const int count = header.values_in(chunk), size = value_bytes(header.dtype);
    return {uint64_t(blockIdx.x) * kChunk * size,
            header.directory_at() + chunk * sizeof(ChunkEntry),
            count,
            divide_up(count, kBlock),
            size,
            round_up(count * size, 8)};
  }
};

struct Storage {
  Tile tile;
  HuffmanEncoderStorage huffman;
  BitpackStorage bitpack;
  OutlierMap outliers;
  ScanStorage scan;
  ChunkView view;
  Extent extent;
  const void* grids;
  uint64_t offset;  // of the chunk in the stream
};

// A block's values are the `blockIdx.x`th chunk of the job's. If `kMapped`, those are the stages.
template <bool kMapped>
class ChunkEncoder {
 public:
  COMET_DEVICE ChunkEncoder(const EncodeJob& job, const Workspace& workspace, uint32_t chunk,
                            Storage& storage)
      : job_(job),
        workspace_(workspace),
        header_(workspace.header),
        storage_(storage),
        extent_(storage.extent) {
    storage.view.prepare(header_, chunk);
    if (thread_index() == 3 * kWarp) {
      storage.extent = Extent::of(header_, chunk);
      storage.grids = workspace.grids();
    }
    storage.outliers.clear();
    if (header_.width) {
      storage.huffman.prepare(workspace.codes);
    }
    __syncthreads();
  }

  COMET_DEVICE void run() {
    bool constant = false;
    visit([&](auto quantizer) {
      quantize(quantizer, source(), storage_.tile, storage_.outliers);
      constant = is_constant<typename decltype(quantizer)::Stored>(source());
    });
    if (constant) {
      uint8_t* chunk = place(8, ChunkKind::kConstant);
      if (chunk && thread_index() == 0) {
        *reinterpret_cast<uint64_t*>(chunk) = load_bits(values(), 0, extent_.value_size);
      }
    } else if (!write_residuals()) {
      uint8_t* chunk = place(extent_.raw_bytes, ChunkKind::kRaw);
      if (chunk) {
        visit([&](auto quantizer) { write_decoded(quantizer, source(), chunk, 8); });
      }
    }
  }

 private:
  // No map gives narrow values, so no code is compiled for those.
  template <class Visitor>
  COMET_DEVICE void visit(Visitor visitor) const {
    visit_quantizer(job_.header, [&](auto quantizer) {
      if constexpr (!kMapped || sizeof(typename decltype(quantizer)::Stored) >= 4) visitor(quantizer);
    });
  }

  COMET_DEVICE const void* values() const {
    return static_cast<const uint8_t*>(job_.values) + extent_.values_at;
  }
  COMET_DEVICE Source source() const {
    return {storage_.grids, job_.header.step_axis.count > 1, storage_.view, values(), extent_.count};
  }

  // Takes room at the stream's end, so that no block waits for another. Returns null to the whole block if
  // that room lies past the buffer's end. Holds a barrier.
  COMET_DEVICE uint8_t* place(int size, ChunkKind kind) const {
    if (thread_index() == 0) {
      static_assert(offsetof(Header, size) == 0);
      const uint64_t offset =
          atomicAdd(reinterpret_cast<unsigned long long*>(job_.stream), (unsigned long long)size);
      *reinterpret_cast<ChunkEntry*>(job_.stream + extent_.entry_at) = ChunkEntry::of(offset, size, kind);
      storage_.offset = offset;
    }
    __syncthreads();
    return storage_.offset + size <= job_.capacity ? job_.stream + storage_.offset : nullptr;
  }

  // Returns false, with nothing written, if the chunk would be no smaller than its values.
  COMET_DEVICE bool write_residuals() const {
    Tile& tile = storage_.tile;
    predict(header_, job_.stream, storage_.view, tile);
    if (extent_.count % kBlock) {
      const int position = extent_.count + thread_index();
      if (position < extent_.blocks * kBlock) tile[position] = uint32_t(header_.origin);
      __syncthreads();
    }

    bool packs = true, written = false;
    if (header_.width) {
      const HuffmanEncoder huffman(header_.window(), header_.patience, tile, extent_.blocks,
                                   storage_.huffman);
      packs = !huffman.suits();
      written = !packs && write_coded(huffman);
    }
    if (packs) {
      written = write_coded(BitpackEncoder(tile, extent_.blocks, storage_.bitpack));
    }
    return written;
  }

  template <class Coder>
  COMET_DEVICE bool write_coded(const Coder& coder) const {
    ChunkHeader head = coder.header();
    head.outliers = uint16_t(storage_.outliers.count);
    const int body_at = head.body_at(extent_.value_size), size = (body_at + coder.body_bytes() + 7) & ~7;
    if (size >= extent_.raw_bytes) return false;
    coder.stage();
    uint8_t* chunk = place(size, Coder::kKind);
    if (!chunk) return true;
    if (thread_index() == 0) *reinterpret_cast<uint64_t*>(chunk) = bit_cast<uint64_t>(head);
    coder.write(reinterpret_cast<uint32_t*>(chunk + body_at), (size - body_at) / 4);
    if (storage_.outliers.count > 0) {
      write_outliers();
    }
    return true;
  }

  // Every uint8 has a code, so values here have an even size, and positions are aligned. Holds a barrier.
  COMET_DEVICE void write_outliers() const {
    uint8_t* chunk = job_.stream + storage_.offset;
    const ChunkHeader head = {uint16_t(storage_.outliers.count), 0, 0, 0, 0};
    const uint32_t marked = storage_.outliers.words[thread_index()];
    int index = int(block_sums(__popc(marked), storage_.scan).before);
    uint16_t* positions = reinterpret_cast<uint16_t*>(chunk + head.positions_at(extent_.value_size));
#pragma unroll 1
    for (uint32_t rest = marked; rest; ++index) {
      const int position = thread_index() * kShare + take_lowest(rest);
      store_bits(chunk + sizeof head, index, extent_.value_size,
                 load_bits(values(), position, extent_.value_size));
      positions[index] = uint16_t(position);
    }
    if (thread_index() == 0 && !is_aligned(positions + head.outliers, 4)) positions[head.outliers] = 0;
  }

  const EncodeJob& job_;
  const Workspace& workspace_;
  const Header& header_;
  Storage& storage_;
  const Extent& extent_;
};

// The thread that placed a block's chunks calls this. The last of them knows the stream's size.
COMET_DEVICE void send_receipt(const EncodeJob& job, const Header& header, uint32_t* placed) {
  __threadfence();
  if (atomicAdd(placed, 1u) + 1 < gridDim.x) return;
  __threadfence();
  constexpr int kHeaderWords = sizeof(Header) / 8;
  const auto* fields = reinterpret_cast<const uint64_t*>(&header);
  const auto* lengths = reinterpret_cast<const uint64_t*>(job.stream + header.lengths_at());
  volatile uint64_t* to = reinterpret_cast<uint64_t*>(job.receipt);
#pragma unroll 1
  for (int word = 1; word < (header.width ? int(sizeof(Receipt) / 8) : kHeaderWords); ++word) {
    to[word] = word < kHeaderWords ? fields[word] : lengths[word - kHeaderWords];
  }
  const uint64_t size = atomicAdd(reinterpret_cast<unsigned long long*>(job.stream), 0ull);
  __threadfence_system();
  to[0] = size;
}

}  // namespace
}  // namespace comet::cuda

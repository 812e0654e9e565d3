// Whole chunks, from the stages. The build defines COMET_STAGES as the table that this compilation provides.
#include "stages.h"

#include "huffman.h"
#include "predict.h"
#include "quantize.h"
#include "statistics.h"
#include "survey.h"

#ifndef COMET_STAGES
#define COMET_STAGES kBaseline
#define COMET_STAGES_NAME "baseline"
#endif

namespace comet::cpu {
namespace {

bool all_equal(const void* values, int count, int size) {
  return memcmp(values, static_cast<const uint8_t*>(values) + size, (count - 1) * size) == 0;
}

class ChunkEncoder {
 public:
  ChunkEncoder(const Encoder& encoder, uint64_t chunk)
      : encoder_(encoder),
        job_(encoder.job),
        start_(chunk * kChunk),
        count_(job_.header.values_in(chunk)),
        size_(value_bytes(job_.header.dtype)),
        values_(static_cast<const uint8_t*>(coded_values(job_, start_, count_, mapped_))) {}

  void run() {
    if (all_equal(values_, count_, size_)) {
      memcpy(place(ChunkKind::kConstant, size_), values_, size_);
      return;
    }
    if (job_.header.width) {
      HuffmanWriter huffman(encoder_);
      fill(huffman);
      if (huffman.suits()) return write(huffman);
    }
    BitpackWriter bitpack;
    fill(bitpack);
    write(bitpack);
  }

  void round_trip(const Output& output) const {
    through_inverse(output.mapping, output.values, start_, count_, size_, [&](uint8_t* to) {
      if (all_equal(values_, count_, size_)) {
        memmove(to, values_, count_ * size_);
      } else {
        write_decoded(to);
      }
    });
  }

 private:
  // Takes room at the stream's end, and zeroes its padding.
  uint8_t* place(ChunkKind kind, int bytes) const {
    const int size = round_up(bytes, 8);
    const uint64_t offset =
        __atomic_fetch_add(&reinterpret_cast<Header*>(job_.stream)->size, size, __ATOMIC_RELAXED);
    store(job_.stream + job_.header.directory_at() + 8 * (start_ / kChunk),
          ChunkEntry::of(offset, size, kind));
    store<uint64_t>(job_.stream + offset + size - 8, 0);
    return job_.stream + offset;
  }

  // Replaces each kOutlier of a block by 0, and notes its position.
  void take_outliers(uint32_t* codes, int first) {
    for_each_rare([=](int i) { return int32_t(codes[i]) == kOutlier; },
                  [&](int i) {
                    codes[i] = 0;
                    positions_[outliers_++] = uint16_t(first + i);
                  });
  }

  template <class Writer>
  void fill(Writer& writer) {
    Prediction prediction(job_.header, job_.stream);
    Prefetcher input = {reinterpret_cast<uintptr_t>(values_) + kTile * size_, size_};
    outliers_ = 0;
    for (int first = 0; first < count_; first += kTile) {
      const int count = lesser(kTile, count_ - first), padded = round_up(count, kBlock);
      uint32_t* codes = prediction.tile(start_ + first);
      for (int i = count; i < padded; ++i) codes[i] = 0;
      if (quantize(encoder_, values_ + first * size_, start_ + first, count,
                   reinterpret_cast<int32_t*>(codes))) {
        for (int at = 0; at < padded; at += kBlock) take_outliers(codes + at, first + at);
      }
      uint32_t* residuals = prediction.subtract(start_ + first, count);
      for (int i = count; i < padded; ++i) residuals[i] = job_.header.origin;
      for (int at = 0; at < padded; at += kBlock) writer.add(residuals + at, input);
    }
  }

  template <class Writer>
  void write(const Writer& writer) const {
    ChunkHeader head = writer.header();
    head.outliers = uint16_t(outliers_);
    const int body_at = head.body_at(size_), bytes = body_at + writer.body_bytes();
    if (round_up(bytes, 8) >= round_up(count_ * size_, 8)) return write_raw();
    uint8_t* to = place(Writer::kKind, bytes);
    store<uint32_t>(to + body_at - 4, 0);
    store(to, head);
    for (int i = 0; i < outliers_; ++i) {
      memcpy(to + sizeof head + i * size_, values_ + positions_[i] * size_, size_);
    }
    memcpy(to + head.positions_at(size_), positions_, 2 * outliers_);
    writer.write(to + body_at);
  }

  void write_raw() const {
    uint8_t* raw = place(ChunkKind::kRaw, count_ * size_);
    if (outliers_ == count_) {
      memcpy(raw, values_, count_ * size_);
    } else {
      write_decoded(raw);
    }
  }

  // What a decoder would make of a chunk that is not constant. `to` may be the values themselves.
  void write_decoded(uint8_t* to) const {
    for (int first = 0; first < count_; first += kTile) {
      const int count = lesser(kTile, count_ - first);
      int32_t codes[kTile];
      alignas(64) uint8_t tile[kTile * sizeof(double)];
      const bool any_outlier = quantize(encoder_, values_ + first * size_, start_ + first, count, codes);
      dequantize(job_.header, job_.stream, start_ + first, count, codes, false, tile);
      for (int i = 0; any_outlier && i < count; ++i) {
        if (codes[i] == kOutlier) memcpy(tile + i * size_, values_ + (first + i) * size_, size_);
      }
      memcpy(to + first * size_, tile, count * size_);
    }
  }

  alignas(64) uint8_t mapped_[kChunk * sizeof(double)];
  const Encoder& encoder_;
  const EncodeJob& job_;
  const uint64_t start_;
  const int count_, size_;
  const uint8_t* values_;
  int outliers_ = 0;
  uint16_t positions_[kChunk];
};

void encode_chunk(const Encoder& encoder, uint64_t chunk) { ChunkEncoder(encoder, chunk).run(); }

void round_trip_chunk(const Encoder& encoder, uint64_t chunk, const Output& output) {
  ChunkEncoder(encoder, chunk).round_trip(output);
}

// Copies `count` values that are stored exactly, `stride` values apart.
void copy_exact(const Decoder& decoder, const uint8_t* from, int stride, int count, uint8_t* to) {
  const auto copy = [&](auto zero) {
    using Bits = decltype(zero);
    const Bits kept = kept_bits<Bits>(decoder.job.magnitudes);
    if (stride == 0) {
      const Bits value = load<Bits>(from) & kept;
      for (int i = 0; i < count; ++i) store(to + i * sizeof(Bits), value);
    } else {
      for (int i = 0; i < count; ++i)
        store(to + i * sizeof(Bits), Bits(load<Bits>(from + i * sizeof(Bits)) & kept));
    }
  };
  const int size = value_bytes(decoder.header.dtype);
  size == 1   ? copy(uint8_t())
  : size == 2 ? copy(uint16_t())
  : size == 4 ? copy(uint32_t())
              : copy(uint64_t());
}

template <class Reader>
void decode_tiles(const Decoder& decoder, uint64_t chunk, uint8_t* values, Reader&& reader) {
  const Header& header = decoder.header;
  const DecodeJob& job = decoder.job;
  const int size = value_bytes(header.dtype);
  Prediction prediction(header, job.stream);
  for (int first = 0; first < header.values_in(chunk); first += kTile) {
    const uint64_t start = chunk * kChunk + first;
    const int count = lesser(kTile, header.values_in(chunk) - first);
    uint32_t* codes = prediction.tile(start);
    for (int at = 0; at < count; at += kBlock) {
      reader.read((first + at) / kBlock, codes + at,
                  {reinterpret_cast<uintptr_t>(values) + (first + at) * size, size});
    }
    prediction.add(start, count);
    dequantize(header, job.stream, start, count, reinterpret_cast<int32_t*>(codes), job.magnitudes,
               values + first * size);
  }
}

void decode_values(const Decoder& decoder, uint64_t chunk, uint8_t* values) {
  const Header& header = decoder.header;
  const uint8_t* stream = decoder.job.stream;
  const int count = header.values_in(chunk), blocks = divide_up(count, kBlock);
  const int size = value_bytes(header.dtype);
  const auto entry = load<ChunkEntry>(stream + header.directory_at() + 8 * chunk);
  const uint8_t* from = stream + entry.offset();
  if (entry.kind() == ChunkKind::kConstant || entry.kind() == ChunkKind::kRaw) {
    copy_exact(decoder, from, entry.kind() == ChunkKind::kRaw, count, values);
    return;
  }

  const auto head = load<ChunkHeader>(from);
  const int body = head.body_at(size);
  if (entry.kind() == ChunkKind::kHuffman) {
    decode_tiles(decoder, chunk, values,
                 HuffmanReader(decoder, from + body, entry.size() - body, head, blocks));
  } else {
    decode_tiles(decoder, chunk, values, BitpackReader(from + body, blocks));
  }
  for (int i = 0; i < head.outliers; ++i) {
    const int position = load<uint16_t>(from + head.positions_at(size) + 2 * i);
    copy_exact(decoder, from + sizeof head + i * size, 0, 1, values + position * size);
  }
}

void decode_chunk(const Decoder& decoder, uint64_t chunk) {
  const Output& output = decoder.job.output;
  through_inverse(output.mapping, output.values, chunk * kChunk, decoder.header.values_in(chunk),
                  value_bytes(decoder.header.dtype), [&](uint8_t* to) { decode_values(decoder, chunk, to); });
}

}  // namespace

const Stages COMET_STAGES = {
    COMET_STAGES_NAME, survey,       coded_values, quantize_run, count_symbols,   write_steps, encode_chunk,
    round_trip_chunk,  decode_chunk, renormalise,  tally_rows,   find_deviations, find_moments};

}  // namespace comet::cpu

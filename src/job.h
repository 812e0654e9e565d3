// What a backend is asked to do. Pointers are in the backend's memory, and the caller owns every buffer.
#pragma once

#include "mapping.h"

namespace comet {

// What EncodeJob::unit is measured in.
enum class Scale : uint8_t {
  kAbsolute,
  kMagnitude,  // the mean magnitude of a sample's non-zero values; not with a table of bounds
  kLattice,    // `unit` is the step itself, and values that are not multiples of it become outliers
};

// What the host learns of a stream that stays on a device. The size is written last, and is never 0.
struct Receipt {
  Header header;
  uint8_t lengths[kSymbols / 2];
};

struct EncodeJob {
  // The caller sets count, seed, dtype, mode, dither, chunk_log2, step_axis, and a gate's thresholds; also
  // the centre_axis and lag that the predictors would use. The backend settles the rest.
  Header header;
  const void* values;  // contiguous, and aligned to their own size only
  Mapping mapping;     // if it maps the values, the header's dtype is that of the results
  const void* bounds;  // one Real for each entry of header.step_axis, or null
  double unit;         // exact as a Real
  double ceiling;      // with kMagnitude, the most that the bound may come to; exact as a Real
  Scale scale;
  uint8_t predictors;  // bit p set: Predictor p may be chosen; never 0
  bool huffman;
  uint8_t* stream;  // 16-byte aligned

  // The CPU needs stream_capacity() bytes. A GPU needs front_bytes(), leaves out the chunks that would pass
  // `capacity`, and still gives the whole stream's size, in the header and in the receipt.
  uint64_t capacity;
  Receipt* receipt;  // in mapped host memory, or null

  // Set by CachedTable::apply. The header's predictor and window are then final, and these are the code.
  bool planned;
  uint8_t lengths[kSymbols / 2];

  COMET_SHARED bool allows(Predictor p) const { return predictors >> int(p) & 1; }
};

// Where decoded values go.
struct Output {
  void* values;  // contiguous, and aligned to their own size only
  Mapping mapping;
};

struct DecodeJob {
  const uint8_t* stream;  // 8-byte aligned; made by a backend, or validated
  Output output;
  uint64_t count;   // as in the header, which the host may not be able to read
  bool magnitudes;  // clear the sign of every value; for floats only
};

// The most that can precede the chunks.
COMET_SHARED uint64_t front_bytes(Header header) {
  header.width = 8;
  return header.chunks_at();
}

// No chunk is larger than its values.
COMET_SHARED uint64_t stream_capacity(const Header& header) {
  return front_bytes(header) + round_up<uint64_t>(header.count * value_bytes(header.dtype), 8);
}

}  // namespace comet

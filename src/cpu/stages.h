// The CPU's work on values and chunks. stages.cpp is compiled once for each instruction set.
#pragma once

#include "../affine.h"
#include "../codebook.h"
#include "../confidence.h"
#include "../job.h"
#include "../quantizer.h"

namespace comet::cpu {

// A job with its plan. The planner settles `job.header` and fills in the rest.
struct Encoder {
  EncodeJob job;
  Spacing spacing;
  EncodeTable table;
};

struct Decoder {
  DecodeJob job;
  Header header;
  DecodeTable table;
};

struct Stages {
  const char* name;

  // Of a job whose values are floats.
  Spacing (*survey)(const EncodeJob&);

  // `count` values from `start`, as the stream takes them. It maps them into `buffer` if it must.
  const void* (*coded_values)(const EncodeJob&, uint64_t start, int count, void* buffer);

  // The codes of `count` values from `start`: a block at most, in one chunk. Returns whether any is kOutlier.
  bool (*quantize)(const Encoder&, uint64_t start, int count, int32_t* codes);

  // Adds a block's symbols to `counts`. Returns the bits that its escapes and low bits would take.
  uint32_t (*count_symbols)(const uint32_t* residuals, Window, int patience, uint32_t* counts);

  void (*write_steps)(const Encoder&);

  // Adds a chunk to the stream. Threads may do so at once.
  void (*encode_chunk)(const Encoder&, uint64_t chunk);

  // Neither of these renormalises, since a row may span chunks.
  void (*round_trip_chunk)(const Encoder&, uint64_t chunk, const Output&);
  void (*decode_chunk)(const Decoder&, uint64_t chunk);
  void (*renormalise)(const Mapping&, void* values, uint64_t first_row, uint64_t end);

  Tally (*tally_rows)(const ConfidenceJob&, uint64_t first_row, uint64_t end);
  void (*find_deviations)(const DeviationJob&, uint64_t first_matrix, uint64_t end);
  void (*find_moments)(const AttentionJob&, uint64_t slice);
};

extern const Stages kBaseline, kAvx2, kAvx512;

}  // namespace comet::cpu

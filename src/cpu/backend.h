// The CPU backend.
#pragma once

#include <string>
#include <vector>

#include "../affine.h"
#include "../confidence.h"
#include "../prepared_job.h"

namespace comet::cpu {

// Those that were built and that this processor has, the fastest last.
std::vector<std::string> instruction_sets();

struct Target {
  int threads;
  int instruction_set;  // an index into instruction_sets()
};

// Returns the stream's size.
uint64_t encode(const EncodeJob& job, Target target);

// Writes what decoding the job's stream would give, and no stream. The output may be the job's values.
void round_trip(const EncodeJob& job, const Output& output, Target target);

void decode(const DecodeJob& job, Target target);

void measure(const DeviationJob& job, Target target);
void measure(const AttentionJob& job, Target target);
void measure(const ConfidenceJob& job, Target target);
void measure(const LinesJob& job, Target target);

}  // namespace comet::cpu

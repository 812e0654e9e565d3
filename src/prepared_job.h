// A saved tensor's job, prepared once. Each step supplies only the addresses, the bound and the seed.
#pragma once

#include <optional>

#include "plan.h"
#include "statistics.h"

namespace comet {

struct PreparedJob {
  EncodeJob encode;
  // Finds the table of bounds from the same values, unless the caller brings a table.
  std::optional<DeviationJob> deviations;

  uint64_t table_bytes() const {
    return round_up<uint64_t>(encode.header.step_axis.count * step_bytes(encode.header.dtype), 16);
  }

  // `table` is the backend's scratch, of table_bytes(). Returns the job that fills it, if one must run.
  const DeviationJob* use_table(void* table) {
    if (!deviations || encode.bounds) return nullptr;
    encode.bounds = deviations->results = table;
    return &*deviations;
  }
};

// A round trip needs no predictor and no code, since neither changes a decoded value.
inline EncodeJob without_coding(EncodeJob job) {
  job.planned = true;
  job.predictors = 1 << int(Predictor::kNone);
  set_predictor(job.header, Predictor::kNone);
  set_window(job.header, {});
  return job;
}

}  // namespace comet

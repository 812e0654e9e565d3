// A batch or group norm as a line for each channel, z = scale · x + shift.
#pragma once

#include "statistics.h"

namespace comet {

// The rows of a table of lines. A unit of x moves z by at most 1.
enum LineRow { kScales, kShifts, kUnits, kLineRows };

struct LinesJob {
  uint64_t entries;
  Dtype dtype;
  uint64_t channels;             // the entries run over them, once or for each sample
  const void *weights, *biases;  // a Real for each channel, or null
  const void* means;             // like spread.statistics
  NormSpread spread;             // something is known
  void* results;                 // kLineRows rows of a Real for each entry

  template <class Real>
  COMET_SHARED void set_line(uint64_t entry) const {
    const uint64_t statistic = entry / spread.sharing, channel = entry % channels;
    const Real given = static_cast<const Real*>(spread.statistics)[statistic];
    const Real inverse = spread.known == Known::kInverse ? given : 1 / root(given + Real(spread.epsilon));
    const Real scale = weights ? inverse * static_cast<const Real*>(weights)[channel] : inverse;
    const Real bias = biases ? static_cast<const Real*>(biases)[channel] : 0;
    Real* column = static_cast<Real*>(results) + entry;
    column[kScales * entries] = scale;
    column[kShifts * entries] = bias - scale * static_cast<const Real*>(means)[statistic];
    column[kUnits * entries] = usable_unit(1 / greater(magnitude(scale), inverse));
  }
};

}  // namespace comet

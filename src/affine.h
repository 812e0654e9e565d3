// Whether z is still a norm's output for x, so that a scale and a shift for each channel can stand in for it.
#pragma once

#include "statistics.h"

namespace comet {

struct AffineJob {
  const void *x, *z;  // contiguous
  uint64_t count;
  Dtype dtype;
  Axis axis;
  uint64_t channels;             // the axis runs over them, once or for each sample
  const void *weights, *biases;  // a Real for each channel, or null
  const void* means;             // like spread.statistics
  NormSpread spread;             // something is known

  // Reals: the axis's scales, its shifts, and its units of x, which move z by at most 1. Then for each
  // chunk 1 if a value does not fit, or else 0.
  void* results;

  COMET_SHARED uint64_t chunks() const { return divide_up<uint64_t>(count, kChunk); }

  template <class Real>
  COMET_SHARED Real* section(int index) const {
    return static_cast<Real*>(results) + index * axis.count;
  }

  template <class Real>
  COMET_SHARED void set_line(uint64_t entry) const {
    const uint64_t statistic = entry / spread.sharing, channel = entry % channels;
    const Real given = static_cast<const Real*>(spread.statistics)[statistic];
    const Real inverse = spread.known == Known::kInverse ? given : 1 / root(given + Real(spread.epsilon));
    const Real scale = weights ? inverse * static_cast<const Real*>(weights)[channel] : inverse;
    const Real bias = biases ? static_cast<const Real*>(biases)[channel] : 0;
    section<Real>(0)[entry] = scale;
    section<Real>(1)[entry] = bias - scale * static_cast<const Real*>(means)[statistic];
    section<Real>(2)[entry] = usable_unit(1 / greater(magnitude(scale), inverse));
  }
};

// There is room for the rounding of bfloat16, and that is far within any bound that an activation gets.
template <class Real>
COMET_SHARED int32_t is_mismatch(Real z, Real line) {
  const bool near = magnitude(z - line) * 128 <= 1 + lesser(magnitude(z), magnitude(line));
  return !(near | (z == line) | ((z != z) & (line != line)));
}

}  // namespace comet

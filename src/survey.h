// The first look at a tensor: a histogram of a sample's exponents gives its scale and the steps' margin.
// Both change the decoded values, so the sample is fixed and the arithmetic exact on every backend.
#pragma once

#include "job.h"
#include "quantizer.h"

namespace comet {

constexpr int kSurveyGroups = 256;
constexpr int kSurveyGroup = 8;  // adjacent values, one memory sector of float32
constexpr int kExponentBins = 256;

// The `pick`th of `picks` places among `total` (picks <= total): one at random from each equal share,
// since an even stride would fall in step with the tensor's rows.
COMET_SHARED uint64_t sample_place(uint32_t pick, uint32_t picks, uint64_t total) {
  const uint64_t first = pick * total / picks;
  const uint64_t share = (pick + 1) * total / picks - first;
  return first + (share * (mix(pick + 1) >> 44) >> 20);
}

// The survey reads the values that exist among kSurveyGroup from each survey_start().
COMET_SHARED uint32_t survey_groups(uint64_t count) {
  return uint32_t(lesser<uint64_t>(kSurveyGroups, divide_up<uint64_t>(count, kSurveyGroup)));
}
COMET_SHARED uint64_t survey_start(uint32_t group, uint64_t count) {
  // A constant number of groups turns the divisions into shifts. With fewer, all are taken.
  const uint64_t total = divide_up<uint64_t>(count, kSurveyGroup);
  return kSurveyGroup * (total < kSurveyGroups ? group : sample_place(group, kSurveyGroups, total));
}

// The group, elsewhere in the tensor, whose first value this group's are compared with.
COMET_SHARED uint32_t survey_pivot(uint32_t group, uint32_t groups) {
  const uint32_t place = group + kSurveyGroups / 2 - 1;
  if (groups < kSurveyGroups) {
    return place % groups;
  }
  return place % kSurveyGroups;
}

// The bin of x's exponent relative to its bound's, or -1 for a value that is not counted. `entry` is as in
// Quantizer::grid. For a scale, a value counts no more than its distance from the pivot: an offset that all
// values share may cancel in a gradient, and errors in proportion to it would not.
template <class Real>
COMET_SHARED int exponent_bin(Real x, Real pivot, Real entry, const EncodeJob& job) {
  const bool scaled = job.scale == Scale::kMagnitude;
  if (scaled) x = lesser(magnitude(x - pivot), magnitude(x));
  const Real reference = scaled ? Real(1) : entry * Real(job.unit);
  const int bin = exponent(x) - exponent(reference) + kExponentBins / 2;
  const bool counted = (x != 0) & (magnitude(x) <= Ieee<Real>::kMax) & (bin >= 0);
  return counted ? lesser(bin, kExponentBins - 1) : -1;
}

// The sample without what lies far above the rest (attention masks, a language model's few huge values),
// which would otherwise set the steps for everything else. Each bin's part follows from the counts below it,
// so a GPU can take all bins at once.
struct Bulk {
  static constexpr int kGap = 6;       // empty octaves that set values apart
  static constexpr int kOctaves = 20;  // under the top, beyond which a value adds nothing to the mean

  uint32_t count;
  int top;       // the highest bin
  int high;      // the bin that all but 1% stay in or under
  uint32_t sum;  // of the magnitudes, in units of 2^-kOctaves of the top bin's lower edge

  // Whether a bin that is in use lies past the bulk. So many values are under it, and under its gap.
  COMET_SHARED static bool is_apart(uint32_t below, uint32_t below_gap, uint32_t total) {
    return below == below_gap && 8 * below >= total;
  }
  // Whether 1% of the bulk or more is left if the `below` lowest values are taken away.
  COMET_SHARED bool leaves_enough(uint32_t below) const {
    return below < count && 100 * (count - below) >= count;
  }
  COMET_SHARED uint32_t term(int bin, uint32_t values) const {
    return bin <= top && top - bin <= kOctaves ? values << (kOctaves - top + bin) : 0;
  }

  COMET_SHARED double mean_magnitude() const {
    const double edge = bit_cast<double>(uint64_t(1023 + top - kOctaves - kExponentBins / 2) << 52);
    // The mean of a log-uniform mantissa, 1.44, and what the pivot takes from a normal distribution.
    return 1.9 * edge * sum / count;
  }
};

// The bulk may be empty.
template <class E>
COMET_SHARED Spacing settle_spacing(const EncodeJob& job, Bulk bulk) {
  using Real = typename E::Real;
  // Half a step is a number of E, and 12 bits leave a margin for the rounding of the arithmetic itself.
  constexpr int kMostStepBits = lesser(E::kMantissa, 12);
  if (job.scale == Scale::kLattice) return {job.unit, kLattice};
  const bool scaled = job.scale == Scale::kMagnitude;
  if (bulk.count == 0) return {scaled ? 0 : job.unit, kMostStepBits};

  int octaves = bulk.high - kExponentBins / 2;  // from the bound up to those values
  double unit = job.unit;
  if (scaled) {
    unit = Real(lesser<double>(unit * bulk.mean_magnitude(), job.ceiling));
    octaves -= exponent(unit);
  }
  return {unit, clamp(E::kMantissa - octaves, 0, kMostStepBits)};
}

}  // namespace comet

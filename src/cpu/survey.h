// The CPU's side of the survey, which is a fixed cost of every tensor and so much of a small one's time.
#pragma once

#include "../survey.h"
#include "lanes.h"
#include "mapping.h"

namespace comet::cpu {
namespace {

constexpr int kSurveyed = kSurveyGroups * kSurveyGroup;

// Four counters share a bin, so that equal neighbours do not wait for each other.
template <class E>
Spacing spacing_from(const EncodeJob& job, const int* bins, int size) {
  uint16_t counts[1 + kExponentBins][4] = {};  // with room for bin -1
  for (int i = 0; i < size; i += 4) {
    for (int k = 0; k < 4; ++k) ++counts[1 + bins[i + k]][k];
  }
  uint32_t below[kExponentBins + 1] = {};
  int first = kExponentBins, last = 0;
  for (int bin = 0; bin < kExponentBins; ++bin) {
    const uint16_t* parts = counts[1 + bin];
    const uint32_t values = parts[0] + parts[1] + parts[2] + parts[3];
    below[bin + 1] = below[bin] + values;
    first = lesser(first, values ? bin : kExponentBins);
    last = greater(last, values ? bin : 0);
  }
  Bulk bulk = {};
  for (int bin = first; bin <= last; ++bin) {
    if (below[bin + 1] == below[bin]) continue;
    if (Bulk::is_apart(below[bin], below[greater(bin - Bulk::kGap, 0)], below[kExponentBins])) break;
    bulk.top = bin;
    bulk.count = below[bin + 1];
  }
  for (int bin = first; bin <= bulk.top; ++bin) {
    if (bulk.leaves_enough(below[bin])) bulk.high = bin;
    bulk.sum += bulk.term(bin, below[bin + 1] - below[bin]);
  }
  return settle_spacing<E>(job, bulk);
}

template <class E>
__attribute__((flatten, noinline)) Spacing survey_as(const EncodeJob job) {
  using Real = typename E::Real;
  const uint64_t count = job.header.count;
  const uint32_t groups = survey_groups(count);
  const auto* bounds = static_cast<const Real*>(job.bounds);
  const Axis axis = job.header.step_axis;

  uint64_t starts[kSurveyGroups];
  const typename E::Stored* places[kSurveyGroups];
  typename E::Stored mapped[kSurveyGroups][kSurveyGroup];
  for (uint32_t group = 0; group < groups; ++group) {
    const uint64_t start = starts[group] = survey_start(group, count);
    places[group] = static_cast<const typename E::Stored*>(
        job.mapping.maps()
            ? map_values(job, start, int(lesser<uint64_t>(kSurveyGroup, count - start)), mapped[group])
            : static_cast<const typename E::Stored*>(job.values) + start);
    __builtin_prefetch(places[group]);
  }

  int bins[kSurveyed];
  for (uint32_t group = 0; group < groups; ++group) {
    const uint64_t start = starts[group];
    const int length = int(lesser<uint64_t>(kSurveyGroup, count - start));
    const uint32_t other = survey_pivot(group, groups);
    const auto* values = places[group];
    const Real pivot = E::load(*places[job.scale == Scale::kMagnitude ? other : group]);
    int* to = bins + group * kSurveyGroup;
    if (length == kSurveyGroup && (axis.count == 1 || axis.inner % kSurveyGroup == 0)) {
      const Real entry = bounds ? bounds[axis.entry(start)] : 1;
#pragma GCC unroll 1
      for (int i = 0; i < kSurveyGroup; ++i) to[i] = exponent_bin(E::load(values[i]), pivot, entry, job);
      continue;
    }
    for (int i = 0; i < kSurveyGroup; ++i) {
      const Real entry = bounds && i < length ? bounds[axis.entry(start + i)] : 1;
      to[i] = i < length ? exponent_bin(E::load(values[i]), pivot, entry, job) : -1;
    }
  }
  return spacing_from<E>(job, bins, int(groups) * kSurveyGroup);
}

Spacing survey(const EncodeJob& job) {
  Spacing spacing = {};
  visit_float(job.header.dtype, [&](auto element) { spacing = survey_as<decltype(element)>(job); });
  return spacing;
}

}  // namespace
}  // namespace comet::cpu

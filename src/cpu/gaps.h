// Opens and closes the gaps in a norm's input, a chunk at a time.
#pragma once

#include "../affine.h"
#include "lanes.h"

namespace comet::cpu {
namespace {

template <class E, GapMap kMap>
__attribute__((flatten, noinline)) void map_gaps_as(const GapJob job, uint64_t start, int count) {
  const auto* values = static_cast<const typename E::Stored*>(job.values) + start;
  const auto* sides = static_cast<const typename E::Stored*>(job.sides) + start;
  auto* results = static_cast<typename E::Stored*>(job.results) + start;
  if (job.axis.inner > 1 || job.axis.count == 1) {
    for_each_run(job.axis, start, count, [&](int offset, int length, uint64_t entry) {
      const Gaps<E> gaps(job, entry);
#pragma GCC ivdep
      for (int i = offset; i < offset + length; ++i)
        results[i] = gaps.template map<kMap>(values[i], sides[i]);
    });
    return;
  }
  // In channels_last, adjacent values have adjacent entries.
  for (int done = 0; done < count;) {
    const uint64_t entry = (start + done) % job.axis.count;
    const int length = int(lesser<uint64_t>(job.axis.count - entry, count - done));
#pragma GCC ivdep
    for (int i = 0; i < length; ++i) {
      results[done + i] = Gaps<E>(job, entry + i).template map<kMap>(values[done + i], sides[done + i]);
    }
    done += length;
  }
}

void map_gaps(const GapJob& job, uint64_t chunk) {
  const uint64_t start = chunk * kChunk;
  visit_gap_map(job, [&](auto element, auto map) {
    map_gaps_as<decltype(element), decltype(map)::value>(job, start,
                                                         int(lesser<uint64_t>(job.count - start, kChunk)));
  });
}

}  // namespace
}  // namespace comet::cpu

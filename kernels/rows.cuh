// Reading strided rows of floats, for the kernels that take statistics.
#pragma once

#include "../src/element.h"
#include "device.cuh"

namespace comet::cuda {

// Whether a row can be read a group at a time.
template <class Stored>
COMET_DEVICE bool is_wide_row(const Stored* values, uint64_t length, uint64_t stride) {
  return stride == 1 && length % kGroup == 0 && is_aligned(values, sizeof(uint4));
}

// Calls visit(value) for one member's share of a row that a team of threads reads.
template <class E, class Visit>
COMET_DEVICE void for_each_in_row(const typename E::Stored* values, uint64_t length, uint64_t stride,
                                  int member, int team, Visit visit) {
  if (is_wide_row(values, length, stride)) {
#pragma unroll 4
    for (uint64_t first = member * kGroup; first < length; first += team * kGroup) {
      const auto group = PackedGroup<typename E::Stored>::load(values + first);
#pragma unroll
      for (int k = 0; k < kGroup; ++k) visit(E::load(group.get(k)));
    }
  } else {
#pragma unroll 8
    for (uint64_t i = member; i < length; i += team) visit(E::load(values[i * stride]));
  }
}

}  // namespace comet::cuda

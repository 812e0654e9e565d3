// What is measured of saved tensors: the units of their bounds.
#pragma once

#include "../statistics.h"
#include "lanes.h"

namespace comet::cpu {
namespace {

constexpr int kSums = 16;  // side by side, since the compiler may not reorder one

// Calls visit(k, value) for `count` values, where k is the value's place modulo kSums.
template <class E, class Visit>
COMET_SHARED void for_each_value(const typename E::Stored* from, uint64_t count, uint64_t stride,
                                 Visit visit) {
  uint64_t done = 0;
  for (; stride == 1 && done + kSums <= count; done += kSums) {
#pragma GCC unroll 1
    for (int k = 0; k < kSums; ++k) visit(k, E::load(from[done + k]));
  }
  for (; done < count; ++done) visit(done % kSums, E::load(from[done * stride]));
}

template <int kCount = kSums, class Real>
COMET_SHARED Real total(const Real* sums) {
  if constexpr (kCount == 1) {
    return sums[0];
  } else {
    Real pairs[kCount / 2];
    for (int k = 0; k < kCount / 2; ++k) pairs[k] = sums[k] + sums[k + kCount / 2];
    return total<kCount / 2>(pairs);
  }
}

template <class E, class Real = typename E::Real>
Real sampled_deviation(const Matrices& x, uint64_t matrix, const Stretches& stretches) {
  const auto* values = x.row<E>(matrix, 0);
  const Real pivot = E::load(values[stretches.offset(x, 0)]);
  Real sums[kSums] = {}, squares[kSums] = {};
  for (uint32_t stretch = 0; stretch < stretches.count; ++stretch) {
    for_each_value<E>(values + stretches.offset(x, stretch), stretches.length, x.columns.stride,
                      [&](int k, Real value) {
                        sums[k] += value - pivot;
                        squares[k] += (value - pivot) * (value - pivot);
                      });
  }
  return deviation(total(sums), total(squares), stretches);
}

void find_deviations(const DeviationJob& job, uint64_t first, uint64_t end) {
  const Stretches stretches(job.x);
  visit_float(job.dtype, [&](auto element) {
    using E = decltype(element);
    using Real = typename E::Real;
    for (uint64_t matrix = first; matrix < end; ++matrix) {
      const Real unit = job.spread.deviation<Real>(matrix);
      static_cast<Real*>(job.results)[matrix] =
          usable_unit(unit < 0 ? sampled_deviation<E>(job.x, matrix, stretches) : unit);
    }
  });
}

template <class E, class Real = typename E::Real>
Moments<Real> slice_moments(const Matrices& x, const Slice<E> slice) {
  Moments<Real> moments = {};
  for (int row = 0; row < slice.rows; ++row) {
    Real squares[kSums] = {};
    for_each_value<E>(slice.values + row * x.rows.stride, x.columns.size, x.columns.stride,
                      [&](int k, Real value) { squares[k] += value * value; });
    moments.add({total(squares), 0, total(squares)});
  }
  constexpr uint64_t kColumns = 128;
  for (uint64_t first = 0; first < x.columns.size; first += kColumns) {
    const int columns = int(lesser(kColumns, x.columns.size - first));
    Real sums[kColumns] = {};
    for (int row = 0; row < slice.rows; ++row) {
      const auto* from = slice.values + row * x.rows.stride + first * x.columns.stride;
      if (x.columns.stride == 1) {
        for (int k = 0; k < columns; ++k) sums[k] += E::load(from[k]);
      } else {
        for (int k = 0; k < columns; ++k) sums[k] += E::load(from[k * x.columns.stride]);
      }
    }
    for (int k = 0; k < columns; ++k) moments.common += sums[k] * sums[k] / Real(slice.rows);
  }
  return moments;
}

void find_moments(const AttentionJob& job, uint64_t number) {
  uint64_t slice = number;
  const Matrices x = job.operand_of(slice);
  visit_float(job.dtype, [&](auto element) {
    using E = decltype(element);
    job.moments<typename E::Real>()[number] = slice_moments(x, Slice<E>(x, slice));
  });
}

}  // namespace
}  // namespace comet::cpu

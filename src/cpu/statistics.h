// What is measured of saved tensors: the units of their bounds.
#pragma once

#include "../confidence.h"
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

// `count` rows at once, or one row in that many parts: its values are `stride` apart either way.
template <class E>
COMET_SHARED void raise_to_largest(const typename E::Stored* values, uint64_t length, uint64_t stride,
                                   int count, typename E::Real* __restrict largest) {
  for (uint64_t i = 0; i < length; ++i) {
#pragma GCC unroll 1
    for (int k = 0; k < count; ++k) largest[k] = greater(E::load(values[i * stride + k]), largest[k]);
  }
}

template <class E>
__attribute__((flatten, noinline)) Tally tally_rows_as(const ConfidenceJob job, uint64_t first,
                                                       uint64_t end) {
  using Real = typename E::Real;
  constexpr int kAtOnce = 32;
  const auto [inner, length] = job.axis;
  Tally tally = {};
  for (uint64_t row = first; row < end;) {
    const auto* values =
        static_cast<const typename E::Stored*>(job.values) + row + row / inner * inner * (length - 1);
    const int rows = int(lesser<uint64_t>(kAtOnce, lesser(end - row, inner - row % inner)));
    Real largest[kAtOnce];
    for (Real& each : largest) each = -infinity<Real>();
    if (inner == 1) {
      const int rest = int(length % kAtOnce);
      raise_to_largest<E>(values, length / kAtOnce, kAtOnce, kAtOnce, largest);
      raise_to_largest<E>(values + (length - rest), 1, 0, rest, largest);
#pragma GCC unroll 8
      for (int half = kAtOnce / 2; half; half /= 2) {
        for (int k = 0; k < half; ++k) largest[k] = greater(largest[k + half], largest[k]);
      }
    } else {
      raise_to_largest<E>(values, length, inner, rows, largest);
    }
    for (int k = 0; k < rows; ++k) job.add_row(largest[k], tally);
    row += rows;
  }
  return tally;
}

Tally tally_rows(const ConfidenceJob& job, uint64_t first, uint64_t end) {
  Tally tally = {};
  visit_float(job.dtype, [&](auto element) { tally = tally_rows_as<decltype(element)>(job, first, end); });
  return tally;
}

}  // namespace
}  // namespace comet::cpu

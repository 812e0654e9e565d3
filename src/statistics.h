// The units that a saved tensor's bound is a multiple of, found from its values without a wait. A backend
// sums in the order that suits it, so two may differ in the last bits.
#pragma once

#include <cmath>

#include "survey.h"

namespace comet {

// Under it every value but zero is stored exactly, and zeros stay cheap, which under 0 they would not.
constexpr double kLeastUnit = 1e-18;

template <class Real>
COMET_SHARED Real usable_unit(Real unit) {
  return unit <= Ieee<Real>::kMax ? greater(unit, Real(kLeastUnit)) : Real(kLeastUnit);
}

COMET_SHARED float root(float x) { return sqrtf(x); }
COMET_SHARED double root(double x) { return sqrt(x); }

struct Dimension {
  uint64_t size;  // not 0
  uint64_t stride;
};

// A strided tensor, as matrices that are numbered along three outer dimensions.
struct Matrices {
  const void* values;
  Dimension outer[3], rows, columns;

  COMET_SHARED uint64_t count() const { return outer[0].size * outer[1].size * outer[2].size; }

  template <class E>
  COMET_SHARED const typename E::Stored* row(uint64_t matrix, uint64_t row) const {
    const uint64_t rest = matrix / outer[2].size, first = rest / outer[1].size;
    return static_cast<const typename E::Stored*>(values) + first * outer[0].stride +
           (rest - first * outer[1].size) * outer[1].stride +
           (matrix - rest * outer[2].size) * outer[2].stride + row * rows.stride;
  }
};

// Stretches of a matrix's rows: 64 at most, and 8,192 values, which may be all of it.
class Stretches {
 public:
  COMET_SHARED explicit Stretches(const Matrices& x) {
    constexpr uint64_t kMostStretches = 64, kShort = 128;
    const bool whole = x.rows.size * x.columns.size <= kMostStretches * kShort;
    length = uint32_t(whole ? x.columns.size : lesser(x.columns.size, kShort));
    in_row_ = divide_up<uint64_t>(x.columns.size, length);
    total_ = x.rows.size * in_row_;
    count = uint32_t(lesser(total_, kMostStretches));
  }

  // From the matrix's first value.
  COMET_SHARED uint64_t offset(const Matrices& x, uint32_t stretch) const {
    if (total_ == 1) return 0;
    const uint64_t place = sample_place(stretch, count, total_);
    const uint64_t column = lesser(place % in_row_ * length, x.columns.size - length);
    return place / in_row_ * x.rows.stride + column * x.columns.stride;
  }

  uint32_t count, length;

 private:
  uint64_t in_row_, total_;
};

// What a norm has saved of its input's spread.
enum class Known : uint8_t { kNothing, kVariance, kInverse /* 1/√(variance + epsilon) */ };

struct NormSpread {
  Known known;
  const void* statistics;  // a Real for every `sharing` entries of a table
  uint64_t sharing;
  double epsilon;

  // Negative if the values must tell: an inverse cannot show a σ far under √epsilon.
  template <class Real>
  COMET_SHARED Real deviation(uint64_t entry) const {
    if (known == Known::kNothing) return -1;
    const Real given = static_cast<const Real*>(statistics)[entry / sharing];
    if (known == Known::kVariance) return root(given);
    const Real share = 1 - given * given * Real(epsilon * (1 + 1.0 / 64));
    return share > 0 ? root(share) / given : -1;
  }
};

// Each matrix's σ about its own mean.
struct DeviationJob {
  Matrices x;
  Dtype dtype;
  NormSpread spread;
  void* results;  // a Real for each matrix
};

// The sums are of the values less one of them. Rounding errs towards a tighter bound.
template <class Real>
COMET_SHARED Real deviation(Real sum, Real squares, const Stretches& stretches) {
  const Real count = Real(stretches.count * stretches.length), mean = sum / count;
  return root(squares / count - Real(1.00001) * mean * mean);
}

// Of some of the rows of q, k or v, each a token's vector.
template <class Real>
struct Moments {
  Real squares;
  Real common;   // the part of `squares` that is in the mean of each slice's rows
  Real longest;  // of the rows' squared lengths

  COMET_SHARED void add(const Moments& other) {
    squares += other.squares;
    common += other.common;
    longest = greater(longest, other.longest);
  }
};

constexpr int kSliceRows = 256;

COMET_SHARED uint64_t slices_in_matrix(const Matrices& x) {
  return divide_up<uint64_t>(x.rows.size, kSliceRows);
}
COMET_SHARED uint64_t slices(const Matrices& x) { return x.count() * slices_in_matrix(x); }

template <class E>
struct Slice {
  const typename E::Stored* values;
  int rows;

  COMET_SHARED Slice(const Matrices& x, uint64_t slice) {
    const uint64_t first = slice % slices_in_matrix(x) * kSliceRows;
    values = x.row<E>(slice / slices_in_matrix(x), first);
    rows = int(lesser<uint64_t>(x.rows.size - first, kSliceRows));
  }
};

// The units of fused attention's tensors. That of q and of k is what moves a score by about 1, unless its own
// size is less. docs/internals/method.md gives the reasons.
struct AttentionJob {
  Matrices q, k, v;
  Dtype dtype;
  double scale;   // of the scores; not negative
  void* results;  // a Real for each of q, k and v, and then scratch: the Moments of each slice of q, k and v

  COMET_SHARED uint64_t all_slices() const { return slices(q) + slices(k) + slices(v); }

  // Turns a slice's number among all into that within the operand that it returns.
  COMET_SHARED Matrices operand_of(uint64_t& slice) const {
    if (slice < slices(q)) return q;
    slice -= slices(q);
    if (slice < slices(k)) return k;
    slice -= slices(k);
    return v;
  }

  template <class Real>
  COMET_SHARED Moments<Real>* moments() const {
    return static_cast<Moments<Real>*>(results) + 1;
  }

  template <class Real>
  COMET_SHARED void set_units(Moments<Real> of_q, Moments<Real> of_k, Moments<Real> of_v) const {
    Real* to = static_cast<Real*>(results);
    const Real left = varying(of_k);
    to[0] = usable_unit(lesser(1 / (Real(scale) * root(of_k.longest)), size(q, of_q)));
    to[1] = usable_unit(lesser(1 / (Real(scale) * root(of_q.longest)), size(k, of_k)) * left);
    to[2] = usable_unit(size(v, of_v) * varying(of_v) * left);
  }

 private:
  template <class Real>
  COMET_SHARED static Real size(const Matrices& x, Moments<Real> moments) {
    return root(moments.squares / Real(x.count() * x.rows.size * x.columns.size));
  }

  // The share of that size which differs between tokens.
  template <class Real>
  COMET_SHARED static Real varying(Moments<Real> moments) {
    return root(greater(1 - moments.common / moments.squares, Real(1) / 4096));
  }
};

}  // namespace comet

// A batch or group norm as a line for each channel, z = scale · x + shift, and the gaps by which one stream
// of x also gives the gate of the activation after the norm. docs/method.md explains them.
#pragma once

#include <type_traits>

#include "statistics.h"

namespace comet {

// The rows of a table of lines. A unit of x moves z by at most 1, and the centre is z at the mean of x.
enum LineRow { kScales, kShifts, kUnits, kCentres, kLineRows };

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
    column[kCentres * entries] = bias;
  }
};

enum class GapMap : uint8_t {
  kOpen,     // from x and `sides`, which are z or its clamp, to x with gaps
  kInput,    // from x with gaps to x
  kOutput,   // to z, which is strictly on its side of each threshold
  kClamped,  // to an unbiased z between the thresholds, and to the threshold beyond either
  kLeaky,    // to an unbiased z, which is multiplied by `leak` where the gate is closed
};

// A gate is open where low < z < high. `high` may be infinite.
template <class Real>
struct Thresholds {
  Real low, high;
  Real above_low, below_high;  // their neighbours in the tensor's dtype
};

struct GapJob {
  GapMap map;
  const void* values;  // contiguous
  const void* sides;   // unless opening, x with gaps as it was decoded; a probe may have perturbed `values`
  uint64_t count;
  Dtype dtype;
  Axis axis;
  const void* lines;   // a LinesJob's results
  const void* bounds;  // a Real for each entry, which times `unit` is at least the stream's bound
  double unit;
  Thresholds<double> thresholds;
  double leak;
  void* results;  // like `values`, and may be them

  COMET_SHARED uint64_t chunks() const { return divide_up<uint64_t>(count, kChunk); }
};

// One entry's two thresholds divide x into three regions. The region of the mean stays in place, and the
// others move away from it by more than twice the bound, so a decoded value still shows its region.
template <class E>
class Gaps {
 public:
  using Real = typename E::Real;

  COMET_SHARED Gaps(const GapJob& job, uint64_t entry)
      : gate_{Real(job.thresholds.low), Real(job.thresholds.high), Real(job.thresholds.above_low),
              Real(job.thresholds.below_high)},
        leak_(Real(job.leak)) {
    const Real* column = static_cast<const Real*>(job.lines) + entry;
    scale_ = column[kScales * job.axis.count];
    shift_ = column[kShifts * job.axis.count];
    unit_ = column[kUnits * job.axis.count];

    // z is rounded to the dtype before it is compared, so the gate switches halfway to the neighbour.
    const Real low = gate_.low / 2 + gate_.above_low / 2, high = gate_.high / 2 + gate_.below_high / 2;
    const Real centre = column[kCentres * job.axis.count];
    const bool falls = scale_ < 0, under = centre <= low, over = centre >= high;
    // With a choice between bools here, GCC would not vectorize a loop over the entries.
    const bool first = (falls & over) | (!falls & under), last = (falls & under) | (!falls & over);
    left_ = crossing(falls ? high : low, first);
    right_ = crossing(falls ? low : high, !last);

    const Real bound = static_cast<const Real*>(job.bounds)[entry] * Real(job.unit);
    Real left_gap = gap(left_, bound), right_gap = gap(right_, bound);
    left_gap += last ? right_gap / 32 : 0;  // what moves across both gaps is rounded more coarsely
    right_gap += first ? left_gap / 32 : 0;
    middle_move_ = first ? left_gap : last ? -right_gap : 0;
    first_move_ = first ? 0 : middle_move_ - left_gap;
    last_move_ = last ? 0 : middle_move_ + right_gap;
    left_cut_ = left_ + middle_move_ - left_gap / 2;
    right_cut_ = right_ + middle_move_ + right_gap / 2;
  }

  template <GapMap kMap>
  COMET_SHARED typename E::Stored map(typename E::Stored value, typename E::Stored side) const {
    if constexpr (kMap == GapMap::kOpen) {
      return E::store(opened(E::load(value), E::load(side)));
    } else {
      const bool first = E::load(side) <= left_cut_, last = E::load(side) >= right_cut_;
      const Real x = E::load(value) - move(first, last), z = scale_ * x + shift_;
      const bool falls = scale_ < 0, under = (falls & last) | (!falls & first), closed = first | last;
      if constexpr (kMap == GapMap::kInput) {
        return E::store(x);
      } else if constexpr (kMap == GapMap::kOutput) {
        const Real least = !closed ? gate_.above_low : under ? -infinity<Real>() : gate_.high;
        const Real most = !closed ? gate_.below_high : under ? gate_.low : infinity<Real>();
        return E::store(within(z, least, most));
      } else if constexpr (kMap == GapMap::kLeaky) {
        return E::store(z * (closed ? leak_ : 1));
      } else {
        // ReLU's gate is read from the magnitude, so an open value must not be zero.
        const Real open = magnitude(z) < kNotZero ? kNotZero : z;
        return E::store(!closed ? open : under ? gate_.low : gate_.high);
      }
    }
  }

 private:
  static constexpr Real kFar = Ieee<Real>::kMax / 16, kNotZero = 0x1p-24;

  // NaN passes through.
  COMET_SHARED static Real within(Real x, Real least, Real most) {
    const Real raised = x < least ? least : x;
    return raised > most ? most : raised;
  }

  // The x at which z is `threshold`. If z is constant, that is far off, `above` the values or below them.
  COMET_SHARED Real crossing(Real threshold, bool above) const {
    const Real x = (threshold - shift_) / scale_;
    return magnitude(x) < kFar ? x : above ? kFar : -kFar;
  }

  // There is room for rounding a moved value to the dtype.
  COMET_SHARED static Real gap(Real crossing, Real bound) {
    constexpr Real kEpsilon = Real(1) / (uint64_t{1} << E::kMantissa);
    return Real(2.125) * bound + 8 * kEpsilon * magnitude(crossing) + 8 * E::kTiny;
  }

  COMET_SHARED Real move(bool first, bool last) const {
    return first ? first_move_ : last ? last_move_ : middle_move_;
  }

  // The forward pass's own values decide the region, so that the gate is exact however they were rounded. If
  // they have been edited they may disagree with x by far, and then x, which the norm needs, must not move.
  COMET_SHARED Real opened(Real x, Real side) const {
    const bool falls = scale_ < 0, under = side <= gate_.low, over = side >= gate_.high;
    const bool first = (falls & over) | (!falls & under), last = (falls & under) | (!falls & over);
    const Real least = first ? -infinity<Real>() : last ? right_ : left_;
    const Real most = last ? infinity<Real>() : first ? left_ : right_;
    const Real inside = within(x, least, most);
    const Real moved =
        magnitude(inside - x) <= unit_ / 8 ? inside + move(first, last) : x + move(x <= left_, x >= right_);
    return magnitude(x) <= E::kMax ? within(moved, -E::kMax, E::kMax) : x;
  }

  Thresholds<Real> gate_;
  Real leak_, scale_, shift_, unit_;
  Real left_, right_;                          // the crossings in x
  Real first_move_, middle_move_, last_move_;  // of the three regions
  Real left_cut_, right_cut_;                  // the middle of each gap
};

// Calls visitor(element, map), where `map` is a std::integral_constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
COMET_SHARED void visit_gap_map(const GapJob& job, Visitor visitor) {
  visit_float(job.dtype, [&](auto element) {
    if (job.map == GapMap::kOpen) {
      visitor(element, std::integral_constant<GapMap, GapMap::kOpen>());
    } else if (job.map == GapMap::kInput) {
      visitor(element, std::integral_constant<GapMap, GapMap::kInput>());
    } else if (job.map == GapMap::kOutput) {
      visitor(element, std::integral_constant<GapMap, GapMap::kOutput>());
    } else if (job.map == GapMap::kLeaky) {
      visitor(element, std::integral_constant<GapMap, GapMap::kLeaky>());
    } else {
      visitor(element, std::integral_constant<GapMap, GapMap::kClamped>());
    }
  });
}

}  // namespace comet

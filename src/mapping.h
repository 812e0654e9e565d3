// What stands between a tensor and its stream, where training stores a function of the values. A backend
// maps one chunk at a time as it codes, so the mapped tensor never exists, and the stream is an ordinary one.
#pragma once

#include "elementary.h"

namespace comet {

enum class Map : uint8_t { kNone, kLogarithm, kExponential, kAtanh, kLogit, kPlaces };

// Divides numbers under 2^31 by a multiplication.
struct Divisor {
  uint32_t value, factor, shift;

  static Divisor of(uint32_t value) {
    const uint32_t shift = 31 + bit_width(value - 1);
    return {value, uint32_t(divide_up<uint64_t>(uint64_t{1} << shift, value)), shift};
  }
  COMET_SHARED uint32_t quotient(uint32_t n) const { return uint32_t(uint64_t(n) * factor >> shift); }
};

// One of the two dimensions of max pooling's output. As an Axis of the stream, it repeats within 2^30 values.
struct PooledAxis {
  Divisor inner, count;
  uint32_t stride, padding;

  COMET_SHARED uint32_t within_period(uint64_t index) const {
    return uint32_t(index % (inner.value * count.value));
  }

  // Of the window, in the input's plane. It is negative in the padding.
  COMET_SHARED int32_t edge(uint32_t index) const {
    const uint32_t run = inner.quotient(index);
    return int32_t((run - count.quotient(run) * count.value) * stride - padding);
  }
};

struct Pooling {
  PooledAxis rows, columns;
  Divisor width;  // of the input's plane, which has under 2^30 values
  Divisor span;   // a window's width, or the plane's if that is less
};

struct Mapping {
  Map map;
  Dtype dtype;   // the tensor's
  uint32_t row;  // unless 0, decoding divides each row of this many values by its sum
  Pooling pooling;

  COMET_SHARED bool maps() const { return map != Map::kNone; }
  COMET_SHARED Dtype coded() const {
    return map == Map::kPlaces ? Dtype::kInt32 : dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32;
  }
};

template <class E, Map M>
struct FloatMap {
  using Stored = typename E::Stored;
  using Coded = typename E::Real;

  COMET_SHARED Coded forward(Stored stored, int) const {
    const Coded y = E::load(stored), number = y == y ? y : 0;
    const Coded x = M == Map::kLogarithm     ? Math::log(number)
                    : M == Map::kExponential ? Math::exp(number)
                    : M == Map::kAtanh       ? Math::atanh(number)
                                             : Math::logit(number);
    return y == y ? x : not_a_number<Coded>();
  }

  COMET_SHARED Stored inverse(Coded x, int) const {
    const Coded number = x == x ? x : 0;
    const Stored y = E::store(M == Map::kLogarithm     ? Math::exp(number)
                              : M == Map::kExponential ? Math::log(number)
                              : M == Map::kAtanh       ? Math::tanh(number)
                                                       : Math::sigmoid(number));
    return x == x ? y : not_a_number<Stored>();
  }

 private:
  using Math = Elementary<Coded>;

  template <class T>
  COMET_SHARED static T not_a_number() {
    return bit_cast<T>(BitsOf<T>(BitsOf<T>(~BitsOf<T>{0}) >> 1));
  }
};

// Turns max pooling's indices into a plane into places within each window, which take far fewer bits. A
// window without a maximum may have any index from -1 on, and one that lies outside it becomes a negative
// place.
class Places {
 public:
  using Stored = int64_t;
  using Coded = int32_t;

  COMET_SHARED Places(const Pooling& pooling, uint64_t start)
      : pooling_(pooling),
        row_(pooling.rows.within_period(start)),
        column_(pooling.columns.within_period(start)) {}

  COMET_SHARED Coded forward(Stored index, int position) const {
    const uint32_t offset = uint32_t(index) - corner(position), down = pooling_.width.quotient(offset);
    const uint32_t across = offset - down * pooling_.width.value;
    const bool inside = (offset < 1u << 30) & (across < pooling_.span.value);
    return Coded(inside ? down * pooling_.span.value + across : ~uint32_t(index) - 1);
  }

  COMET_SHARED Stored inverse(Coded place, int position) const {
    const uint32_t offset = uint32_t(place) + pooling_.span.quotient(uint32_t(place)) * skipped();
    return int32_t(place < 0 ? ~uint32_t(place) - 1 : corner(position) + offset);
  }

 private:
  COMET_SHARED uint32_t skipped() const { return pooling_.width.value - pooling_.span.value; }
  COMET_SHARED uint32_t corner(int position) const {
    return uint32_t(pooling_.rows.edge(row_ + position)) * pooling_.width.value +
           uint32_t(clamp(pooling_.columns.edge(column_ + position), 0, int32_t(skipped())));
  }

  Pooling pooling_;
  uint32_t row_, column_;
};

// Calls `visitor` with the map, whose positions count from the value at `start`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
COMET_SHARED void visit_map(const Mapping& mapping, uint64_t start, Visitor visitor) {
  if (mapping.map == Map::kPlaces) {
    visitor(Places(mapping.pooling, start));
  } else {
    visit_float(mapping.dtype, [&](auto element) {
      using E = decltype(element);
      if (mapping.map == Map::kLogarithm) {
        visitor(FloatMap<E, Map::kLogarithm>());
      } else if (mapping.map == Map::kExponential) {
        visitor(FloatMap<E, Map::kExponential>());
      } else if (mapping.map == Map::kAtanh) {
        visitor(FloatMap<E, Map::kAtanh>());
      } else {
        visitor(FloatMap<E, Map::kLogit>());
      }
    });
  }
}

// A row's sum is found in this many interleaved parts, which are then added in pairs, the farthest apart
// first.
constexpr int kRowLanes = 32;

// A row that is wholly masked stays zero, and one of NaN stays that.
template <class Real>
COMET_SHARED bool is_usable_sum(Real sum) {
  return sum > 0 && sum <= Ieee<Real>::kMax;
}

}  // namespace comet

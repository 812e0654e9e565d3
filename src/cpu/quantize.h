// Values to codes and back.
#pragma once

#include "lanes.h"
#include "mapping.h"
#include "stages.h"

namespace comet::cpu {
namespace {

// A mode without a bound reads no table, and is not compiled for one.
template <class Q, class Convert, class Visit>
COMET_SHARED void for_each_grid_span(const void* table, Axis axis, uint64_t start, int count, Convert convert,
                                     Visit visit) {
  using Real = typename Q::Real;
  if constexpr (Q::kBounded) {
    const Real one = 1;
    for_each_span(table ? static_cast<const Real*>(table) : &one, axis, start, count, convert, visit);
  } else {
    visit(0, count, [convert](int) { return convert(0); });
  }
}

// The dither of up to a tile's values. Hashing in a loop of its own is faster than beside the arithmetic.
template <bool kWanted>
class TileDither {
 public:
  COMET_SHARED TileDither(const Header& header, uint64_t start, int count) : skipped_(start % kGroup) {
    if (!kWanted) return;
    if (header.has_pair_dither()) {
      const PairDither dither(header.seed, start / kChunk);
      for (int i = 0; i < count; ++i) dithers_[skipped_ + i] = dither.at(uint32_t(start % kChunk) + i);
      return;
    }
    static_assert(kGroup == kLanes);
    const Dither dither(header.seed);
    const int groups = divide_up(skipped_ + count, kGroup);
    uint32_t hashes[kTile / kGroup + 1];
    Lanes factors = {};
    for (int k = 0; k < kGroup; ++k) factors[k] = Dither::factor(k);
    for (int i = 0; i < groups; ++i) hashes[i] = dither.hash(uint32_t(start / kGroup) + i);
    for (int i = 0; i < groups; ++i) lanes_at(dithers_ + i * kGroup) = factors * hashes[i];
  }

  // A function from i to the dither of value `offset` + i.
  COMET_SHARED auto from(int offset) const {
    return [dithers = dithers_ + skipped_ + offset](int i) { return kWanted ? dithers[i] : 0; };
  }

 private:
  int skipped_;
  alignas(64) int32_t dithers_[kTile + kGroup];
};

template <class Q>
__attribute__((flatten, noinline)) bool quantize_as(const Q quantizer, const Encoder& encoder,
                                                    const void* values, uint64_t start, int count,
                                                    int32_t* codes) {
  const EncodeJob& job = encoder.job;
  const TileDither<Q::kDithered> dither(job.header, start, count);
  int32_t any_outlier = 0;
  for_each_grid_span<Q>(
      job.bounds, job.header.step_axis, start, count,
      [spacing = encoder.spacing](typename Q::Real entry) { return Q::grid(entry, spacing); },
      [&](int offset, int length, auto grid_at) {
        const auto* __restrict from = static_cast<const typename Q::Stored*>(values) + offset;
        int32_t* __restrict to = codes + offset;
        const auto dither_at = dither.from(offset);
        int32_t own = 0;
#pragma GCC ivdep
#pragma GCC unroll 2
        for (int i = 0; i < length; ++i) {
          const int32_t code = to[i] = code_of(quantizer, from[i], grid_at(i), dither_at(i));
          own |= -int32_t(code == kOutlier);
        }
        any_outlier |= own;
      });
  return any_outlier;
}

// `values` is the place of the value at `start`, which has been mapped if it must be.
bool quantize(const Encoder& encoder, const void* values, uint64_t start, int count, int32_t* codes) {
  return visit_quantizer(encoder.job.header, [&](auto quantizer) {
    return quantize_as(quantizer, encoder, values, start, count, codes);
  });
}

bool quantize_run(const Encoder& encoder, uint64_t start, int count, int32_t* codes) {
  alignas(64) double mapped[kBlock];
  return quantize(encoder, coded_values(encoder.job, start, count, mapped), start, count, codes);
}

void write_steps(const Encoder& encoder) {
  const EncodeJob& job = encoder.job;
  store<uint64_t>(job.stream + job.header.centres_at() - 8, 0);
  visit_quantizer(job.header, [&](auto quantizer) {
    using Real = typename decltype(quantizer)::Real;
    const auto* bounds = static_cast<const Real*>(job.bounds);
    auto* steps = reinterpret_cast<Real*>(job.stream + job.header.steps_at());
    for (uint64_t i = 0; i < job.header.step_axis.count; ++i) {
      steps[i] = quantizer.grid(bounds ? bounds[i] : 1, encoder.spacing).step;
    }
  });
}

// The bits of a value that decoding keeps.
template <class Stored>
COMET_SHARED auto kept_bits(bool magnitudes) {
  using Bits = BitsOf<Stored>;
  return Bits(Bits(~Bits{0}) >> int(magnitudes));
}

template <class Q>
__attribute__((flatten, noinline)) void dequantize_as(const Q quantizer, const Header& header,
                                                      const uint8_t* stream, uint64_t start, int count,
                                                      const int32_t* codes, bool magnitudes, void* values) {
  const TileDither<Q::kSubtractsDither> dither(header, start, count);
  const auto kept = kept_bits<typename Q::Stored>(magnitudes);
  using Bits = std::remove_const_t<decltype(kept)>;
  for_each_grid_span<Q>(
      stream + header.steps_at(), header.step_axis, start, count, [](typename Q::Real step) { return step; },
      [&](int offset, int length, auto step_at) {
        const int32_t* __restrict from = codes + offset;
        Bits* __restrict to = static_cast<Bits*>(values) + offset;
        const auto dither_at = dither.from(offset);
#pragma GCC ivdep
#pragma GCC unroll 2
        for (int i = 0; i < length; ++i) {
          to[i] = bit_cast<Bits>(quantizer.decode(from[i], step_at(i), dither_at(i))) & kept;
        }
      });
}

// `values` is the place of the value at `start`.
void dequantize(const Header& header, const uint8_t* stream, uint64_t start, int count, const int32_t* codes,
                bool magnitudes, void* values) {
  visit_quantizer(header, [&](auto quantizer) {
    dequantize_as(quantizer, header, stream, start, count, codes, magnitudes, values);
  });
}

}  // namespace
}  // namespace comet::cpu

// The unit of a softmax's bound, which follows from each row's largest probability.
//
// Rounding with a step of b adds about b(1 - max p) of variance to a row, whose gradient is of the size
// (1 - max p)². So a confident model needs a finer step: a typical 1 - max p, weighted as the gradient is.
#pragma once

#include "elementary.h"
#include "statistics.h"

namespace comet {

// The values are probabilities for the first, and their logarithms for the others.
enum class Reading : uint8_t { kAttentionWeights, kClassLabels, kSoftTargets };

// Sums over rows, in fixed point, so that their order does not matter. A square takes two words.
struct Tally {
  enum Word { kRests, kRestSquares, kPeakSquares = kRestSquares + 2, kWords = kPeakSquares + 2 };
  static constexpr int kBits = 24;

  unsigned long long words[kWords];

  COMET_SHARED void add_square(int word, uint64_t value) {
    words[word] += value * value & low_mask(kBits);
    words[word + 1] += value * value >> kBits;
  }
  COMET_SHARED double squares(int word) const {
    return double(words[word]) + double(words[word + 1]) * (1 << kBits);
  }
};

// A GPU's blocks gather their sums here. The last leaves it all zeros, as it must be before each launch.
struct SharedTally {
  Tally tally;
  unsigned long long blocks;
};

struct ConfidenceJob {
  const void* values;  // contiguous
  uint64_t count;
  Dtype dtype;
  Axis axis;  // along which a row runs
  Reading reading;
  SharedTally* shared;  // one for each CUDA stream; the CPU needs none
  void* results;        // one Real

  COMET_SHARED uint64_t rows() const { return count / axis.count; }

  // `largest` is -inf for a row without a number, which counts as certain.
  template <class Real>
  COMET_SHARED void add_row(Real largest, Tally& tally) const {
    const float given = float(clamp<Real>(largest, -200, 1));
    const float peak =
        clamp(reading == Reading::kAttentionWeights ? given : Elementary<float>::exp(given), 0.f, 1.f);
    const uint32_t share = uint32_t(peak * (1 << Tally::kBits));
    const uint32_t rest = greater(largest >= -Ieee<Real>::kMax ? (1u << Tally::kBits) - share : 0, 2u);
    tally.words[Tally::kRests] += rest;
    tally.add_square(Tally::kRestSquares, rest);
    tally.add_square(Tally::kPeakSquares, share);
  }

  COMET_SHARED void set_unit(const Tally& tally) const {
    constexpr double kOne = 1 << Tally::kBits;
    double unit = tally.squares(Tally::kRestSquares) / double(tally.words[Tally::kRests]) / kOne;
    if (reading == Reading::kAttentionWeights) {
      unit = lesser(unit / 16, 1 / double(axis.count));
    } else if (reading == Reading::kSoftTargets) {
      unit = usable_unit(lesser(unit, tally.squares(Tally::kPeakSquares) / double(rows()) / (kOne * kOne)));
    }
    if (dtype == Dtype::kFloat64) {
      *static_cast<double*>(results) = unit;
    } else {
      *static_cast<float*>(results) = float(unit);
    }
  }
};

}  // namespace comet

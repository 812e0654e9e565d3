// An encoder's choices: a tensor's predictor and window, from sampled residuals, and each block's shift. They
// change the size alone, so each backend samples as suits it.
#pragma once

#include <cmath>

#include "job.h"

namespace comet {

// Residuals from -16 to 15 have a bin each; beyond them an octave has four. Bins ascend with the residual.
constexpr int kResidualBins = 256;
constexpr int kZeroBin = kResidualBins / 2;

// A smaller tensor is bitpacked, since a table would cost more than it saves.
constexpr uint64_t kMinHuffmanValues = 2048;

COMET_SHARED bool wants_table(const EncodeJob& job) {
  return job.huffman && job.header.count >= kMinHuffmanValues;
}
COMET_SHARED bool has_choice(const EncodeJob& job) { return job.predictors & (job.predictors - 1); }
COMET_SHARED bool may_look_up(const EncodeJob& job) {
  return job.allows(Predictor::kUp) || job.allows(Predictor::kLeftUp);
}

COMET_SHARED int residual_bin(int32_t residual) {
  const int32_t size = residual ^ residual >> 31;
  const int rank = size < 16 ? size : (bit_cast<int32_t>(float(size)) >> 21) - 4 * (127 + 4) + 16;
  return kZeroBin + (rank ^ residual >> 31);
}

// The lowest residual of a bin that can be in use, or of the one after it.
COMET_SHARED int64_t bin_floor(int bin) {
  const int rank = bin >= kZeroBin ? bin - kZeroBin : kZeroBin - bin;
  const int64_t size = rank < 16 ? rank : int64_t(4 + rank % 4) << (rank / 4 - 2);
  return bin >= kZeroBin ? size : -size;
}

// The bits that a bin's `count` residuals take among `total`. The sum over the bins estimates the entropy.
COMET_SHARED float bin_bits(int bin, uint32_t count, uint32_t total) {
  if (count == 0) return 0;
  return float(count) * log2f(float(total) / float(count) * float(bin_floor(bin + 1) - bin_floor(bin)));
}

// Bits a value that a predictor must save to be chosen: for its table, or for the time that it takes.
COMET_SHARED float predictor_cost(Predictor predictor, const Header& header) {
  if (predictor == Predictor::kChannel) {
    return 0.02f + 16 * float(header.centre_axis.count) / float(header.count);
  }
  return 0.04f * float(uses_left(predictor) + uses_up(predictor));
}

// Where a sample's residuals lie. below[b] counts those in bins under b, for b up to kResidualBins.
class Spread {
 public:
  COMET_SHARED explicit Spread(const uint32_t* below) {
    const uint32_t total = below[kResidualBins], tail = total / 128 + 1;
    const int low = bin_of(below, tail - 1), high = bin_of(below, total - tail);
    const int centre = low <= kZeroBin && kZeroBin <= high ? kZeroBin : bin_of(below, total / 2);
    origin_ = (bin_floor(centre) + bin_floor(centre + 1) - 1) / 2;
    // What lies past an end counts for up to half a residual, which settles ties in narrow windows.
    under_ = float(origin_ - bin_floor(low)) + float(below[low]) / float(2 * tail);
    over_ = float(bin_floor(high + 1) - 1 - origin_) + float(total - below[high + 1]) / float(2 * tail);
    peak_ = float(below[centre + 1] - below[centre]) / float(total);
  }

  // Its two sides are in proportion to the sample's.
  COMET_SHARED Window window(int width) const {
    const auto bias = uint32_t((float(low_mask(width)) + 0.3f) * under_ / (under_ + over_ + 0.01f) + 0.5f);
    return {uint32_t(origin_), width, greater<uint32_t>(bias, under_ >= 1)};
  }

  // How many escapes cost as much as one more low bit in a block. That bit is wasted on the residuals at the
  // origin, and is mostly noise for the others.
  COMET_SHARED int patience() const { return int(2.5f + 6 * peak_); }

 private:
  // The bin of the residual that has `rank` others before it.
  COMET_SHARED static int bin_of(const uint32_t* below, uint32_t rank) {
    int bin = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int step = kResidualBins / 2; step > 0; step /= 2) bin += below[bin + step] <= rank ? step : 0;
    return bin;
  }

  int64_t origin_;
  float under_, over_, peak_;
};

// The least shift that brings `size` under `limit`.
COMET_SHARED int shift_under(uint32_t size, uint32_t limit) {
  const int shift = greater(bit_width(size) - bit_width(limit), 0);
  return shift + (size >> shift >= limit);
}

// The least shift at which the window holds residuals from origin + least to origin + most, if any does.
COMET_SHARED int covering_shift(Window window, int32_t least, int32_t most) {
  const int down = window.bias ? shift_under(uint32_t(~lesser(least, -1)), window.bias) : 0;
  const int up = shift_under(uint32_t(greater(most, 0)), (1u << window.width) - window.bias);
  return lesser(greater(down, up), kMaxShift);
}

// Goes down from the covering shift for the least of escapes + patience × shift.
struct ShiftSearch {
  int best, next, patience, least;

  COMET_SHARED ShiftSearch(int covering, int patience)
      : best(covering), next(covering - 1), patience(patience), least(patience * covering) {}

  COMET_SHARED bool goes_on() const { return next >= 0; }

  // `misses` are the block's escapes at the shift `next`. Lower shifts have at least as many, and past a
  // few they grow fast.
  COMET_SHARED void take(int misses) {
    const int cost = misses + patience * next;
    if (cost < least) best = next, least = cost;
    next = cost > least + 2 * patience || misses >= least ? -1 : next - 1;
  }
};

// Widths are tried on the sample from the narrowest up. `entropy` is in bits a value.
COMET_SHARED int narrowest_width(float entropy) { return entropy < 1.2f ? 1 : entropy < 2.4f ? 2 : 4; }

// The bits that a symbol's `count` codes take among `total`, and a little for what the sample cannot know.
COMET_SHARED float symbol_bits(uint32_t count, uint32_t total) {
  if (count == 0) return 0;
  const float share = float(count) / float(total), rest = 1 - share;
  // A code takes a bit at least, and the other symbols then share the second half of the code space.
  const float bits = share > 0.5f ? 1 + rest * log2f(rest + 1e-9f) : -share * log2f(share);
  return float(total) * (bits + 0.05f * share) + 1.5f;
}

// What one width made of the sample, in bits.
struct Trial {
  int width;
  float coded;
  float uncoded;  // low bits and escapes

  // Time grows with the number of symbols.
  COMET_SHARED float cost() const { return (coded + uncoded) * (1 + float(width) / 128); }
  COMET_SHARED bool is_last() const { return width == 8 || uncoded < 0.02f * coded; }
};

COMET_SHARED void set_window(Header& header, Window window) {
  header.origin = int32_t(window.origin);
  header.width = uint8_t(window.width);
  header.bias = uint8_t(window.bias);
}

// Writes a predictor into the header, and drops what only the others would use.
COMET_SHARED void set_predictor(Header& header, Predictor predictor) {
  header.predictor = predictor;
  if (predictor != Predictor::kChannel) header.centre_axis = {0, 0};
  if (!uses_up(predictor)) header.lag = 0;
}

}  // namespace comet

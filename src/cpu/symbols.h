// A block's residuals to the bytes that Huffman's code takes, and back.
#pragma once

#include "../plan.h"
#include "lanes.h"

namespace comet::cpu {
namespace {

// A block's residuals, measured from the window's origin. Nearly all fit 16 bits, of which a vector holds
// twice as many, so the search for the shift and the making of symbols work on those.
class Block {
 public:
  COMET_SHARED Block(const uint32_t* residuals, Window window, int patience) : window_(window) {
    narrow([&](int i) { return load<Words>(residuals + i) - window.origin; });
    if (least_ > -kReach && most_ < kReach) {
      shift_ = narrow_shift_ = search(least_, most_, patience, [&](int shift) { return misses(shift); });
    } else {
      narrow_wide(residuals, patience);
    }
  }

  COMET_SHARED int shift() const { return shift_; }
  COMET_SHARED bool is_all_zero() const { return least_ == most_ && !shift_ && least_ + window_.origin == 0; }
  COMET_SHARED bool has_escapes() const {
    return field(least_) >> window_.width || field(most_) >> window_.width;
  }

  // Calls visit(i) for each position whose residual lies outside the window, in ascending order.
  template <class Visit>
  COMET_SHARED void for_each_escape(Visit visit) const {
    const int16_t low = int16_t(greater(-int(window_.bias << narrow_shift_), -kReach));
    const int16_t high =
        int16_t(lesser(int(((1u << window_.width) - window_.bias) << narrow_shift_), kReach));
    for_each_rare([=](int i) { return (values_[i] < low) | (values_[i] >= high); }, visit);
  }

  // Writes kBlock × kWidth / 8 of them.
  template <int kWidth>
  COMET_SHARED void make_symbols(uint16_t* symbols) const {
    for (int i = 0; i < kBlock * kWidth / 8; i += kShorts) {
      store(symbols + i, joined<kWidth, 8>(values_ + i * 8 / kWidth));
    }
  }

 private:
  static constexpr int kReach = 1 << 14;

  COMET_SHARED uint32_t field(int32_t value) const { return (value >> narrow_shift_) + window_.bias; }

  template <class Misses>
  COMET_SHARED int search(int32_t least, int32_t most, int patience, Misses misses_at) const {
    ShiftSearch search(covering_shift(window_, least, most), patience);
    while (search.goes_on()) search.take(misses_at(search.next));
    return search.best;
  }

  // Finds the shift from the 32 bits, and narrows what is above it. An escape keeps its field, and stays one.
  __attribute__((noinline)) void narrow_wide(const uint32_t* residuals, int patience) {
    int32_t least = INT32_MAX, most = INT32_MIN;
    for (int i = 0; i < kBlock; ++i) {
      least = lesser(least, int32_t(residuals[i] - window_.origin));
      most = greater(most, int32_t(residuals[i] - window_.origin));
    }
    shift_ = search(least, most, patience, [&](int shift) {
      int misses = 0;
      for (int i = 0; i < kBlock; ++i)
        misses += (residuals[i] - window_.low(shift)) >> (window_.width + shift) != 0;
      return misses;
    });
    narrow([&](int i) {
      const Words fields = (load<Words>(residuals + i) - window_.low(shift_)) >> shift_;
      return (fields & 0xff) + (Words(fields > 0xff) & 0x100) - window_.bias;
    });
  }

  template <class WordsAt>
  COMET_SHARED void narrow(WordsAt at) {
    for (int i = 0; i < kBlock; i += kShorts) store(values_ + i, narrowed(at(i), at(i + kWords)));
    int16_t least = INT16_MAX, most = INT16_MIN;
    for (int i = 0; i < kBlock; ++i) least = lesser(least, values_[i]), most = greater(most, values_[i]);
    least_ = least, most_ = most;
  }

  COMET_SHARED int misses(int shift) const {
    const Shorts low = Shorts{} - int16_t(lesser<uint32_t>(window_.bias << shift, kReach));
    const Shorts top =
        Shorts{} + int16_t(lesser<uint32_t>(((1u << window_.width) - window_.bias) << shift, kReach) - 1);
    Shorts counts = {};
    for (int i = 0; i < kBlock; i += kShorts) {
      const Shorts values = load<Shorts>(values_ + i);
      counts -= (values < low) | (values > top);
    }
    // The multiplication adds up the four counts in a word.
    uint64_t sums = 0;
    for (int i = 0; i < kVectorBytes / 8; ++i) sums += Longs(counts)[i];
    return int(sums * 0x0001000100010001u >> 48);
  }

  // A vector of numbers that each hold kBits / kWidth fields, from as many vectors of values.
  template <int kWidth, int kBits>
  COMET_SHARED Shorts joined(const int16_t* values) const {
    if constexpr (kBits == kWidth) {
      return Shorts(Halves(load<Shorts>(values) >> narrow_shift_) + uint16_t(window_.bias)) &
             int16_t(low_mask(kWidth));
    } else {
      const auto half = [&](int which) {
        const auto pairs = Words(joined<kWidth, kBits / 2>(values + which * kShorts * kBits / 2 / kWidth));
        return (pairs | pairs >> (16 - kBits / 2)) & 0xff;
      };
      return narrowed(half(0), half(1));
    }
  }

  const Window window_;
  int shift_ = 0;
  int narrow_shift_ = 0;  // what is left of it to do on `values_`
  int32_t least_, most_;
  alignas(64) int16_t values_[kBlock];
};

// From the entries of a decoding table. They lack their low bits, and what escapes add. It reads up to a
// vector past the entries.
template <int kWidth>
COMET_SHARED void make_residuals(const uint16_t* entries, uint32_t low, int shift, uint32_t* residuals) {
  // The entries of kWords fields lie in the first words of a vector, and each symbol in an entry's high byte.
  Words places = {};
#pragma GCC unroll 16
  for (int k = 0; k < kWords; ++k) places[k] = k * kWidth / 8 % 2 * 16 + 8 + k * kWidth % 8;
#pragma GCC unroll 8
  for (size_t i = 0; i < kBlock; i += kWords) {
    const Words all = load<Words>(entries + i * kWidth / 8);
    Words own;
#pragma GCC unroll 16
    for (int k = 0; k < kWords; ++k) own[k] = all[k * kWidth / 16];
    const Words fields = own >> (places + uint32_t(i * kWidth % 8));
    store(residuals + i, ((fields & low_mask(kWidth)) << shift) + low);
  }
}

uint32_t count_symbols(const uint32_t* residuals, Window window, int patience, uint32_t* counts) {
  const Block block(residuals, window, patience);
  alignas(64) uint16_t symbols[kBlock];
  visit_field_width(window.width, [&](auto width) { block.make_symbols<width>(symbols); });
  for (int i = 0; i < kBlock * window.width / 8; ++i) ++counts[symbols[i]];
  uint32_t escapes = 0;
  if (block.has_escapes()) block.for_each_escape([&](int) { ++escapes; });
  return 8 * (packed_bytes(block.shift()) + sizeof(Escape) * escapes);
}

}  // namespace
}  // namespace comet::cpu

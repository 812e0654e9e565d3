// Codes to residuals and back, a tile at a time.
#pragma once

#include "lanes.h"

namespace comet::cpu {
namespace {

// Returns the last sum.
uint32_t add_left(uint32_t* codes, int count, uint32_t before) {
  Lanes carry = Lanes{} + before;
  for (int i = 0; i < count; i += kLanes) {
    const Lanes zero = {};
    Lanes sums = lanes_at(codes + i);
    sums += COMET_SHUFFLE(sums, zero, 8, 0, 1, 2, 12, 4, 5, 6);
    sums += COMET_SHUFFLE(sums, zero, 8, 9, 0, 1, 12, 13, 4, 5);
    sums += COMET_SHUFFLE(sums, zero, 8, 9, 10, 11, 3, 3, 3, 3);
    lanes_at(codes + i) = sums + carry;
    carry += COMET_SHUFFLE(sums, sums, 7, 7, 7, 7, 7, 7, 7, 7);
  }
  return carry[0];
}

// Row by row, so that a load meets a whole earlier store; the row's last few codes go one at a time.
void add_up(uint32_t* codes, int count, int lag) {
  for (int row = 0; row < count; row += lag) {
    const int end = lesser(row + lag, count);
    int i = row;
    for (; i + kLanes <= end; i += kLanes) lanes_at(codes + i) += lanes_at(codes + i - lag);
    for (; i < end; ++i) codes[i] += codes[i - lag];
  }
}

template <int kSign>
__attribute__((flatten)) void add_centres(const Header& header, const uint8_t* stream, uint64_t start,
                                          int count, uint32_t* codes) {
  for_each_span(
      reinterpret_cast<const int16_t*>(stream + header.centres_at()), header.centre_axis, start, count,
      [](int16_t centre) { return uint32_t(kSign * centre); },
      [&](int offset, int length, auto centre_at) {
        uint32_t* __restrict run = codes + offset;
#pragma GCC unroll 4
        for (int i = 0; i < length; ++i) run[i] += centre_at(i);
      });
}

// One chunk's tiles, in order. It keeps the earlier ones only if the predictor looks back.
class Prediction {
 public:
  Prediction(const Header& header, const uint8_t* stream)
      : header_(header), stream_(stream), left_(uses_left(header.predictor)), up_(uses_up(header.predictor)) {
    memset(words_ + kFront - header.lag - 1, 0, 4 * (header.lag + 1));
  }

  // Where to put the codes, or the residuals, of the tile from the value at `start`.
  uint32_t* tile(uint64_t start) { return words_ + kFront + (left_ || up_ ? start % kChunk : 0); }

  // Returns the residuals of the tile's `count` codes.
  uint32_t* subtract(uint64_t start, int count) {
    uint32_t* codes = tile(start);
    if (header_.predictor == Predictor::kChannel) add_centres<-1>(header_, stream_, start, count, codes);
    if (!left_ && !up_) return codes;
    const uint32_t* near = codes - (up_ ? header_.lag : 1);
    if (left_ && up_) {
#pragma GCC ivdep
      for (int i = 0; i < count; ++i) residuals_[i] = codes[i] - codes[i - 1] - near[i] + near[i - 1];
    } else {
#pragma GCC ivdep
      for (int i = 0; i < count; ++i) residuals_[i] = codes[i] - near[i];
    }
    return residuals_;
  }

  // In place. The residuals must fill whole blocks.
  void add(uint64_t start, int count) {
    uint32_t* codes = tile(start);
    if (header_.predictor == Predictor::kChannel) add_centres<1>(header_, stream_, start, count, codes);
    if (left_) carry_ = add_left(codes, round_up(count, kBlock), carry_);
    if (up_) add_up(codes, count, header_.lag);
  }

 private:
  static constexpr int kFront = kMaxLag + 16;  // for zeros that stand for the codes before the chunk

  const Header& header_;
  const uint8_t* stream_;
  bool left_, up_;
  uint32_t carry_ = 0;
  alignas(64) uint32_t words_[kFront + kChunk];
  alignas(64) uint32_t residuals_[kTile];
};

}  // namespace
}  // namespace comet::cpu

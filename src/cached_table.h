// Caches one tensor's predictor and Huffman table across training steps, to skip the planning.
//
// No decoded value depends on them, so a table that has gone out of date costs bytes and nothing else.
#pragma once

#include <cmath>

#include "plan.h"

namespace comet {

// `front` is a backend's stream up to its directory, on the host.
inline Receipt receipt_of(const uint8_t* front) {
  Receipt receipt = {};
  memcpy(&receipt.header, front, sizeof receipt.header);
  if (receipt.header.width) {
    memcpy(receipt.lengths, front + receipt.header.lengths_at(), sizeof receipt.lengths);
  }
  return receipt;
}

class CachedTable {
 public:
  // An empty table, or one that the job could not have chosen, leaves the job to plan for itself.
  void apply(EncodeJob& job) const {
    const Header& header = planned_.header;
    if (!uses_ || !job.allows(header.predictor) || wants_table(job) != (header.width > 0)) return;
    job.planned = true;
    job.predictors = uint8_t(1 << int(header.predictor));
    set_predictor(job.header, header.predictor);
    set_window(job.header, header.window());
    job.header.patience = header.patience;
    memcpy(job.lengths, planned_.lengths, sizeof job.lengths);
  }

  // Takes the table of a stream that planned for itself. Drops one that is old, or that no longer suits.
  void observe(const Receipt& receipt, bool used_table) {
    const double rate = rate_of(receipt.header), first = rate_of(planned_.header);
    highest_rate_ = greater(rate, lesser(kFading * highest_rate_, kMostAbove * rate));
    if (!used_table) {
      planned_ = receipt;
      uses_ = kUses;
    } else if (uses_ > 0) {
      uses_ = rate < first * kDrift && first < rate * kDrift ? uses_ - 1 : 0;
    }
  }

  // The most bytes a value that recent streams' chunks took, or 0 before the first.
  double highest_rate() const { return highest_rate_; }

  // An empty table that expects the size of this one's streams under a bound `factor` times as wide. Doubling
  // the bound saves a bit a value, or less where few are left.
  CachedTable rescaled(double factor) const {
    CachedTable table;
    if (highest_rate_ > 0) {
      table.highest_rate_ = greater(highest_rate_ - std::log2(factor) / 8, highest_rate_ / std::sqrt(factor));
    }
    return table;
  }

 private:
  static constexpr int kUses = 200;
  static constexpr double kDrift = 1.08, kFading = 0.998, kMostAbove = 1.15;

  static double rate_of(const Header& header) {
    return header.count ? double(header.size - header.chunks_at()) / double(header.count) : 0;
  }

  Receipt planned_ = {};
  int uses_ = 0;
  double highest_rate_ = 0;
};

}  // namespace comet

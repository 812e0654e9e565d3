// Looking up a table that has an entry for each channel or row: of bounds, steps or centres.
#pragma once

#include "device.cuh"

namespace comet::cuda {

// How the values of a group map to entries: all to one, each to the next, to two at most, or in any other
// way.
enum class Grouping : uint32_t { kShared, kAdjacent, kSplit, kScattered };

// Axis::entry for the positions of one chunk, by two multiplications. A chunk passes at most one multiple of
// a divisor larger than itself, so such a divisor can be replaced by kChunk, with the start moved to match.
class AxisView {
 public:
  COMET_DEVICE static AxisView of(Axis axis, uint64_t chunk) {
    AxisView view = {};
    if (axis.count > 1) {
      const uint64_t index = chunk * kChunk, run = index / axis.inner;
      view.first_ = run % axis.count;
      view.minus_count_ = 0 - axis.count;
      view.runs_ = Divider::of(index - run * axis.inner, axis.inner);
      view.wraps_ = Divider::of(view.first_, axis.count);
      view.run_length_ = Divider::narrowed(axis.inner);
      view.grouping_ = grouping_of(axis);
    }
    return view;
  }

  COMET_DEVICE Grouping grouping() const { return grouping_; }

  COMET_DEVICE uint64_t entry(int position) const {
    const uint32_t runs = runs_.quotient(uint32_t(position));
    return first_ + runs + wraps_.quotient(runs) * minus_count_;
  }

  // The same in 32-bit arithmetic, for any grouping but kScattered.
  COMET_DEVICE uint32_t narrow_entry(int position) const {
    const uint32_t runs = runs_.quotient(uint32_t(position));
    return uint32_t(first_) + runs + wraps_.quotient(runs) * uint32_t(minus_count_);
  }

  // The entries of the group at `position`. table.one(entry) gives one, and table.eight(entry) a group of
  // adjacent ones from a multiple of kGroup.
  template <class Table>
  COMET_DEVICE auto gather(const Table& table, int position) const {
    Group<decltype(table.one(0))> entries;
    if (grouping_ == Grouping::kAdjacent) {
      entries = table.eight(narrow_entry(position));
    } else if (grouping_ == Grouping::kShared) {
      const auto only = table.one(narrow_entry(position));
#pragma unroll
      for (auto& each : entries.at) each = only;
    } else if (grouping_ == Grouping::kSplit) {
      const auto first = table.one(narrow_entry(position));
      const auto last = table.one(narrow_entry(position + kGroup - 1));
      const int left = int((runs_.quotient(position) + 1) * run_length_ - runs_.twice_start / 2) - position;
#pragma unroll
      for (int k = 0; k < kGroup; ++k) entries.at[k] = k == 0 || (k < kGroup - 1 && k < left) ? first : last;
    } else {
#pragma unroll
      for (int k = 0; k < kGroup; ++k) entries.at[k] = table.one(entry(position + k));
    }
    return entries;
  }

 private:
  // (remainder + n) / divisor, for n < kChunk.
  struct Divider {
    uint32_t twice_start;
    uint32_t reciprocal;  // 2^31 / divisor, rounded up: exact for dividends under 2^18

    COMET_DEVICE static uint32_t narrowed(uint64_t divisor) {
      return uint32_t(lesser<uint64_t>(divisor, kChunk));
    }
    COMET_DEVICE static Divider of(uint64_t remainder, uint64_t divisor) {
      const uint32_t small = narrowed(divisor);
      const uint32_t start = small - uint32_t(lesser<uint64_t>(divisor - remainder, small));
      return {2 * start, divide_up(1u << 31, small)};
    }
    COMET_DEVICE uint32_t quotient(uint32_t n) const { return __umulhi(2 * n + twice_start, reciprocal); }
  };

  COMET_DEVICE static Grouping grouping_of(Axis axis) {
    if (axis.count > UINT32_MAX) return Grouping::kScattered;
    if (axis.inner % kGroup == 0) return Grouping::kShared;
    if (axis.inner > kGroup) return Grouping::kSplit;
    return axis.inner == 1 && axis.count % kGroup == 0 ? Grouping::kAdjacent : Grouping::kScattered;
  }

  uint64_t first_;
  uint64_t minus_count_;
  Divider runs_;
  Divider wraps_;
  uint32_t run_length_;
  Grouping grouping_;
};

// A section of a stream, which is aligned to 8 bytes only. Its entries are widened to a whole register.
template <class T, class Entry = T>
struct StreamTable {
  const T* entries;

  COMET_DEVICE Entry one(uint64_t entry) const { return entries[entry]; }
  COMET_DEVICE Group<Entry> eight(uint32_t entry) const {
    const auto packed = PackedGroup<T>::template load<uint2>(entries + entry);
    Group<Entry> group;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) group.at[k] = packed.get(k);
    return group;
  }
};

}  // namespace comet::cuda

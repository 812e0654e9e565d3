// Building a prefix code and its tables, with a thread for each symbol.
#pragma once

#include "collective.cuh"

namespace comet::cuda {

constexpr int kTableEntries = 1 << kMaxCodeBits;

// How many of the first kSymbols - 1 ascending `keys` are under `limit`.
COMET_DEVICE int count_under(const uint32_t* keys, uint32_t limit) {
  int count = 0;
#pragma unroll
  for (int step = kSymbols / 2; step > 0; step /= 2) count += keys[count + step - 1] < limit ? step : 0;
  return count;
}

struct LengthStorage {
  alignas(16) uint32_t keys[kSymbols];
  uint32_t leaves[kSymbols];    // the weights, ascending
  uint32_t packages[kSymbols];  // sums of pairs of `merged`, then UINT32_MAX
  uint32_t merged[2 * kSymbols];
  uint16_t places[kMaxCodeBits][kSymbols];  // of each symbol in each level's merged list
};

// The length of this thread's symbol in the best code of at most kMaxCodeBits, by package-merge (Larmore and
// Hirschberg, 1990). Weights are positive, and their sum is under 2^24. Holds barriers.
COMET_DEVICE int code_length(uint32_t weight, LengthStorage& storage) {
  const int symbol = thread_index();
  const uint32_t key = weight * kSymbols + symbol;
  storage.keys[symbol] = key;
  __syncthreads();
  int rank = 0;
#pragma unroll 1
  for (int first = 0; first < kSymbols; first += kWarp) {
    const auto others = load_wide<kWarp>(&storage.keys[first]);
#pragma unroll
    for (uint32_t other : others.at) rank += other < key;
  }
  storage.leaves[rank] = storage.merged[rank] = weight;
  storage.places[0][symbol] = uint16_t(rank);

  int packages = kSymbols / 2;
#pragma unroll 1
  for (int level = 1; level < kMaxCodeBits; ++level) {
    __syncthreads();
    const bool packs = symbol < packages;
    const uint32_t package = packs ? storage.merged[2 * symbol] + storage.merged[2 * symbol + 1] : UINT32_MAX;
    storage.packages[symbol] = package;
    __syncthreads();
    // Each item finds its own place in the merged list. A leaf goes before a package of the same weight.
    const int place = rank + count_under(storage.packages, weight);
    const int leaves = count_under(storage.leaves, package + 1) + (storage.leaves[kSymbols - 1] <= package);
    storage.merged[place] = weight;
    storage.places[level][symbol] = uint16_t(place);
    if (packs) storage.merged[symbol + leaves] = package;
    packages = (kSymbols + packages) / 2;
  }

  int length = 0, taken = 2 * kSymbols - 2;
#pragma unroll 1
  for (int level = kMaxCodeBits - 1; level >= 0; --level) {
    const bool inside = storage.places[level][symbol] < taken;
    length += inside;
    taken = 2 * (taken - __syncthreads_count(inside));
  }
  return length;
}

// A symbol's place in the canonical order, by length and then by symbol.
struct Canonical {
  int rank;
  uint32_t start;  // its code, followed by zeros up to kMaxCodeBits
};

struct CanonicalStorage {
  uint32_t sums[kThreads];  // for each length, and within it each warp
  ScanStorage scan;
};

// Every symbol has a code, of 1 to kMaxCodeBits. Holds barriers.
COMET_DEVICE Canonical canonical_place(int length, CanonicalStorage& storage) {
  // One sum counts the symbols in its low half, and their table entries in its high half.
  const uint32_t unit = kTableEntries >> length << 16 | 1;
  const int cell = length * kWarps + warp_index();
  const uint32_t peers = __match_any_sync(kAllLanes, uint32_t(length));
  const uint32_t earlier = __popc(peers & low_mask(lane_index()));
  storage.sums[thread_index()] = 0;
  __syncthreads();
  if (earlier == 0) storage.sums[cell] = __popc(peers) * unit;
  __syncthreads();
  storage.sums[thread_index()] = block_sums(storage.sums[thread_index()], storage.scan).before;
  __syncthreads();
  const uint32_t before = storage.sums[cell] + earlier * unit;
  return {int(before & 0xffff), before >> 16};
}

// The bit section is read from the lowest bit, and a code's highest bit comes first.
COMET_DEVICE uint32_t in_stream_order(uint32_t start) { return __brev(start) >> (32 - kMaxCodeBits); }

// An entry of either table has a length in its low byte. The encoder's has the code in its top bits, so that
// one funnel shift puts the code before others. The decoder's has the symbol in its second byte.
COMET_DEVICE uint32_t code_entry(uint32_t start, int length) {
  return in_stream_order(start) << (32 - length) | uint32_t(length);
}
COMET_DEVICE uint16_t symbol_entry(int symbol, int length) { return uint16_t(symbol << 8 | length); }

struct DecodeTable {
  uint16_t entries[kTableEntries];  // by the next kMaxCodeBits of the stream
};

struct DecodeTableStorage {
  CanonicalStorage canonical;
  uint32_t starts[kSymbols];  // by rank
  uint16_t entries[kSymbols];
};

// This thread's symbol's, from the stream's section.
COMET_DEVICE int own_code_length(const uint8_t* lengths) {
  return lengths[thread_index() / 2] >> thread_index() % 2 * 4 & 15;
}

// The threads' lengths describe a complete code. Ends with a barrier.
COMET_DEVICE void build_decode_table(int length, DecodeTable& table, DecodeTableStorage& storage) {
  constexpr int kShort = 8;  // bits
  static_assert(1 << kShort == kThreads);
  const Canonical place = canonical_place(length, storage.canonical);
  const uint16_t own = symbol_entry(thread_index(), length);
  storage.starts[place.rank] = place.start;
  storage.entries[place.rank] = own;
  __syncthreads();

  // A long code has few entries, which its symbol's thread writes. The others are dealt by their first bits.
  const uint16_t dealt =
      storage.entries[count_under(storage.starts + 1, in_stream_order(thread_index()) + 1)];
  if ((dealt & 0xff) <= kShort) {
#pragma unroll
    for (int first = 0; first < kTableEntries; first += kThreads)
      table.entries[first + thread_index()] = dealt;
  }
  if (length > kShort) {
#pragma unroll
    for (int k = 0; k < kTableEntries >> (kShort + 1); ++k) {
      if (k << length < kTableEntries) table.entries[in_stream_order(place.start) + (k << length)] = own;
    }
  }
  __syncthreads();
}

}  // namespace comet::cuda

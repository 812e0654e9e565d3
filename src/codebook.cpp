#include "codebook.h"

#include <algorithm>
#include <utility>

namespace comet {
namespace {

constexpr int kCodeSpace = 1 << kMaxCodeBits;

int length_of(const uint8_t* lengths, int symbol) { return lengths[symbol / 2] >> (symbol % 2 * 4) & 15; }

// Of kMaxCodeBits bits.
uint32_t reversed(uint32_t code) {
  code = (code & 0x5555) << 1 | (code >> 1 & 0x5555);
  code = (code & 0x3333) << 2 | (code >> 2 & 0x3333);
  code = (code & 0x0f0f) << 4 | (code >> 4 & 0x0f0f);
  return ((code & 0xff) << 8 | code >> 8) >> (16 - kMaxCodeBits);
}

// The symbols in canonical order: by length, and then by symbol. Every stream builds a table, so the sort
// runs over four quarters side by side, whose counters do not wait for each other.
struct CanonicalOrder {
  uint8_t symbols[kSymbols];
  int end[kMaxCodeBits + 1];  // of the symbols of each length

  explicit CanonicalOrder(const uint8_t* lengths) {
    constexpr int kQuarter = kSymbols / 4;
    int next[16][4] = {};
    const auto for_each_symbol = [&](auto visit) {
      for (int i = 0; i < kQuarter; i += 2) {
        for (int q = 0; q < 4; ++q) visit(q * kQuarter + i, next[lengths[(q * kQuarter + i) / 2] & 15][q]);
        for (int q = 0; q < 4; ++q)
          visit(q * kQuarter + i + 1, next[lengths[(q * kQuarter + i) / 2] >> 4][q]);
      }
    };
    for_each_symbol([](int, int& count) { ++count; });
    for (int length = 0, place = 0; length <= kMaxCodeBits; end[length++] = place) {
      for (int& counter : next[length]) place += std::exchange(counter, place);
    }
    for_each_symbol([&](int symbol, int& place) { symbols[place++] = uint8_t(symbol); });
  }

  // Each place's code, with its first bit lowest.
  void find_codes(uint16_t* codes) const {
    for (int length = 1, start = 0; length <= kMaxCodeBits; ++length) {
      for (int at = end[length - 1]; at < end[length]; ++at, start += kCodeSpace >> length)
        codes[at] = uint16_t(start);
    }
    for (int at = 0; at < kSymbols; ++at) codes[at] = uint16_t(reversed(codes[at]));
  }
};

// Huffman's algorithm on ascending weights. Counts the leaves at each depth, the deepest all at the limit.
void count_depths(const uint32_t* weights, int* at_depth) {
  uint32_t merged[kSymbols - 1];
  int parent[2 * kSymbols - 1];  // leaves, then merged nodes
  int leaf = 0, node = 0;
  for (int made = 0; made < kSymbols - 1; ++made) {
    merged[made] = 0;
    for (int child = 0; child < 2; ++child) {
      const bool take_leaf = leaf < kSymbols && (node == made || weights[leaf] <= merged[node]);
      merged[made] += take_leaf ? weights[leaf] : merged[node];
      parent[take_leaf ? leaf++ : kSymbols + node++] = kSymbols + made;
    }
  }
  int depth[2 * kSymbols - 1];
  depth[2 * kSymbols - 2] = 0;
  for (int i = 2 * kSymbols - 3; i >= 0; --i) depth[i] = depth[parent[i]] + 1;
  for (int i = 0; i < kSymbols; ++i) ++at_depth[std::min(depth[i], kMaxCodeBits)];
}

}  // namespace

void build_code_lengths(const uint32_t* counts, uint8_t* lengths) {
  uint32_t total = 0;
  for (int symbol = 0; symbol < kSymbols; ++symbol) total += counts[symbol];

  uint64_t ranked[kSymbols];  // count << 8 | symbol; the unseen need no sorting
  int unseen = 0, seen = kSymbols;
  for (int symbol = 0; symbol < kSymbols; ++symbol) {
    ranked[counts[symbol] ? --seen : unseen++] = uint64_t(counts[symbol]) << 8 | symbol;
  }
  std::sort(ranked + seen, ranked + kSymbols);

  // No weight is less than a longest code's share, which all but meets the limit on lengths.
  uint32_t weights[kSymbols];
  for (int i = 0; i < kSymbols; ++i) weights[i] = std::max(uint32_t(ranked[i] >> 8) * kCodeSpace, total + 1);
  int at_depth[kMaxCodeBits + 1] = {};
  count_depths(weights, at_depth);

  int excess = -kCodeSpace;
  for (int depth = 1; depth <= kMaxCodeBits; ++depth) excess += at_depth[depth] * (kCodeSpace >> depth);
  for (; excess > 0; --excess) {  // the deepest shorter code moves down, and a longest one joins it
    int depth = kMaxCodeBits - 1;
    while (at_depth[depth] == 0) --depth;
    --at_depth[depth];
    at_depth[depth + 1] += 2;
    --at_depth[kMaxCodeBits];
  }

  std::fill_n(lengths, kSymbols / 2, 0);
  int depth = kMaxCodeBits;
  for (const uint64_t key : ranked) {
    while (at_depth[depth] == 0) --depth;
    --at_depth[depth];
    const int symbol = key & 255;
    lengths[symbol / 2] |= uint8_t(depth << (symbol % 2 * 4));
  }
}

bool is_complete_code(const uint8_t* lengths) {
  int used = 0;
  for (int symbol = 0; symbol < kSymbols; ++symbol) {
    const int length = length_of(lengths, symbol);
    if (length < 1 || length > kMaxCodeBits) return false;
    used += kCodeSpace >> length;
  }
  return used == kCodeSpace;
}

void EncodeTable::build(const uint8_t* lengths) {
  const CanonicalOrder order(lengths);
  uint16_t codes[kSymbols];
  order.find_codes(codes);
  for (int bits = 1; bits <= kMaxCodeBits; ++bits) {
    for (int at = order.end[bits - 1]; at < order.end[bits]; ++at)
      entry[order.symbols[at]] = uint16_t(codes[at] << 4 | bits);
  }
}

// The table for codes of one more bit is two copies of the last, with the new codes written over them.
void DecodeTable::build(const uint8_t* lengths) {
  const CanonicalOrder order(lengths);
  uint16_t codes[kSymbols];
  order.find_codes(codes);
  entry[0] = 0;
  for (int bits = 1; bits <= kMaxCodeBits; ++bits) {
    std::copy_n(entry, 1 << (bits - 1), entry + (1 << (bits - 1)));
    for (int at = order.end[bits - 1]; at < order.end[bits]; ++at)
      entry[codes[at]] = uint16_t(order.symbols[at] << 8 | bits);
  }
}

}  // namespace comet

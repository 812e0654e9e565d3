// Unaligned access to bytes and bits on the host.
#pragma once

#include "portable.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "streams are read in place, and are little-endian");

namespace comet {

template <class T>
COMET_SHARED T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
COMET_SHARED void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// Asks for memory a little at a time. A burst of requests would stall until most had been served, and the
// Huffman loops leave the memory bus idle.
struct Prefetcher {
  uintptr_t next = 0;
  int value_size = 0;

  // Past the tensor's end it does no harm.
  template <int kValues>
  COMET_SHARED void pass() {
    const int bytes = kValues * value_size;
#pragma GCC unroll 1
    for (int at = 0; at < bytes; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(next + at), 0, 2);
    next += bytes;
  }
};

// At least 57 bits from a bit position. Reads 8 bytes.
COMET_SHARED uint64_t peek_bits(const uint8_t* bytes, uint32_t position) {
  return load<uint64_t>(bytes + position / 8) >> (position % 8);
}

// Appends bits, lowest first. Writes up to 8 bytes past the last, as zeros.
struct BitWriter {
  uint8_t* next;
  uint64_t pending = 0;
  uint32_t filled = 0;

  static constexpr int kMostBits = 63;  // that may be filled

  COMET_SHARED void put(uint64_t bits, uint32_t count) {
    pending |= bits << filled;
    filled += count;
  }
  COMET_SHARED void flush() {
    store(next, pending);
    next += filled / 8;
    pending >>= filled & 56;
    filled %= 8;
  }
  COMET_SHARED uint32_t position(const uint8_t* start) const { return uint32_t(next - start) * 8 + filled; }
};

}  // namespace comet

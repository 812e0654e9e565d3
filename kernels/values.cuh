// Reading and writing a tensor's values as a stream holds them: through its map, if `kMapped`.
#pragma once

#include "../src/job.h"
#include "tile.cuh"

namespace comet::cuda {

template <class T>
COMET_DEVICE uint64_t bits_of(T value) {
  return bit_cast<BitsOf<T>>(value);
}

template <class T>
COMET_DEVICE T from_bits(uint64_t bits) {
  return bit_cast<T>(BitsOf<T>(bits));
}

template <bool kMapped>
COMET_DEVICE uint64_t coded_bits(const EncodeJob& job, uint64_t start, int position) {
  if constexpr (kMapped) {
    uint64_t bits = 0;
    visit_map(job.mapping, start, [&](auto map) {
      const auto* values = static_cast<const typename decltype(map)::Stored*>(job.values) + start;
      bits = bits_of(map.forward(values[position], position));
    });
    return bits;
  } else {
    const int size = value_bytes(job.header.dtype);
    return load_bits(static_cast<const uint8_t*>(job.values) + start * size, position, size);
  }
}

// Of an aligned group, if the map gives four bytes a value.
COMET_DEVICE Group<uint32_t> mapped_group(const EncodeJob& job, uint64_t start, int position) {
  Group<uint32_t> coded = {};
  visit_map(job.mapping, start, [&](auto map) {
    using Stored = typename decltype(map)::Stored;
    if constexpr (sizeof(typename decltype(map)::Coded) == 4) {
      const auto values =
          PackedGroup<Stored>::load(static_cast<const Stored*>(job.values) + start + position);
#pragma unroll
      for (int k = 0; k < kGroup; ++k)
        coded.at[k] = bit_cast<uint32_t>(map.forward(values.get(k), position + k));
    }
  });
  return coded;
}

// A chunk of output.
template <bool kMapped>
struct Sink {
  const Output& output;
  uint64_t start;
  int size;       // of a value in the stream
  uint64_t kept;  // the bits to keep, in 8 bytes of values

  template <class T>
  COMET_DEVICE T* values() const {
    return static_cast<T*>(output.values) + start;
  }
  COMET_DEVICE uint8_t* bytes() const { return static_cast<uint8_t*>(output.values) + start * size; }

  COMET_DEVICE void put(int position, uint64_t bits) const {
    if constexpr (kMapped) {
      visit_map(output.mapping, start, [&](auto map) {
        using Map = decltype(map);
        values<typename Map::Stored>()[position] =
            map.inverse(from_bits<typename Map::Coded>(bits & kept), position);
      });
    } else {
      store_bits(bytes(), position, size, bits & kept);
    }
  }

  // A whole, aligned tile, if the map takes four bytes a value.
  COMET_DEVICE void put_tile(int first, Tile coded) const {
    static_assert(kMapped && kTileBlocks == 2);
#pragma unroll 1
    for (int block = 0; block < kTileBlocks; ++block) {
      put_group(group_start(first, block), coded.at[0]);
      coded.at[0] = coded.at[1];
    }
  }

 private:
  COMET_DEVICE void put_group(int position, const Group<uint32_t>& coded) const {
    visit_map(output.mapping, start, [&](auto map) {
      using Map = decltype(map);
      if constexpr (sizeof(typename Map::Coded) == 4) {
        PackedGroup<typename Map::Stored> group = {};
#pragma unroll
        for (int k = 0; k < kGroup; ++k) {
          group.put(k, map.inverse(bit_cast<typename Map::Coded>(coded.at[k]), position + k));
        }
        group.store(values<typename Map::Stored>() + position);
      }
    });
  }
};

}  // namespace comet::cuda

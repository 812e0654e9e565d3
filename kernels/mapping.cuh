// Maps a chunk on its way into a stream and out of it, and renormalises rows.
//
// Shared memory has no room for a chunk's mapped values, so each block has a chunk's worth of global memory
// to itself, its stage. It uses that again for every chunk that it takes, so the stage stays in the cache.
#pragma once

#include "../src/mapping.h"
#include "collective.cuh"

namespace comet::cuda {

constexpr int kMostStages = 512;

COMET_SHARED uint64_t stages_bytes(uint64_t count, Dtype coded) {
  return lesser<uint64_t>(divide_up<uint64_t>(count, kChunk), kMostStages) * kChunk * value_bytes(coded);
}

COMET_DEVICE uint8_t* own_stage(void* stages, int value_size) {
  return static_cast<uint8_t*>(stages) + blockIdx.x * kChunk * value_size;
}

// `values` is the whole tensor. A barrier must pass before the stage is read.
COMET_DEVICE void map_chunk(const Mapping& mapping, const void* values, uint64_t start, int count,
                            void* stage) {
  visit_map(mapping, start, [&](auto map) {
    using Map = decltype(map);
    const auto* __restrict__ from = static_cast<const typename Map::Stored*>(values) + start;
    auto* __restrict__ to = static_cast<typename Map::Coded*>(stage);
#pragma unroll 2
    for (int position = thread_index(); position < count; position += kThreads) {
      to[position] = map.forward(from[position], position);
    }
  });
}

// From the stage to the tensor, for the positions from `first` up to `end`.
COMET_DEVICE void unmap_chunk(const Mapping& mapping, const void* stage, uint64_t start, int first, int end,
                              void* values) {
  if (mapping.maps()) {
    visit_map(mapping, start, [&](auto map) {
      using Map = decltype(map);
      const auto* from = static_cast<const typename Map::Coded*>(stage);
      auto* to = static_cast<typename Map::Stored*>(values) + start;
#pragma unroll 2
      for (int position = first + thread_index(); position < end; position += kThreads) {
        to[position] = map.inverse(from[position], position);
      }
    });
  } else {
    const int size = value_bytes(mapping.dtype);
#pragma unroll 1
    for (int position = first + thread_index(); position < end; position += kThreads) {
      store_bits(static_cast<uint8_t*>(values) + start * size, position, size,
                 load_bits(stage, position, size));
    }
  }
}

// A warp takes a row.
COMET_DEVICE void renormalise(const Mapping& mapping, void* values, uint64_t first_row, uint64_t end) {
  static_assert(kRowLanes == kWarp);
  visit_float(mapping.dtype, [&](auto element) {
    using E = decltype(element);
#pragma unroll 1
    for (uint64_t number = first_row + warp_index(); number < end; number += kWarps) {
      auto* row = static_cast<typename E::Stored*>(values) + number * mapping.row;
      typename E::Real sum = 0;
#pragma unroll 4
      for (uint32_t i = lane_index(); i < mapping.row; i += kWarp) sum += E::load(row[i]);
#pragma unroll
      for (int distance = kWarp / 2; distance; distance /= 2) sum += from_partner(sum, distance);
      const uint32_t length = is_usable_sum(sum) ? mapping.row : 0;
#pragma unroll 2
      for (uint32_t i = lane_index(); i < length; i += kWarp) row[i] = E::store(E::load(row[i]) / sum);
    }
  });
}

}  // namespace comet::cuda

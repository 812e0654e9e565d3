// Maps values on their way into a stream and out of it, and renormalises rows.
#pragma once

#include "../job.h"

namespace comet::cpu {
namespace {

template <class Map>
__attribute__((flatten, noinline)) void map_as(const Map map, const typename Map::Stored* __restrict values,
                                               int count, typename Map::Coded* __restrict coded) {
  for (int i = 0; i < count; ++i) coded[i] = map.forward(values[i], i);
}

template <class Map>
__attribute__((flatten, noinline)) void unmap_as(const Map map, const typename Map::Coded* __restrict coded,
                                                 int count, typename Map::Stored* __restrict values) {
  for (int i = 0; i < count; ++i) values[i] = map.inverse(coded[i], i);
}

// Maps `count` values from `start` into `buffer`, and returns that.
__attribute__((noinline)) const void* map_values(const EncodeJob& job, uint64_t start, int count,
                                                 void* buffer) {
  visit_map(job.mapping, start, [&](auto map) {
    using Map = decltype(map);
    map_as(map, static_cast<const typename Map::Stored*>(job.values) + start, count,
           static_cast<typename Map::Coded*>(buffer));
  });
  return buffer;
}

const void* coded_values(const EncodeJob& job, uint64_t start, int count, void* buffer) {
  if (job.mapping.maps()) return map_values(job, start, count, buffer);
  return static_cast<const uint8_t*>(job.values) + start * value_bytes(job.header.dtype);
}

// Calls decode(to) for `count` values from `start`, and has them end in the tensor that starts at `values`.
template <class Decode>
void through_inverse(const Mapping& mapping, void* values, uint64_t start, int count, int size,
                     Decode decode) {
  alignas(64) uint8_t coded[kChunk * sizeof(double)];
  decode(mapping.maps() ? coded : static_cast<uint8_t*>(values) + start * size);
  if (!mapping.maps()) return;
  visit_map(mapping, start, [&](auto map) {
    using Map = decltype(map);
    unmap_as(map, reinterpret_cast<const typename Map::Coded*>(coded), count,
             static_cast<typename Map::Stored*>(values) + start);
  });
}

template <class E>
__attribute__((flatten, noinline)) void renormalise_as(typename E::Stored* row, uint32_t length) {
  typename E::Real sums[kRowLanes] = {};
  const uint32_t whole = length - length % kRowLanes;
  for (const auto* part = row; part < row + whole; part += kRowLanes) {
    for (int lane = 0; lane < kRowLanes; ++lane) sums[lane] += E::load(part[lane]);
  }
  for (uint32_t lane = 0; lane < length % kRowLanes; ++lane) sums[lane] += E::load(row[whole + lane]);
#pragma GCC unroll 8
  for (int distance = kRowLanes / 2; distance; distance /= 2) {
    for (int lane = 0; lane < distance; ++lane) sums[lane] += sums[lane + distance];
  }
  const auto sum = sums[0];
  if (!is_usable_sum(sum)) return;
  for (uint32_t i = 0; i < length; ++i) row[i] = E::store(E::load(row[i]) / sum);
}

void renormalise(const Mapping& mapping, void* values, uint64_t first_row, uint64_t end) {
  visit_float(mapping.dtype, [&](auto element) {
    using E = decltype(element);
    for (uint64_t row = first_row; row < end; ++row) {
      renormalise_as<E>(static_cast<typename E::Stored*>(values) + row * mapping.row, mapping.row);
    }
  });
}

}  // namespace
}  // namespace comet::cpu

// What the stages share. Their headers are parts of stages.cpp, and keep everything local to it.
#pragma once

#include "../bits.h"
#include "../format.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#ifdef __clang__
#define COMET_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define COMET_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Lanes{__VA_ARGS__})
#endif

namespace comet::cpu {
namespace {

// A typedef, since clang ignores the alignment in an alias and would use loads that need 32 bytes of it.
typedef uint32_t Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// A macro, since clang takes a reference that a function returns to have those 32 bytes all the same.
#define lanes_at(address) (*(Lanes*)(address))

// The widest vectors of this instruction set.
#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
typedef int16_t Shorts __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef uint64_t Longs __attribute__((vector_size(kVectorBytes)));
constexpr int kShorts = kVectorBytes / 2, kWords = kVectorBytes / 4;

// Both vectors' words, read as signed and clamped to 16 bits. No compiler finds these instructions by itself.
COMET_SHARED Shorts narrowed(Words first, Words second) {
#if defined(__AVX512BW__)
  const __m512i mixed = _mm512_packs_epi32(__m512i(first), __m512i(second));
  return Shorts(_mm512_maskz_permutexvar_epi64(0xff, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), mixed));
#elif defined(__AVX2__)
  return Shorts(_mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(first), __m256i(second)), 0xd8));
#elif defined(__SSE2__)
  return Shorts(_mm_packs_epi32(__m128i(first), __m128i(second)));
#else
  Shorts both;
  for (int i = 0; i < kShorts; ++i) {
    both[i] = int16_t(clamp<int32_t>((i < kWords ? first : second)[i % kWords], INT16_MIN, INT16_MAX));
  }
  return both;
#endif
}

// A chunk goes through all the stages a tile at a time, which stays in the first cache.
constexpr int kTile = 2048;

// A bit for each of 64 bytes that are 0 or 255.
COMET_SHARED uint64_t bits_of(const uint8_t* flags) {
  uint64_t bits = 0;
#ifdef __SSE2__
  for (int i = 0; i < 64; i += 16) bits |= uint64_t(_mm_movemask_epi8(load<__m128i>(flags + i))) << i;
#else
  for (int i = 0; i < 64; ++i) bits |= uint64_t(flags[i] & 1) << i;
#endif
  return bits;
}

// Calls visit(i) in ascending order for each i of a block at which test(i) holds, which is seldom.
template <class Test, class Visit>
COMET_SHARED void for_each_rare(Test test, Visit visit) {
  alignas(64) uint8_t flags[kBlock];
  for (int i = 0; i < kBlock; ++i) flags[i] = test(i) ? 255 : 0;
  for (int i = 0; i < kBlock; i += 64) {
    for (uint64_t set = bits_of(flags + i); set; set &= set - 1) visit(i + __builtin_ctzll(set));
  }
}

// Splits `count` values from `start` into runs that share an entry: visit(offset, length, entry).
template <class Visit>
COMET_SHARED void for_each_run(Axis axis, uint64_t start, int count, Visit visit) {
  uint64_t entry = axis.entry(start);
  uint64_t left = axis.count == 1 ? count : axis.inner - start % axis.inner;
  for (int done = 0; done < count; left = axis.inner) {
    const int length = int(lesser<uint64_t>(left, count - done));
    visit(done, length, entry);
    done += length;
    if (++entry == axis.count) entry = 0;
  }
}

constexpr int kTileSlack = 16;

// The table's entry for each of up to kTile values: in `buffer` (kTile + kTileSlack long), or in place.
template <class T>
COMET_SHARED const T* expand(const T* table, Axis axis, uint64_t start, int count, T* buffer) {
  if (axis.inner > 1 || axis.count == 1) {
    for_each_run(axis, start, count, [&](int offset, int length, uint64_t entry) {
      const T value = table[entry];
      for (T* to = buffer + offset; to < buffer + offset + length; to += kTileSlack) {
        for (int i = 0; i < kTileSlack; ++i) to[i] = value;
      }
    });
    return buffer;
  }
  uint64_t entry = start % axis.count;
  if (entry + count <= axis.count) return table + entry;
  const int period = int(lesser<uint64_t>(axis.count, count)), rest = int(axis.count - entry);
  memcpy(buffer, table + entry, rest * sizeof(T));
  memcpy(buffer + rest, table, (period - rest) * sizeof(T));
  for (int done = period; done < count; done *= 2) {
    memcpy(buffer + done, buffer, lesser(done, count - done) * sizeof(T));
  }
  return buffer;
}

// Calls visit(offset, length, at) over a tile, where at(i) is convert(the entry of value offset + i). Long
// runs convert once; short ones are expanded, so that the loop in `visit` is always long enough to vectorise.
template <class T, class Convert, class Visit>
COMET_SHARED void for_each_span(const T* table, Axis axis, uint64_t start, int count, Convert convert,
                                Visit visit) {
  if (axis.count == 1 || axis.inner >= 128) {
    for_each_run(axis, start, count, [&](int offset, int length, uint64_t entry) {
      visit(offset, length, [converted = convert(table[entry])](int) { return converted; });
    });
    return;
  }
  alignas(64) T buffer[kTile + kTileSlack];
  const T* entries = expand(table, axis, start, count, buffer);
  visit(0, count, [entries, convert](int i) { return convert(entries[i]); });
}

}  // namespace
}  // namespace comet::cpu

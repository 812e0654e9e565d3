// The thread layer: the shape of a block, its shared memory, and wide accesses.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "../src/format.h"

#define COMET_DEVICE __device__ __forceinline__

namespace comet::cuda {

constexpr int kThreads = 256;  // in a block of every kernel
constexpr int kWarp = 32;
constexpr int kWarps = kThreads / kWarp;
constexpr size_t kMaxSharedBytes = 48 << 10;  // what every card grants without being asked
static_assert(kBlocks == kWarp && kBlock == kWarp * kGroup && kSymbols == kThreads);

// The remainder changes nothing, and tells the compiler the range.
COMET_DEVICE int thread_index() { return int(threadIdx.x % kThreads); }
COMET_DEVICE int lane_index() { return thread_index() % kWarp; }
COMET_DEVICE int warp_index() { return thread_index() / kWarp; }

// A kernel keeps all its shared memory in one struct, which the emulator can then guard and poison.
extern __shared__ uint4 shared_memory[];

template <class T>
COMET_DEVICE T& shared_storage() {
  static_assert(sizeof(T) <= kMaxSharedBytes && alignof(T) <= alignof(uint4));
  return *reinterpret_cast<T*>(shared_memory);
}

COMET_DEVICE bool is_aligned(const void* pointer, unsigned bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Lives in registers as long as every index is a constant.
template <class T, int N>
struct Array {
  T at[N];
};

template <class T>
using Group = Array<T, kGroup>;

// The widest access that divides `bytes`.
template <size_t kBytes>
using Widest = std::conditional_t<kBytes % sizeof(uint4) == 0, uint4, uint2>;

// `from` is aligned as a Piece.
template <int N, class T, class Piece = Widest<N * sizeof(T)>>
COMET_DEVICE Array<T, N> load_wide(const T* from) {
  constexpr int kPieces = N * sizeof(T) / sizeof(Piece);
  Array<Piece, kPieces> pieces;
#pragma unroll
  for (int k = 0; k < kPieces; ++k) pieces.at[k] = reinterpret_cast<const Piece*>(from)[k];
  return bit_cast<Array<T, N>>(pieces);
}

template <int N, class T>
COMET_DEVICE void store_wide(T* to, const Array<T, N>& values) {
  using Piece = Widest<N * sizeof(T)>;
  constexpr int kPieces = N * sizeof(T) / sizeof(Piece);
  const auto pieces = bit_cast<Array<Piece, kPieces>>(values);
#pragma unroll
  for (int k = 0; k < kPieces; ++k) reinterpret_cast<Piece*>(to)[k] = pieces.at[k];
}

// A group as it lies in memory. Taking narrow values from words by shifts compiles far better than copying.
template <class T>
struct PackedGroup {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T), kWords = kGroup / kPerWord;

  Array<Word, kWords> words;

  template <class Piece = Widest<sizeof(words)>>
  COMET_DEVICE static PackedGroup load(const T* from) {
    return {load_wide<kWords, Word, Piece>(reinterpret_cast<const Word*>(from))};
  }
  COMET_DEVICE void store(T* to) const { store_wide(reinterpret_cast<Word*>(to), words); }

  COMET_DEVICE T get(int k) const { return bit_cast<T>(BitsOf<T>(words.at[k / kPerWord] >> shift(k))); }
  // The value's place must hold zeros.
  COMET_DEVICE void put(int k, T value) {
    words.at[k / kPerWord] |= Word(bit_cast<BitsOf<T>>(value)) << shift(k);
  }

 private:
  COMET_DEVICE static int shift(int k) { return k % kPerWord * 8 * int(sizeof(T)); }
};

// Values of a size known only at run time, for the stages that move them without reading their meaning.
COMET_DEVICE uint64_t load_bits(const void* values, int index, int size) {
  if (size == 4) return static_cast<const uint32_t*>(values)[index];
  if (size == 2) return static_cast<const uint16_t*>(values)[index];
  if (size == 8) return static_cast<const uint64_t*>(values)[index];
  return static_cast<const uint8_t*>(values)[index];
}

COMET_DEVICE void store_bits(void* values, int index, int size, uint64_t bits) {
  if (size == 4) static_cast<uint32_t*>(values)[index] = uint32_t(bits);
  if (size == 2) static_cast<uint16_t*>(values)[index] = uint16_t(bits);
  if (size == 8) static_cast<uint64_t*>(values)[index] = bits;
  if (size == 1) static_cast<uint8_t*>(values)[index] = uint8_t(bits);
}

// Eight bytes filled with a value of `size` bytes.
COMET_DEVICE uint64_t repeated(uint64_t bits, int size) {
  if (size < 2) bits |= bits << 8;
  if (size < 4) bits |= bits << 16;
  if (size < 8) bits |= bits << 32;
  return bits;
}

// The compiler must keep the result in a register. It would otherwise take it apart, or compute it again at
// every use, and the loops here are bound by their instructions.
COMET_DEVICE uint32_t opaque(uint32_t value) {
#ifdef __CUDA_ARCH__
  asm("" : "+r"(value));
#endif
  return value;
}

// A place in shared memory as the card counts it, in bytes. Arithmetic on it compiles as it is written.
using SharedAddress = uint32_t;

COMET_DEVICE SharedAddress address_of(const void* pointer) {
  return SharedAddress(__cvta_generic_to_shared(pointer));
}

template <class T>
COMET_DEVICE T* shared_at(SharedAddress address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

template <class T>
COMET_DEVICE T* opaque_shared(T* pointer) {
  return shared_at<T>(opaque(address_of(pointer)));
}

// For a pointer that has come through shared memory, and that the compiler therefore knows nothing of.
template <class T>
COMET_DEVICE T* in_global_memory(T* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// Removes the lowest set bit of a mask that has one, and returns its place.
COMET_DEVICE int take_lowest(uint32_t& mask) {
  const int place = __ffs(int(mask)) - 1;
  mask &= mask - 1;
  return place;
}

}  // namespace comet::cuda

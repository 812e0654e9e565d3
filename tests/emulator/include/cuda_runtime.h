// The part of CUDA that the kernels use, for the host compiler. What is missing here does not compile, so a
// kernel cannot come to rely on something that the emulator does not check. docs/internals/cuda.md has
// the rules.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Only an extern array can be weak, so a static __shared__ variable, which would not be shared, is refused.
#define __shared__ __attribute__((weak))

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// Launches have one dimension.
struct Coordinate {
  unsigned x;
};
extern Coordinate threadIdx, blockIdx, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorLaunchFailure,
  cudaErrorNotReady
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

// Where a barrier or a collective was called.
struct Site {
  const char* file;
  int line;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

constexpr int kWarp = 32;

// Waits for the block, and returns how many of its threads voted.
int barrier(bool vote, Site site);

// Waits for the warp, and returns what each lane brought.
const uint32_t* exchange(unsigned mask, uint32_t value, Site site);

// Waits for the warp, and orders its earlier accesses to shared memory before its later ones.
void warp_barrier(Site site);

// The lane that a shuffle of `width` reads: `wanted` if that is in the caller's own run, else the caller.
int source_lane(int wanted, int width);

// Checks an atomic operation's address. No other thread runs before the caller has finished with it.
void note_atomic(const void* address, size_t size);

cudaError_t launch(const cudaLaunchConfig_t& config, uintptr_t kernel, const std::function<void()>& thread);
cudaError_t allow_shared(uintptr_t kernel, int bytes);
char* shared_start();

inline int lane() { return int(threadIdx.x % kWarp); }

template <class T, class Update>
__attribute__((no_sanitize("address"))) T atomic(T* address, Update update) {
  note_atomic(address, sizeof(T));
  const T old = *address;
  *address = update(old);
  return old;
}

template <class Combine>
uint32_t reduce(unsigned mask, uint32_t value, Site site, Combine combine) {
  const uint32_t* lanes = exchange(mask, value, site);
  uint32_t result = 0;
  for (int k = 0; k < kWarp; ++k) result = combine(result, lanes[k], k);
  return result;
}

}  // namespace emulator

constexpr int CUDART_VERSION = 13000;
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
inline cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
constexpr unsigned cudaHostRegisterPortable = 1;
inline cudaError_t cudaHostRegister(void*, size_t, unsigned) { return cudaSuccess; }
inline cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<uintptr_t>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "parameters are copied to the device");
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters may take 4 KiB");
  return emulator::launch(*config, reinterpret_cast<uintptr_t>(kernel), [&] { kernel(arguments...); });
}

#define EMULATOR_SITE emulator::Site site = emulator::Site::here()

inline void __syncthreads(EMULATOR_SITE) { emulator::barrier(false, site); }
inline int __syncthreads_count(int vote, EMULATOR_SITE) { return emulator::barrier(vote, site); }
inline int __syncthreads_or(int vote, EMULATOR_SITE) { return emulator::barrier(vote, site) > 0; }
inline void __syncwarp(EMULATOR_SITE) { emulator::warp_barrier(site); }

inline uint32_t __shfl_sync(unsigned mask, uint32_t value, int lane, int width = 32, EMULATOR_SITE) {
  const int wanted = (emulator::lane() & -width) | (lane & (width - 1));
  return emulator::exchange(mask, value, site)[emulator::source_lane(wanted, width)];
}
inline uint32_t __shfl_up_sync(unsigned mask, uint32_t value, int distance, int width = 32, EMULATOR_SITE) {
  const int source = emulator::source_lane(emulator::lane() - distance, width);
  return emulator::exchange(mask, value, site)[source];
}
inline uint32_t __shfl_xor_sync(unsigned mask, uint32_t value, int flipped, EMULATOR_SITE) {
  const int source = emulator::source_lane(emulator::lane() ^ flipped, emulator::kWarp);
  return emulator::exchange(mask, value, site)[source];
}
inline uint32_t __reduce_add_sync(unsigned mask, uint32_t value, EMULATOR_SITE) {
  return emulator::reduce(mask, value, site, [](uint32_t a, uint32_t b, int) { return a + b; });
}
inline uint32_t __reduce_max_sync(unsigned mask, uint32_t value, EMULATOR_SITE) {
  return emulator::reduce(mask, value, site, [](uint32_t a, uint32_t b, int) { return a > b ? a : b; });
}
inline uint32_t __reduce_min_sync(unsigned mask, uint32_t value, EMULATOR_SITE) {
  return ~__reduce_max_sync(mask, ~value, site);
}
inline uint32_t __ballot_sync(unsigned mask, int vote, EMULATOR_SITE) {
  return emulator::reduce(mask, vote != 0, site, [](uint32_t a, uint32_t b, int k) { return a | b << k; });
}
inline int __any_sync(unsigned mask, int vote, EMULATOR_SITE) { return __ballot_sync(mask, vote, site) != 0; }
inline uint32_t __match_any_sync(unsigned mask, uint32_t value, EMULATOR_SITE) {
  return emulator::reduce(mask, value, site, [=](uint32_t peers, uint32_t other, int k) {
    return peers | uint32_t(other == value) << k;
  });
}

inline unsigned long long atomicAdd(unsigned long long* address, unsigned long long value) {
  return emulator::atomic(address, [=](unsigned long long old) { return old + value; });
}
inline unsigned atomicAdd(unsigned* address, unsigned value) {
  return emulator::atomic(address, [=](unsigned old) { return old + value; });
}
inline unsigned atomicOr(unsigned* address, unsigned value) {
  return emulator::atomic(address, [=](unsigned old) { return old | value; });
}
inline unsigned atomicMin(unsigned* address, unsigned value) {
  return emulator::atomic(address, [=](unsigned old) { return old < value ? old : value; });
}
inline unsigned atomicMax(unsigned* address, unsigned value) {
  return emulator::atomic(address, [=](unsigned old) { return old > value ? old : value; });
}

// Blocks run one at a time, so global memory is always in order.
inline void __threadfence() {}
inline void __threadfence_system() {}

inline size_t __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - emulator::shared_start();
}
inline void* __cvta_shared_to_generic(size_t address) { return emulator::shared_start() + address; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return unsigned(uint64_t(a) * b >> 32); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return unsigned((uint64_t(high) << 32 | low) << shift % 32 >> 32);
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return shift < 32 ? __funnelshift_l(low, high, shift) : low;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return unsigned((uint64_t(high) << 32 | low) >> shift % 32);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int k = 0; k < 32; k += 8) sum += (a >> k & 0xff) * (b >> k & 0xff);
  return sum;
}
inline unsigned __brev(unsigned x) {
  x = (x & 0x55555555u) << 1 | (x >> 1 & 0x55555555u);
  x = (x & 0x33333333u) << 2 | (x >> 2 & 0x33333333u);
  return __builtin_bswap32((x & 0x0f0f0f0fu) << 4 | (x >> 4 & 0x0f0f0f0fu));
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int k = 0; k < 4; ++k) result |= unsigned(bytes >> 8 * (selector >> 4 * k & 7) & 0xff) << 8 * k;
  return result;
}

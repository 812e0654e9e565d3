// Shared memory, and the checks on every access to it.
//
// Kernels are compiled so that AddressSanitizer checks an access by a call, and the linker's --wrap sends
// those calls here first. A race is then found from the accesses themselves, in whatever order they ran.
#include <algorithm>
#include <cstring>
#include <vector>

#include "emulator.h"

namespace emulator {
constexpr size_t kGuardBytes = 16 << 10;  // past the largest block's shared memory, where overruns land
}

namespace comet::cuda {
uint4 shared_memory[(emulator::kMaxSharedBytes + emulator::kGuardBytes) / sizeof(uint4)];
}

namespace emulator {
namespace {

using comet::cuda::shared_memory;

constexpr uint8_t kNobody = 0, kSeveral = 0xff;  // otherwise an index, plus 1
constexpr uint16_t kUnwritten = 0;

// The warp that has touched a byte since the block's last barrier, and its lane since the warp's own.
struct Toucher {
  uint8_t warp, lane;
  uint32_t warp_interval;

  bool may_race_with(Toucher now) const {
    return warp != kNobody && (warp != now.warp || (warp_interval == now.warp_interval && lane != now.lane));
  }
  void add(Toucher now) {
    if (!may_race_with(now)) {
      *this = now;
    } else {
      (warp == now.warp ? lane : warp) = kSeveral;
    }
  }
};

struct Cell {
  uint16_t interval;
  Toucher by[3];  // for each kind of Access
};

struct Load {
  size_t offset, size;
  uint8_t bytes[sizeof(uint4)];
};

std::vector<Load> loads;  // by the running thread, since it last waited
Cell cells[kMaxSharedBytes];
size_t shared_bytes;
uint16_t interval;
uint32_t warp_intervals[kMaxThreads / kWarp];

[[noreturn]] void refuse(const char* fault, size_t offset) {
  fail(std::string(fault) + " at byte " + std::to_string(offset) + " of shared memory");
}

template <Access kAccess>
void check_shared(size_t offset, size_t size) {
  if (offset + size > shared_bytes) refuse("overrun", offset);
  const unsigned warp = threadIdx.x / kWarp;
  const Toucher self = {uint8_t(warp + 1), uint8_t(lane() + 1), warp_intervals[warp]};
  for (size_t byte = offset; byte < offset + size; ++byte) {
    Cell& cell = cells[byte];
    if (cell.interval == kUnwritten && kAccess != Access::kStore) refuse("read before any write", byte);
    if (cell.interval != interval) cell = {interval, {}};
    // Loads may overlap each other, and so may atomics.
    for (Access other : {Access::kLoad, Access::kStore, Access::kAtomic}) {
      const bool conflicts = other != kAccess || other == Access::kStore;
      if (conflicts && cell.by[int(other)].may_race_with(self)) refuse("race (a barrier is missing)", byte);
    }
    cell.by[int(kAccess)].add(self);
  }
}

const uint8_t* shared_at(size_t offset) { return reinterpret_cast<const uint8_t*>(shared_memory) + offset; }

void remember_load(size_t offset, size_t size) {
  for (size_t done = 0; done < size; done += sizeof Load::bytes) {
    Load& load = loads.emplace_back(Load{offset + done, std::min(size - done, sizeof Load::bytes), {}});
    __builtin_memcpy(load.bytes, shared_at(load.offset), sizeof load.bytes);
  }
}

// Returns whether the address is in shared memory.
template <Access kAccess>
bool check(uintptr_t address, size_t size) {
  const size_t offset = address - reinterpret_cast<uintptr_t>(shared_memory);
  const bool shared = offset < sizeof shared_memory;
  if (shared) check_shared<kAccess>(offset, size);
  if (shared && kAccess == Access::kLoad) remember_load(offset, size);
  return shared;
}

}  // namespace

void reset_shared_memory(size_t bytes) {
  shared_bytes = bytes;
  loads.clear();
  interval = kUnwritten + 1;
  memset(warp_intervals, 0, sizeof warp_intervals);
  memset(shared_memory, 0xa5, bytes);
  std::fill_n(cells, bytes, Cell{kUnwritten, {}});
}

// The sanitizer does not check a store to an address that it has just checked for a load, as in `x += 1`.
// Such a store shows in the bytes that it changed.
void find_hidden_stores() {
  for (const Load& load : loads) {
    for (size_t k = 0; k < load.size; ++k) {
      if (*shared_at(load.offset + k) != load.bytes[k]) check_shared<Access::kStore>(load.offset + k, 1);
    }
  }
  loads.clear();
}

void pass_barrier() {
  if (++interval != kUnwritten) return;
  for (Cell& cell : cells) cell.interval = std::min<uint16_t>(cell.interval, kUnwritten + 1);
  interval = kUnwritten + 2;
}

void pass_warp_barrier() { ++warp_intervals[threadIdx.x / kWarp]; }

char* shared_start() { return reinterpret_cast<char*>(shared_memory); }

#define EMULATOR_WRAP(name, access, size)                      \
  extern "C" void __real_##name(uintptr_t address);            \
  extern "C" void __wrap_##name(uintptr_t address) {           \
    if (!check<access>(address, size)) __real_##name(address); \
  }
#define EMULATOR_WRAP_SIZES(name, access)                               \
  EMULATOR_WRAP(name##1, access, 1)                                     \
  EMULATOR_WRAP(name##2, access, 2)                                     \
  EMULATOR_WRAP(name##4, access, 4)                                     \
  EMULATOR_WRAP(name##8, access, 8)                                     \
  EMULATOR_WRAP(name##16, access, 16)                                   \
  extern "C" void __real_##name##N(uintptr_t address, size_t size);     \
  extern "C" void __wrap_##name##N(uintptr_t address, size_t size) {    \
    if (!check<access>(address, size)) __real_##name##N(address, size); \
  }

EMULATOR_WRAP_SIZES(__asan_load, Access::kLoad)
EMULATOR_WRAP_SIZES(__asan_store, Access::kStore)

void note_atomic(const void* pointer, size_t size) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (!check<Access::kAtomic>(address, size)) __real___asan_storeN(address, size);
}

}  // namespace emulator

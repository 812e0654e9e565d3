// The runtime's calls: devices, launches and errors. A launch has finished when it returns.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

constexpr int kDevices = 2;

thread_local int current_device = 0;
thread_local std::string last_fault;

struct Launches {
  uint64_t count;
  uint64_t device, stream;  // of the latest
};
thread_local Launches launches;
std::mutex mutex;                        // for these two, and for the one block that runs
std::set<uintptr_t> kernels;             // that have been launched
std::map<uintptr_t, size_t> allowances;  // of shared memory, for the kernels that have asked

int setting(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

bool is_device(int device) { return device >= 0 && device < kDevices; }

int most_shared_bytes() {
  return std::min<int>(setting("COMET_EMULATOR_SHARED_KIB", 227) << 10, kMaxSharedBytes);
}

bool is_allowed(const cudaLaunchConfig_t& config, uintptr_t kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  return grid.x >= 1 && grid.x <= INT32_MAX && grid.y == 1 && grid.z == 1 && block.x >= 1 &&
         block.x <= kMaxThreads && block.y == 1 && block.z == 1 &&
         config.dynamicSmemBytes <= std::max(kDefaultSharedBytes, allowances[kernel]);
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, uintptr_t kernel, const std::function<void()>& thread) {
  const std::lock_guard lock(mutex);
  if (!is_allowed(config, kernel)) return cudaErrorInvalidConfiguration;
  launches = {launches.count + 1, uint64_t(current_device), reinterpret_cast<uintptr_t>(config.stream)};
  kernels.insert(kernel);
  static std::minstd_rand random(setting("COMET_EMULATOR_SEED", 1));
  std::vector<unsigned> order(gridDim.x = config.gridDim.x);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (unsigned block : order) {
    blockIdx.x = block;
    reset_shared_memory(config.dynamicSmemBytes);
    const std::string fault = run_block(int(config.blockDim.x), thread, random);
    if (!fault.empty()) {
      last_fault = "the emulator stopped block " + std::to_string(block) + ": " + fault;
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

cudaError_t allow_shared(uintptr_t kernel, int bytes) {
  if (bytes > most_shared_bytes()) return cudaErrorInvalidConfiguration;
  const std::lock_guard lock(mutex);
  allowances[kernel] = bytes;
  return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

// With one multiprocessor, a tensor of a few chunks is decoded in parts, and one of 17 has more than its
// warps.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const bool is_count = attribute == cudaDevAttrMultiProcessorCount;
  *value = is_count ? setting("COMET_EMULATOR_MULTIPROCESSORS", 1) : most_shared_bytes();
  return is_device(device) ? cudaSuccess : cudaErrorInvalidDevice;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return last_fault.c_str();
  }
}

// For the tests, through ctypes. `state` receives the calling thread's count of launches, the device and the
// stream of the latest, and the current device.
extern "C" __attribute__((visibility("default"))) void emulator_state(uint64_t* state) {
  for (uint64_t field : {launches.count, launches.device, launches.stream, uint64_t(current_device)}) {
    *state++ = field;
  }
}

// For the tests too: how many different kernels have run since the last call.
extern "C" __attribute__((visibility("default"))) int emulator_take_kernels() {
  const int count = int(kernels.size());
  kernels.clear();
  return count;
}

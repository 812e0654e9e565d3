// The host's side of a launch, and the launcher of each kernel.
#pragma once

#include <stdexcept>
#include <string>

#include "workspace.cuh"

namespace comet::cuda {

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(error));
}

// Enqueues a kernel on the current device.
template <class... Parameters, class... Arguments>
void enqueue(const char* action, void (*kernel)(Parameters...), uint64_t blocks, int shared_bytes,
             Target target, const Arguments&... arguments) {
  static_assert(kMaxValues / kChunk <= INT32_MAX, "a grid has room for a block a chunk");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(target.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), action);
}

// For a kernel whose shared memory is a Storage.
template <class Storage, class Kernel, class... Arguments>
void launch(const char* action, Kernel kernel, uint64_t blocks, Target target,
            const Arguments&... arguments) {
  enqueue(action, kernel, blocks, sizeof(Storage), target, arguments...);
}

// The blocks of the encoder or the decoder that a card holds at once. They take all its shared memory.
struct Residency {
  uint64_t blocks;
  int shared_bytes;  // of each

  explicit Residency(Target target) {
    constexpr int kEnoughForTwo = 128 << 10, kReserved = 1 << 10;  // CUDA keeps that much for each block
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, target.device), "read the device's limits");
      return value;
    };
    const int most = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    blocks = attribute(cudaDevAttrMultiProcessorCount) * (most > kEnoughForTwo ? 2 : 1);
    shared_bytes = most > kEnoughForTwo ? (most - kReserved) / 2 : most;
  }
};

// For a kernel whose last parameter is the size of its shared memory.
template <class Kernel, class... Arguments>
void launch_with_arenas(const char* action, Kernel kernel, uint64_t blocks, Residency card, Target target,
                        const Arguments&... arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_bytes), action);
  enqueue(action, kernel, blocks, card.shared_bytes, target, arguments..., card.shared_bytes);
}

void launch_survey(const EncodeJob& job, Workspace* workspace, Target target);
void launch_plan(const EncodeJob& job, Workspace* workspace, Target target);
void launch_encode(const EncodeJob& job, Workspace* workspace, Target target);
void launch_encode_mapped(const EncodeJob& job, Workspace* workspace, Target target);
void launch_round_trip(const EncodeJob& job, const Workspace* workspace, const Output& output, Target target);

void launch_decode(const DecodeJob& job, Target target);
void launch_decode_mapped(const DecodeJob& job, Target target);
void launch_renormalise(const Output& output, uint64_t count, Target target);

void launch_measure(const ConfidenceJob& job, Target target);
void launch_measure(const DeviationJob& job, Target target);
void launch_measure(const AttentionJob& job, Target target);
void launch_measure(const LinesJob& job, Target target);

}  // namespace comet::cuda

// The host's side of a launch, and the launcher of each kernel.
#pragma once

#include <stdexcept>
#include <string>

#include "mapping.cuh"
#include "workspace.cuh"

namespace comet::cuda {

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(error));
}

// Enqueues a kernel whose shared memory is a Storage, on the current device.
template <class Storage, class... Parameters, class... Arguments>
void launch(const char* action, void (*kernel)(Parameters...), uint64_t blocks, Target target,
            const Arguments&... arguments) {
  static_assert(kMaxValues / kChunk <= INT32_MAX, "a grid has room for a block a chunk");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = sizeof(Storage);
  config.stream = reinterpret_cast<cudaStream_t>(target.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), action);
}

inline uint64_t multiprocessors(Target target) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, target.device),
        "count the device's multiprocessors");
  return count;
}

// One for each chunk, unless each needs a stage: then as many as the card holds.
inline uint64_t blocks_to_encode(const EncodeJob& job, Target target) {
  if (!job.mapping.maps()) return job.header.chunks();
  return lesser(job.header.chunks(), lesser<uint64_t>(2 * multiprocessors(target), kMostStages));
}

void launch_survey(const EncodeJob& job, Workspace* workspace, Target target);
void launch_plan(const EncodeJob& job, Workspace* workspace, Target target);
void launch_encode(const EncodeJob& job, Workspace* workspace, Target target);
void launch_encode_mapped(const EncodeJob& job, Workspace* workspace, void* stages, Target target);
void launch_round_trip(const EncodeJob& job, const Workspace* workspace, void* stages, const Output& output,
                       Target target);

void launch_decode(const DecodeJob& job, Target target);
void launch_decode_mapped(const DecodeJob& job, void* stages, Target target);

void launch_measure(const ConfidenceJob& job, Target target);
void launch_measure(const DeviationJob& job, Target target);
void launch_measure(const AttentionJob& job, Target target);
void launch_measure(const LinesJob& job, Target target);
void launch_measure(const GapJob& job, Target target);

}  // namespace comet::cuda

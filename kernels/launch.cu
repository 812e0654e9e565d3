#include <thread>

#include "launch.h"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

// Makes a device current, and then restores the caller's.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "find the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "select the tensor's device");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  // A destructor cannot throw, and the caller's next CUDA call reports a device that has been lost.
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

uint64_t grids_end(const Header& header) {
  return sizeof(Workspace) + header.step_axis.count * 4 * step_bytes(header.dtype);
}

// A round trip has no stream, so the header and the steps that the survey writes follow the grids.
uint64_t stages_at(const Header& header) {
  return grids_end(header) + round_up<uint64_t>(header.centres_at(), 16);
}

void* stages_in(void* workspace, const Header& header) {
  return static_cast<uint8_t*>(workspace) + stages_at(header);
}

}  // namespace

uint64_t workspace_bytes(const EncodeJob& job) {
  return stages_at(job.header) + (job.mapping.maps() ? workspace_bytes(job.mapping, job.header.count) : 0);
}

uint64_t workspace_bytes(const Mapping& mapping, uint64_t count) {
  return stages_bytes(count, mapping.maps() ? mapping.coded() : mapping.dtype);
}

void encode(const EncodeJob& job, void* workspace, Target target) {
  const DeviceGuard guard(target.device);
  launch_survey(job, static_cast<Workspace*>(workspace), target);
  if (!job.planned) launch_plan(job, static_cast<Workspace*>(workspace), target);
  if (job.header.count == 0) return;
  if (job.mapping.maps()) {
    launch_encode_mapped(job, static_cast<Workspace*>(workspace), stages_in(workspace, job.header), target);
  } else {
    launch_encode(job, static_cast<Workspace*>(workspace), target);
  }
}

void round_trip(const EncodeJob& job, void* workspace, const Output& output, Target target) {
  if (job.header.count == 0) return;
  const DeviceGuard guard(target.device);
  EncodeJob bare = without_coding(job);
  bare.stream = static_cast<uint8_t*>(workspace) + grids_end(job.header);
  launch_survey(bare, static_cast<Workspace*>(workspace), target);
  launch_round_trip(bare, static_cast<Workspace*>(workspace), stages_in(workspace, job.header), output,
                    target);
}

// Watching the receipt needs no event. Asking the stream meanwhile notices a kernel that has failed.
void wait_for(const Receipt* receipt, Target target) {
  const DeviceGuard guard(target.device);
  const auto has_arrived = [=] { return __atomic_load_n(&receipt->header.size, __ATOMIC_ACQUIRE) != 0; };
  while (!has_arrived()) {
    const cudaError_t state = cudaStreamQuery(reinterpret_cast<cudaStream_t>(target.stream));
    if (state != cudaErrorNotReady) {
      check(state, "finish compressing a tensor");
      if (!has_arrived()) throw std::runtime_error("the GPU finished a stream, and its size never arrived");
    }
    std::this_thread::yield();
  }
}

void decode(const DecodeJob& job, void* workspace, Target target) {
  if (job.count == 0) return;
  const DeviceGuard guard(target.device);
  if (job.output.mapping.maps() || job.output.mapping.row) {
    launch_decode_mapped(job, workspace, target);
  } else {
    launch_decode(job, target);
  }
}

template <class Job>
void measure(const Job& job, Target target) {
  const DeviceGuard guard(target.device);
  launch_measure(job, target);
}
template void measure(const DeviationJob&, Target);
template void measure(const AttentionJob&, Target);
template void measure(const ConfidenceJob&, Target);
template void measure(const LinesJob&, Target);
template void measure(const GapJob&, Target);

std::pair<int, int> versions() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "read the driver's version");
  return {CUDART_VERSION, driver};
}

std::string unavailable_reason() {
  int devices = 0;
  const cudaError_t error = cudaGetDeviceCount(&devices);
  if (error != cudaSuccess) return cudaGetErrorString(error);
  return devices > 0 ? "" : "no CUDA device is visible";
}

}  // namespace comet::cuda

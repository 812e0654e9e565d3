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
  return sizeof(Workspace) + 3 * Grids<float>::stride_for(header) * step_bytes(header.dtype);
}

}  // namespace

// A round trip has no stream, so the header and the steps that the survey writes follow the grids.
uint64_t workspace_bytes(const EncodeJob& job) {
  return grids_end(job.header) + round_up<uint64_t>(job.header.centres_at(), 16);
}

void encode(const EncodeJob& job, void* workspace, Target target) {
  const DeviceGuard guard(target.device);
  launch_survey(job, static_cast<Workspace*>(workspace), target);
  if (!job.planned) launch_plan(job, static_cast<Workspace*>(workspace), target);
  if (job.header.count == 0) return;
  (job.mapping.maps() ? launch_encode_mapped : launch_encode)(job, static_cast<Workspace*>(workspace),
                                                              target);
}

void round_trip(const EncodeJob& job, void* workspace, const Output& output, Target target) {
  if (job.header.count == 0) return;
  const DeviceGuard guard(target.device);
  EncodeJob bare = without_coding(job);
  bare.stream = static_cast<uint8_t*>(workspace) + grids_end(job.header);
  launch_survey(bare, static_cast<Workspace*>(workspace), target);
  launch_round_trip(bare, static_cast<Workspace*>(workspace), output, target);
  if (output.mapping.row) launch_renormalise(output, job.header.count, target);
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

bool pin(void* address, uint64_t bytes, int device) {
  const DeviceGuard guard(device);
  if (cudaHostRegister(address, bytes, cudaHostRegisterPortable) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

void unpin(void* address, int device) {
  const DeviceGuard guard(device);
  check(cudaHostUnregister(address), "unpin host memory");
}

void decode(const DecodeJob& job, Target target) {
  if (job.count == 0) return;
  const DeviceGuard guard(target.device);
  (job.output.mapping.maps() ? launch_decode_mapped : launch_decode)(job, target);
  if (job.output.mapping.row) launch_renormalise(job.output, job.count, target);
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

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

}  // namespace

uint64_t workspace_bytes(const Header& header) {
  return sizeof(Workspace) + header.step_axis.count * 4 * step_bytes(header.dtype);
}

void encode(const EncodeJob& job, void* workspace, Target target) {
  const DeviceGuard guard(target.device);
  launch_survey(job, static_cast<Workspace*>(workspace), target);
  if (!job.planned) launch_plan(job, static_cast<Workspace*>(workspace), target);
  if (job.header.count > 0) launch_encode(job, static_cast<Workspace*>(workspace), target);
}

void decode(const DecodeJob& job, Target target) {
  if (job.count == 0) return;
  const DeviceGuard guard(target.device);
  launch_decode(job, target);
}

template <class Job>
void measure(const Job& job, Target target) {
  const DeviceGuard guard(target.device);
  launch_measure(job, target);
}
template void measure(const DeviationJob&, Target);
template void measure(const AttentionJob&, Target);
template void measure(const AffineJob&, Target);

std::string unavailable_reason() {
  int devices = 0;
  const cudaError_t error = cudaGetDeviceCount(&devices);
  if (error != cudaSuccess) return cudaGetErrorString(error);
  return devices > 0 ? "" : "no CUDA device is visible";
}

}  // namespace comet::cuda

// The CUDA backend as the host sees it. Calls enqueue kernels and return: none allocates, and one waits.
// A failure throws std::runtime_error with CUDA's own description.
#pragma once

#include <string>
#include <utility>

#include "../src/affine.h"
#include "../src/confidence.h"
#include "../src/prepared_job.h"

namespace comet::cuda {

struct Target {
  int device;
  uintptr_t stream;  // a cudaStream_t
};

// Of the scratch that encode() and round_trip() need; a multiple of 16.
uint64_t workspace_bytes(const EncodeJob& job);

// `workspace` is 16-byte aligned. The stream's size is its header's first field once the kernels have run.
void encode(const EncodeJob& job, void* workspace, Target target);

// Writes what decoding the job's stream would give, and no stream. The output may be the job's values, and
// its map is the job's or none.
void round_trip(const EncodeJob& job, void* workspace, const Output& output, Target target);

// Returns once the receipt has arrived. Its size was 0 when its job was enqueued on the target.
void wait_for(const Receipt* receipt, Target target);

void decode(const DecodeJob& job, Target target);

// A DeviationJob, an AttentionJob, a ConfidenceJob or a LinesJob.
template <class Job>
void measure(const Job& job, Target target);

// Pins host memory for every device, and returns false if the system refuses. torch's own binding would leave
// that error behind, for its next kernel launch to raise.
bool pin(void* address, uint64_t bytes, int device);
void unpin(void* address, int device);

// Why no kernel can run here, such as a missing driver; empty if one can.
std::string unavailable_reason();

// Of the CUDA that built this, and the latest that the driver supports, as 13000 for 13.0. 0 without a
// driver.
std::pair<int, int> versions();

}  // namespace comet::cuda

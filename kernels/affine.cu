// The kernels that find a norm's lines, and that open and close the gaps at its activation's thresholds.
#include "runtime.cuh"

namespace comet::cuda {
namespace {

struct Storage {};

__global__ void __launch_bounds__(kThreads, 2) lines_kernel(const LinesJob job) {
  const uint64_t entry = uint64_t(blockIdx.x) * kThreads + thread_index();
  if (entry >= job.entries) return;
  visit_float(job.dtype, [&](auto element) { job.set_line<typename decltype(element)::Real>(entry); });
}

// An entry's gaps take longer to find than to use. So a thread's places lie `stride` values apart, which is
// a whole number of passes through the table, and all have one entry. At each it takes `width` values.
struct Walk {
  static constexpr int kPlaces = 16;

  uint64_t stride;
  int width;

  explicit Walk(const GapJob& job) {
    const auto addresses = uintptr_t(job.values) | uintptr_t(job.sides) | uintptr_t(job.results);
    const uint64_t inner = job.axis.count == 1 ? kGroup : job.axis.inner;
    const bool is_wide = (inner | job.count) % kGroup == 0 && addresses % sizeof(uint4) == 0;
    width = is_wide && job.dtype != Dtype::kFloat64 ? kGroup : 1;
    stride = round_up<uint64_t>(divide_up<uint64_t>(job.count, kPlaces), inner * job.axis.count);
  }
};

// Results may be the values, so the compiler would not move a load before an earlier store by itself.
template <int kAtOnce, class Piece, class Map>
COMET_DEVICE void map_places(const GapJob& job, uint64_t first, uint64_t stride, uint64_t end, Map map) {
#pragma unroll 1
  for (; first < end; first += kAtOnce * stride) {
    Array<Piece, kAtOnce> values = {}, sides = {};
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (first + k * stride >= end) break;
      values.at[k] = static_cast<const Piece*>(job.values)[first + k * stride];
      sides.at[k] = static_cast<const Piece*>(job.sides)[first + k * stride];
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (first + k * stride >= end) break;
      static_cast<Piece*>(job.results)[first + k * stride] = map(values.at[k], sides.at[k]);
    }
  }
}

template <class T>
struct alignas(16) AlignedGroup : PackedGroup<T> {};

__global__ void __launch_bounds__(kThreads, 3) gaps_kernel(const GapJob job, const Walk walk) {
  const uint64_t thread = uint64_t(blockIdx.x) * kThreads + thread_index();
  if (thread * walk.width >= walk.stride) return;
  const uint64_t entry = job.axis.entry(thread * walk.width);
  visit_gap_map(job, [&](auto element, auto kind) {
    using Stored = typename decltype(element)::Stored;
    const Gaps<decltype(element)> gaps(job, entry);
    const auto map = [&](Stored value, Stored side) {
      return gaps.template map<decltype(kind)::value>(value, side);
    };
    if (walk.width == 1) return map_places<4, Stored>(job, thread, walk.stride, job.count, map);
    if constexpr (sizeof(Stored) <= 4) {
      using Piece = AlignedGroup<Stored>;
      map_places<1, Piece>(job, thread, walk.stride / kGroup, job.count / kGroup,
                           [&](Piece values, Piece sides) {
                             Piece results = {};
#pragma unroll
                             for (int k = 0; k < kGroup; ++k)
                               results.put(k, map(values.get(k), sides.get(k)));
                             return results;
                           });
    }
  });
}

}  // namespace

void launch_measure(const LinesJob& job, Target target) {
  const uint64_t blocks = divide_up<uint64_t>(job.entries, kThreads);
  launch<Storage>("launch the lines kernel", lines_kernel, blocks, target, job);
}

void launch_measure(const GapJob& job, Target target) {
  const Walk walk(job);
  const uint64_t blocks = divide_up<uint64_t>(walk.stride / walk.width, kThreads);
  launch<Storage>("launch the gaps kernel", gaps_kernel, blocks, target, job, walk);
}

}  // namespace comet::cuda

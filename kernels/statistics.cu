// The kernels that find the units of a saved tensor's bound.
#include "rows.cuh"
#include "runtime.cuh"

namespace comet::cuda {
namespace {

static_assert(kSliceRows == kThreads);

struct Storage {
  double cells[kWarps][kWarp];
};

// The sum over each run of kWidth lanes.
template <int kWidth, class Real>
COMET_DEVICE Real over_lanes(Real value) {
#pragma unroll
  for (int distance = 1; distance < kWidth; distance *= 2) value += from_partner(value, distance);
  return value;
}

// The first thread gets the total of every thread's moments. Holds barriers.
template <class Real>
COMET_DEVICE Moments<Real> over_block(Moments<Real> moments, Storage& storage) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    moments.add({from_partner(moments.squares, distance), from_partner(moments.common, distance),
                 from_partner(moments.longest, distance)});
  }
  if (lane_index() == 0) {
    double* own = storage.cells[warp_index()];
    own[0] = moments.squares, own[1] = moments.common, own[2] = moments.longest;
  }
  __syncthreads();
  if (thread_index() == 0) {
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const double* other = storage.cells[warp];
      moments.add({Real(other[0]), Real(other[1]), Real(other[2])});
    }
  }
  __syncthreads();
  return moments;
}

template <class E, class Real = typename E::Real>
COMET_DEVICE Real sampled_deviation(const Matrices& x, uint64_t matrix, const Stretches& stretches) {
  const auto* values = x.row<E>(matrix, 0);
  const Real pivot = E::load(values[stretches.offset(x, 0)]);
  Real sum = 0, squares = 0;
#pragma unroll 1
  for (uint32_t stretch = 0; stretch < stretches.count; ++stretch) {
    const auto* from = values + stretches.offset(x, stretch);
    for_each_in_row<E>(from, stretches.length, x.columns.stride, lane_index(), kWarp, [&](Real value) {
      sum += value - pivot;
      squares += (value - pivot) * (value - pivot);
    });
  }
  sum = over_lanes<kWarp>(sum);
  return deviation(sum, over_lanes<kWarp>(squares), stretches);
}

// The matrices that a warp takes. A known deviation is work for one lane, and a sampled one for all.
COMET_SHARED int matrices_a_warp(const DeviationJob& job) {
  return job.spread.known == Known::kNothing ? 1 : kWarp;
}

__global__ void __launch_bounds__(kThreads, 3)
    deviations_kernel(const DeviationJob job, const Stretches stretches) {
  const uint64_t first = (uint64_t(blockIdx.x) * kWarps + warp_index()) * matrices_a_warp(job);
  const uint64_t matrix = first + lane_index();
  const bool is_own = lane_index() < matrices_a_warp(job) && matrix < job.x.count();
  visit_float(job.dtype, [&](auto element) {
    using E = decltype(element);
    using Real = typename E::Real;
    Real unit = is_own ? job.spread.deviation<Real>(matrix) : 0;
#pragma unroll 1
    for (uint32_t unknown = lanes_where(unit < 0); unknown;) {
      const int lane = take_lowest(unknown);
      const Real sampled = sampled_deviation<E>(job.x, first + lane, stretches);
      if (lane_index() == lane) unit = sampled;
    }
    if (is_own) static_cast<Real*>(job.results)[matrix] = usable_unit(unit);
  });
}

// First along the rows, where eight threads share each, since a head has 64 or 128 features. Then down the
// columns, where a warp takes every eighth row.
template <class E, class Real = typename E::Real>
COMET_DEVICE Moments<Real> slice_moments(const Matrices& x, const Slice<E> slice, Storage& storage) {
  constexpr int kTeam = 8;
  Moments<Real> moments = {};
#pragma unroll 2
  for (int row = thread_index() / kTeam; row < kSliceRows; row += kThreads / kTeam) {
    Real squares = 0;
    if (row < slice.rows) {
      for_each_in_row<E>(slice.values + row * x.rows.stride, x.columns.size, x.columns.stride,
                         thread_index() % kTeam, kTeam, [&](Real value) { squares += value * value; });
    }
    moments.add({squares, 0, over_lanes<kTeam>(squares)});
  }
#pragma unroll 1
  for (uint64_t first = 0; first < x.columns.size; first += kWarp) {
    const uint64_t column = first + lane_index();
    const int rows = column < x.columns.size ? slice.rows : 0;
    const auto* values = slice.values + column * x.columns.stride;
    Real sum = 0;
    for_each_in_row<E>(values, rows, x.rows.stride, warp_index(), kWarps, [&](Real value) { sum += value; });
    storage.cells[warp_index()][lane_index()] = sum;
    __syncthreads();
    if (warp_index() == 0) {
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) sum += Real(storage.cells[warp][lane_index()]);
      moments.common += sum * sum / Real(slice.rows);
    }
    __syncthreads();
  }
  return over_block(moments, storage);
}

// A block takes a slice.
__global__ void __launch_bounds__(kThreads, 3) moments_kernel(const AttentionJob job) {
  uint64_t slice = blockIdx.x;
  const Matrices x = job.operand_of(slice);
  visit_float(job.dtype, [&](auto element) {
    using E = decltype(element);
    const auto moments = slice_moments(x, Slice<E>(x, slice), shared_storage<Storage>());
    if (thread_index() == 0) job.moments<typename E::Real>()[blockIdx.x] = moments;
  });
}

// Moves `next` past the operand's slices.
template <class Real>
COMET_DEVICE Moments<Real> total(const Matrices& x, const Moments<Real>*& next) {
  const uint64_t count = slices(x);
  Moments<Real> moments = {};
#pragma unroll 4
  for (uint64_t slice = thread_index(); slice < count; slice += kThreads) moments.add(next[slice]);
  next += count;
  return over_block(moments, shared_storage<Storage>());
}

template <class Real>
COMET_DEVICE void find_attention_units(const AttentionJob& job) {
  const Moments<Real>* next = job.moments<Real>();
  const Moments<Real> q = total(job.q, next);
  const Moments<Real> k = total(job.k, next);
  const Moments<Real> v = total(job.v, next);
  if (thread_index() == 0) job.set_units(q, k, v);
}

__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const AttentionJob job) {
  if (job.dtype == Dtype::kFloat64) {
    find_attention_units<double>(job);
  } else {
    find_attention_units<float>(job);
  }
}

}  // namespace

void launch_measure(const DeviationJob& job, Target target) {
  launch<Storage>("launch the deviations kernel", deviations_kernel,
                  divide_up<uint64_t>(job.x.count(), kWarps * matrices_a_warp(job)), target, job,
                  Stretches(job.x));
}

void launch_measure(const AttentionJob& job, Target target) {
  launch<Storage>("launch the moments kernel", moments_kernel, job.all_slices(), target, job);
  launch<Storage>("launch the attention kernel", attention_kernel, 1, target, job);
}

}  // namespace comet::cuda

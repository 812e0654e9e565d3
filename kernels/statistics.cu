// The kernels that find the units of a saved tensor's bound.
#include "runtime.cuh"

namespace comet::cuda {
namespace {

static_assert(kSliceRows == kThreads);

struct Storage {
  double cells[kWarps][kWarp];
};

template <class Real>
COMET_DEVICE Real over_warp(Real value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) value += from_partner(value, distance);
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
#pragma unroll 8
    for (uint32_t i = lane_index(); i < stretches.length; i += kWarp) {
      const Real value = E::load(from[i * x.columns.stride]) - pivot;
      sum += value;
      squares += value * value;
    }
  }
  sum = over_warp(sum);
  return deviation(sum, over_warp(squares), stretches);
}

// The matrices that a warp takes. A known deviation is work for one lane, and a sampled one for all.
COMET_SHARED int matrices_a_warp(const DeviationJob& job) {
  return job.spread.known == Known::kNothing ? 1 : kWarp;
}

__global__ void __launch_bounds__(kThreads, 2)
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

// Each warp takes every eighth row, first along the rows and then down the columns.
template <class E, class Real = typename E::Real>
COMET_DEVICE Moments<Real> slice_moments(const Matrices& x, const Slice<E> slice, Storage& storage) {
  Moments<Real> moments = {};
#pragma unroll 1
  for (int row = warp_index(); row < slice.rows; row += kWarps) {
    Real squares = 0;
#pragma unroll 4
    for (uint64_t column = lane_index(); column < x.columns.size; column += kWarp) {
      const Real value = E::load(slice.values[row * x.rows.stride + column * x.columns.stride]);
      squares += value * value;
    }
    moments.add({squares, 0, over_warp(squares)});
  }
#pragma unroll 1
  for (uint64_t first = 0; first < x.columns.size; first += kWarp) {
    const uint64_t column = first + lane_index();
    const int rows = column < x.columns.size ? slice.rows : 0;
    Real sum = 0;
#pragma unroll 8
    for (int row = warp_index(); row < rows; row += kWarps) {
      sum += E::load(slice.values[row * x.rows.stride + column * x.columns.stride]);
    }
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
__global__ void __launch_bounds__(kThreads, 2) moments_kernel(const AttentionJob job) {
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
                  divide_up<uint64_t>(job.x.count(), kWarps * matrices_a_warp(job)), target, job, Stretches(job.x));
}

void launch_measure(const AttentionJob& job, Target target) {
  launch<Storage>("launch the moments kernel", moments_kernel, job.all_slices(), target, job);
  launch<Storage>("launch the attention kernel", attention_kernel, 1, target, job);
}

}  // namespace comet::cuda

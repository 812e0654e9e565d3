// The encoder's first kernel: the spacing, a sample of codes, each bound's grid, and the channels' centres.
//
// Codes depend on the spacing and blocks cannot wait for each other, so every block finds it for itself.
// The first blocks then fill the sample, and the others the tables.
#include "runtime.cuh"
#include "values.cuh"

namespace comet::cuda {
namespace {

constexpr int kCodesPerThread = 4;  // of the sample; they are adjacent, and so cost one trip to memory
constexpr int kGridsPerThread = 4;
constexpr int kMostTableBlocks = 256;
constexpr int kMostCentreSamples = 32;
static_assert(kSurveyGroups == kThreads && kExponentBins == kThreads);

struct Storage {
  uint32_t histogram[kExponentBins];
  uint32_t below[kExponentBins];
  double pivots[kSurveyGroups];
  double mapped[kSurveyGroups][kSurveyGroup];
  ScanStorage scan;
  Bulk bulk;
  int32_t sums[kWarps][kWarp];
  int32_t counts[kWarps][kWarp];
  CanonicalStorage canonical;
};

template <class Real>
COMET_DEVICE Real bound_entry(const EncodeJob& job, uint64_t entry) {
  return job.bounds ? static_cast<const Real*>(job.bounds)[entry] : Real(1);
}

// Of the group of values from `start`. All its loads are in flight at once.
template <class Real>
COMET_DEVICE Array<Real, kSurveyGroup> bound_entries(const EncodeJob& job, uint64_t start) {
  const Axis axis = job.header.step_axis;
  uint64_t entry = 0, within = 0;
  if (axis.count > 1) {
    entry = axis.entry(start);
    within = start % axis.inner;
  }
  Array<Real, kSurveyGroup> entries;
#pragma unroll
  for (Real& each : entries.at) {
    each = bound_entry<Real>(job, entry);
    if (++within == axis.inner) {
      within = 0;
      entry = entry + 1 < axis.count ? entry + 1 : 0;
    }
  }
  return entries;
}

// A thread takes a group. Holds barriers.
template <class E>
COMET_DEVICE void fill_histogram(const EncodeJob& job, Storage& storage) {
  using Real = typename E::Real;
  const uint64_t count = job.header.count, start = survey_start(thread_index(), count);
  const int length = start < count ? int(lesser<uint64_t>(count - start, kSurveyGroup)) : 0;
  const auto* values = static_cast<const typename E::Stored*>(job.values) + (length ? start : 0);
  if (std::is_same_v<typename E::Stored, Real> && job.mapping.maps()) {
    void* mapped = storage.mapped[thread_index()];
#pragma unroll 1
    for (int k = 0; k < length; ++k) store_bits(mapped, k, sizeof(Real), coded_bits<true>(job, start, k));
    values = static_cast<const typename E::Stored*>(mapped);
  }
  Array<Real, kSurveyGroup> group;  // a zero is not counted
#pragma unroll
  for (int k = 0; k < kSurveyGroup; ++k) group.at[k] = E::load(k < length ? values[k] : 0);
  const auto bounds = bound_entries<Real>(job, start);
  storage.histogram[thread_index()] = 0;
  storage.pivots[thread_index()] = group.at[0];
  __syncthreads();

  const Real pivot = Real(storage.pivots[survey_pivot(thread_index(), greater(survey_groups(count), 1u))]);
#pragma unroll
  for (int k = 0; k < kSurveyGroup; ++k) {
    const int bin = exponent_bin(group.at[k], pivot, bounds.at[k], job);
    if (bin >= 0) atomicAdd(&storage.histogram[bin], 1u);
  }
  __syncthreads();
}

// A thread takes a bin. Holds barriers.
COMET_DEVICE Bulk find_bulk(Storage& storage) {
  const int bin = thread_index();
  const uint32_t values = storage.histogram[bin];
  const auto [below, total] = block_sums(values, storage.scan);
  storage.below[bin] = below;
  if (bin == 0) storage.bulk = {total, 0, 0, 0};
  __syncthreads();
  const bool is_apart = values && Bulk::is_apart(below, storage.below[greater(bin - Bulk::kGap, 0)], total);
  if (is_apart) atomicMin(&storage.bulk.count, below);
  __syncthreads();
  Bulk bulk = {storage.bulk.count, 0, 0, 0};
  if (values && below + values == bulk.count) storage.bulk.top = bin;
  if (bulk.leaves_enough(below) && !bulk.leaves_enough(below + values)) storage.bulk.high = bin;
  __syncthreads();
  bulk.top = storage.bulk.top;
  const uint32_t sum = warp_sum(bulk.term(bin, values));
  if (lane_index() == 0) atomicAdd(&storage.bulk.sum, sum);
  __syncthreads();
  return storage.bulk;
}

COMET_DEVICE Spacing find_spacing(const EncodeJob& job, Storage& storage) {
  Spacing spacing = {};
  if (job.header.mode != Mode::kGate && job.header.mode != Mode::kInteger) {
    visit_float(job.header.dtype, [&](auto element) {
      fill_histogram<decltype(element)>(job, storage);
      spacing = settle_spacing<decltype(element)>(job, find_bulk(storage));
    });
  }
  return spacing;
}

// The stream gets the steps, with their padding, and the workspace the whole grids.
COMET_DEVICE void write_grids(const EncodeJob& job, Spacing spacing, int block, int blocks,
                              Workspace& workspace) {
  const uint64_t entries = job.header.step_axis.count;
#pragma unroll 1
  for (uint64_t entry = block * kThreads + thread_index(); entry < entries; entry += blocks * kThreads) {
    visit_quantizer(job.header, [&](auto quantizer) {
      using Q = decltype(quantizer);
      using Real = typename Q::Real;
      const auto grid = Q::grid(bound_entry<Real>(job, entry), spacing);
      Real* steps = reinterpret_cast<Real*>(job.stream + job.header.steps_at());
      workspace.grids<Real>(job.header).set(entry, grid);
      steps[entry] = grid.step;
      if (entry + 1 == entries && !is_aligned(steps + entries, 8)) steps[entries] = 0;
    });
  }
}

COMET_DEVICE int32_t code_at(const EncodeJob& job, Spacing spacing, uint64_t index) {
  const int32_t dither = Dither(job.header.seed).at(index);
  const uint64_t entry = job.header.step_axis.entry(index);
  const uint64_t bits =
      job.mapping.maps() ? coded_bits<true>(job, index, 0) : coded_bits<false>(job, index, 0);
  return visit_quantizer(job.header, [&](auto quantizer) {
    using Q = decltype(quantizer);
    const auto grid = Q::grid(bound_entry<typename Q::Real>(job, entry), spacing);
    return code_of(quantizer, from_bits<typename Q::Stored>(bits), grid, dither);
  });
}

COMET_DEVICE void fill_sample(const EncodeJob& job, Spacing spacing, Workspace& workspace) {
  const Sample sample(job);
  const int item = (blockIdx.x * kThreads + thread_index()) * kCodesPerThread, size = sample.blocks * kBlock;
  if (item < sample.rows * size) {
    const int row = item >= size, first = item - row * size;
    const uint64_t start = sample.start(first / kBlock) + first % kBlock;
#pragma unroll 1
    for (int k = 0; k < kCodesPerThread; ++k) {
      const int offset = k - row * int(job.header.lag);
      int32_t code = 0;
      if (int(start % kChunk) + offset >= 0) {
        code = code_at(job, spacing, start + offset);
      }
      workspace.sample[row][first + k] = code == kOutlier ? 0 : uint32_t(code);
    }
  }
}

// A lane takes a channel, and the warps share its samples. All channels are sampled at the same places, so
// that a warp's loads are adjacent when the channels are.
COMET_DEVICE void find_centres(const EncodeJob& job, Spacing spacing, int block, int blocks,
                               Storage& storage) {
  const Axis axis = job.header.centre_axis;
  const uint64_t count = job.header.count;
  const uint64_t places = count ? divide_up(count, axis.inner * axis.count) * axis.inner : 0;
  const uint32_t picks = uint32_t(lesser<uint64_t>(places, kMostCentreSamples));
  int16_t* centres = reinterpret_cast<int16_t*>(job.stream + job.header.centres_at());
#pragma unroll 1
  for (uint64_t first = uint64_t(block) * kWarp; first < axis.count; first += uint64_t(blocks) * kWarp) {
    const uint64_t channel = first + lane_index();
    int32_t sum = 0, counted = 0;
#pragma unroll 1
    for (uint32_t pick = warp_index(); pick < picks && channel < axis.count; pick += kWarps) {
      const uint64_t place = sample_place(pick, picks, places), outer = place / axis.inner;
      const uint64_t index = place + (outer * (axis.count - 1) + channel) * axis.inner;
      const int32_t code = index < count ? code_at(job, spacing, index) : kOutlier;
      sum += code == kOutlier ? 0 : clamp<int32_t>(code, INT16_MIN, INT16_MAX);
      counted += code != kOutlier;
    }
    storage.sums[warp_index()][lane_index()] = sum;
    storage.counts[warp_index()][lane_index()] = counted;
    __syncthreads();
    // Channels past the last have no samples, and so write the section's padding as zeros.
    if (warp_index() == 0 && channel < round_up<uint64_t>(axis.count, 8 / sizeof(int16_t))) {
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) {
        sum += storage.sums[warp][lane_index()];
        counted += storage.counts[warp][lane_index()];
      }
      centres[channel] = int16_t(nearest_integer(float(sum) / float(greater(counted, 1))));
    }
    __syncthreads();
  }
}

// For a planned job, in the place of the plan kernel. It needs no spacing, so a block of its own does it.
COMET_DEVICE void write_plan(const EncodeJob& job, Workspace& workspace, Storage& storage) {
  if (thread_index() == 0) {
    workspace.set_header(job.header, job.stream);
  }
  if (job.header.width) {
    workspace.set_code(own_code_length(job.lengths), job.stream + job.header.lengths_at(), storage.canonical);
  }
}

// The `first_blocks` write the plan if the job has one, and else fill the sample.
__global__ void __launch_bounds__(kThreads, 2)
    survey_kernel(const EncodeJob job, Workspace* workspace, int first_blocks) {
  Storage& storage = shared_storage<Storage>();
  const int block = int(blockIdx.x) - first_blocks, blocks = int(gridDim.x) - first_blocks;
  if (block < 0 && job.planned) {
    write_plan(job, *workspace, storage);
  } else {
    const Spacing spacing = find_spacing(job, storage);
    if (block < 0) {
      fill_sample(job, spacing, *workspace);
    } else {
      if (block == 0 && thread_index() == 0) {
        workspace->set_spacing(job, spacing);
      }
      write_grids(job, spacing, block, blocks, *workspace);
      if (job.allows(Predictor::kChannel)) {
        find_centres(job, spacing, block, blocks, storage);
      }
    }
  }
}

}  // namespace

void launch_survey(const EncodeJob& job, Workspace* workspace, Target target) {
  const Sample sample(job);
  const int sample_blocks = divide_up(sample.rows * sample.blocks * kBlock, kThreads * kCodesPerThread);
  const uint64_t channels = job.allows(Predictor::kChannel) ? job.header.centre_axis.count : 0;
  const uint64_t wanted =
      greater(divide_up<uint64_t>(channels, kWarp),
              divide_up<uint64_t>(job.header.step_axis.count, kThreads * kGridsPerThread));
  const uint64_t table_blocks = lesser<uint64_t>(wanted, kMostTableBlocks);
  const int first_blocks = job.planned ? 1 : sample_blocks;
  launch<Storage>("launch the survey kernel", survey_kernel, first_blocks + table_blocks, target, job,
                  workspace, first_blocks);
}

}  // namespace comet::cuda

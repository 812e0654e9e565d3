// The encoder's second kernel, a single block. From the survey's sample it chooses the predictor and the
// window, builds the Huffman code, and writes the header. A planned job does without it.

#include "axis.cuh"
#include "runtime.cuh"
#include "symbols.cuh"

namespace comet::cuda {
namespace {

constexpr int kCounted = kThreads / kBlocks;  // groups of a block: enough to tell predictors apart
constexpr float kBitUnits = 64;      // bits are summed as integers, so that their order does not matter
constexpr uint32_t kSeenWeight = 4;  // of a symbol in the sample, against 1 for each symbol that may yet come
static_assert(kResidualBins == kThreads);

struct Storage {
  Header header;
  uint32_t histograms[kPredictors][kResidualBins];
  uint32_t bits[kPredictors];
  uint32_t below[kResidualBins + 1];
  uint32_t symbols[4][kSymbols];  // for each width
  uint32_t coded[4], uncoded[4];
  ScanStorage scan;
  LengthStorage lengths;
  CanonicalStorage canonical;
};

// The residuals of a group of the sample.
COMET_DEVICE Group<uint32_t> sampled_residuals(const EncodeJob& job, const Workspace& workspace,
                                               Predictor predictor, int block, int group) {
  const Sample sample(job);
  const int first = block * kBlock + group * kGroup;
  const int left = first - (group > 0);  // a block's first code is taken to equal the one before
  auto run = load_wide<kGroup>(&workspace.sample[0][first]);
  uint32_t before = workspace.sample[0][left];
  if (uses_up(predictor)) {
    const auto above = load_wide<kGroup>(&workspace.sample[1][first]);
    before -= workspace.sample[1][left];
#pragma unroll
    for (int k = 0; k < kGroup; ++k) run.at[k] -= above.at[k];
  }
  if (uses_left(predictor)) {
#pragma unroll
    for (int k = kGroup - 1; k > 0; --k) run.at[k] -= run.at[k - 1];
    run.at[0] -= before;
  }
  if (predictor == Predictor::kChannel) {
    const auto* centres = reinterpret_cast<const int16_t*>(job.stream + job.header.centres_at());
    const uint64_t start = sample.start(block) + first % kBlock;
    const AxisView view = AxisView::of(job.header.centre_axis, start / kChunk);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) run.at[k] -= uint32_t(centres[view.entry(int(start % kChunk) + k)]);
  }
  return run;
}

// Adds a number from each thread to `total`.
COMET_DEVICE void add_up(uint32_t number, uint32_t& total) {
  const uint32_t sum = warp_sum(number);
  if (lane_index() == 0) atomicAdd(&total, sum);
}

// In bits a value, once the predictor has been tried.
COMET_DEVICE float entropy(const EncodeJob& job, const Storage& storage, int predictor) {
  return float(storage.bits[predictor]) / (kBitUnits * float(Sample(job).blocks * kCounted * kGroup));
}

COMET_DEVICE Predictor choose_predictor(const EncodeJob& job, const Workspace& workspace, Storage& storage) {
  const int blocks = Sample(job).blocks;
  Predictor best = Predictor(__ffs(job.predictors) - 1);
  if (blocks > 0) {
    float least = infinity<float>();
#pragma unroll 1
    for (uint32_t rest = job.predictors; rest;) {
      const int p = take_lowest(rest);
      uint32_t* histogram = storage.histograms[p];
      if (const int block = thread_index() / kCounted; block < blocks) {
        const int group = thread_index() % kCounted * (kWarp / kCounted);
        const auto residuals = sampled_residuals(job, workspace, Predictor(p), block, group);
#pragma unroll
        for (uint32_t residual : residuals.at) atomicAdd(&histogram[residual_bin(int32_t(residual))], 1u);
      }
      __syncthreads();
      const float bits = bin_bits(thread_index(), histogram[thread_index()], blocks * kCounted * kGroup);
      add_up(uint32_t(kBitUnits * bits), storage.bits[p]);
      __syncthreads();
      const float cost = entropy(job, storage, p) + predictor_cost(Predictor(p), job.header);
      best = cost < least ? Predictor(p) : best;
      least = lesser(cost, least);
    }
  }
  return best;
}

// A warp takes every eighth block of the sample.
using Share = Array<Group<uint32_t>, kBlocks / kWarps>;

// Counts the sample's symbols in one window. Ends with a barrier.
COMET_DEVICE Trial try_window(const Share& share, int blocks, Window window, int patience, Storage& storage) {
  const int slot = bit_width(window.width) - 1;
  const ShiftChoice choice = ShiftChoice::of(window, patience);
  uint32_t* counts = storage.symbols[slot];
  uint32_t uncoded = 0;
#pragma unroll
  for (int k = 0; k < kBlocks / kWarps; ++k) {
    if (k * kWarps + warp_index() >= blocks) break;
    Group<uint32_t> group = share.at[k];
#pragma unroll
    for (uint32_t& residual : group.at) residual -= window.origin;
    const int shift = choice.best(Extremes::of(group));
#pragma unroll
    for (uint32_t& residual : group.at) {
      const uint32_t field = uint32_t(int32_t(residual) >> shift) + window.bias;
      uncoded += shift + (field >> window.width ? 8 * sizeof(Escape) : 0);
      residual = field & low_mask(window.width);
    }
    visit_field_width(window.width, [&](auto width) {
#pragma unroll
      for (uint32_t* count : entries_of<decltype(width)::value>(group, 0, counts).at) atomicAdd(count, 1u);
    });
  }
  add_up(uncoded, storage.uncoded[slot]);
  __syncthreads();
  const float bits = symbol_bits(counts[thread_index()], blocks * kBlock * window.width / 8);
  add_up(uint32_t(kBitUnits * bits), storage.coded[slot]);
  __syncthreads();
  return {window.width, float(storage.coded[slot]) / kBitUnits, float(storage.uncoded[slot])};
}

// Returns the count of this thread's symbol. Ends with a barrier, after which the window is in
// storage.header.
COMET_DEVICE uint32_t choose_window(const EncodeJob& job, Predictor predictor, const Workspace& workspace,
                                    Storage& storage) {
  const Sums sums = block_sums(storage.histograms[int(predictor)][thread_index()], storage.scan);
  storage.below[thread_index()] = sums.before;
  if (thread_index() == 0) storage.below[kResidualBins] = sums.total;
  __syncthreads();
  const Spread spread(storage.below);
  const int blocks = Sample(job).blocks;
  Share share;
#pragma unroll
  for (int k = 0; k < kBlocks / kWarps; ++k) {
    const int block = lesser(k * kWarps + warp_index(), blocks - 1);
    share.at[k] = sampled_residuals(job, workspace, predictor, block, lane_index());
  }
  Trial best = {0, infinity<float>(), 0};
#pragma unroll 1
  for (int width = narrowest_width(entropy(job, storage, int(predictor))); width > 0;) {
    const Trial trial = try_window(share, blocks, spread.window(width), spread.patience(), storage);
    if (trial.cost() < best.cost()) best = trial;
    width = trial.is_last() ? 0 : 2 * width;
  }
  if (thread_index() == 0) {
    set_window(storage.header, spread.window(best.width));
    storage.header.patience = uint8_t(spread.patience());
  }
  __syncthreads();
  return storage.symbols[bit_width(best.width) - 1][thread_index()];
}

COMET_DEVICE void build_code(const EncodeJob& job, Predictor predictor, Workspace& workspace,
                             Storage& storage) {
  const uint32_t count = choose_window(job, predictor, workspace, storage);

  // The barriers above also put every read of unwanted centres before the lengths that overwrite them.
  const int length = code_length(kSeenWeight * count + 1, storage.lengths);
  workspace.set_code(length, job.stream + storage.header.lengths_at(), storage.canonical);
}

__global__ void __launch_bounds__(kThreads, 1) plan_kernel(const EncodeJob job, Workspace* workspace) {
  Storage& storage = shared_storage<Storage>();
#pragma unroll
  for (auto& histogram : storage.histograms) histogram[thread_index()] = 0;
#pragma unroll
  for (auto& counts : storage.symbols) counts[thread_index()] = 0;
  if (thread_index() < kPredictors) storage.bits[thread_index()] = 0;
  if (thread_index() < 4) storage.coded[thread_index()] = storage.uncoded[thread_index()] = 0;
  __syncthreads();

  const Predictor predictor = choose_predictor(job, *workspace, storage);
  if (thread_index() == 0) {
    Header& header = storage.header = job.header;
    set_predictor(header, predictor);
    set_window(header, {});
  }
  if (wants_table(job)) {
    build_code(job, predictor, *workspace, storage);
  }
  if (thread_index() == 0) {
    workspace->set_header(storage.header, job.stream);
  }
}

}  // namespace

void launch_plan(const EncodeJob& job, Workspace* workspace, Target target) {
  launch<Storage>("launch the plan kernel", plan_kernel, 1, target, job, workspace);
}

}  // namespace comet::cuda

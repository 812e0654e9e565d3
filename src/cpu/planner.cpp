#include "planner.h"

#include <algorithm>
#include <array>
#include <vector>

#include "../bits.h"
#include "../plan.h"
#include "../survey.h"

namespace comet::cpu {
namespace {

void prefetch(const EncodeJob& job, uint64_t index) {
  const int size = value_bytes(job.mapping.maps() ? job.mapping.dtype : job.header.dtype);
  __builtin_prefetch(static_cast<const uint8_t*>(job.values) + index * size);
}

template <class Real>
Real bound_entry(const EncodeJob& job, uint64_t index) {
  return job.bounds ? static_cast<const Real*>(job.bounds)[job.header.step_axis.entry(index)] : 1;
}

// A channel's centre is the code of the mean of a few short runs of its values.
template <class Q>
void write_centres(const Q& quantizer, const Encoder& encoder, const Stages& stages) {
  using Real = typename Q::Real;
  const EncodeJob& job = encoder.job;
  const Axis axis = job.header.centre_axis;
  auto* centres = reinterpret_cast<int16_t*>(job.stream + job.header.centres_at());
  std::fill_n(centres, round_up<uint64_t>(axis.count, 4), 0);
  if constexpr (Q::kBounded) {
    using E = typename Q::Element;
    const uint64_t run = std::min<uint64_t>(axis.inner, 4), runs_in_inner = axis.inner / run;
    const uint64_t runs = job.header.count / (axis.inner * axis.count) * runs_in_inner;
    const auto picks = uint32_t(std::min(runs, std::clamp<uint64_t>(runs / 16, 8, 32)));
    std::vector<Real> sums(axis.count);
    Real mean_entry = 0;
    typename Q::Stored mapped[kBlock];
    const auto read = [&](uint64_t start, uint64_t count) {
      return job.mapping.maps()
                 ? static_cast<const typename Q::Stored*>(stages.coded_values(job, start, int(count), mapped))
                 : static_cast<const typename Q::Stored*>(job.values) + start;
    };
    for (uint32_t pick = 0; pick < picks; ++pick) {
      const uint64_t place = sample_place(pick, picks, runs);
      const uint64_t start = place / runs_in_inner * axis.inner * axis.count + place % runs_in_inner * run;
      mean_entry += bound_entry<Real>(job, start) / Real(picks);
      for (uint64_t first = 0; axis.inner == 1 && first < axis.count; first += kBlock) {
        const uint64_t count = std::min<uint64_t>(kBlock, axis.count - first);
        const auto* values = read(start + first, count);
        for (uint64_t c = 0; c < count; ++c) sums[first + c] += E::load(values[c]);
      }
      for (uint64_t c = 0; axis.inner > 1 && c < axis.count; ++c) {
        const auto* values = read(start + c * axis.inner, run);
        for (uint64_t i = 0; i < run; ++i) sums[c] += E::load(values[i]);
      }
    }
    const bool own_bounds =
        job.header.step_axis.inner == axis.inner && job.header.step_axis.count == axis.count;
    auto grid = Q::grid(job.bounds ? mean_entry : 1, encoder.spacing);
    for (uint64_t c = 0; c < axis.count; ++c) {
      if (own_bounds) grid = Q::grid(bound_entry<Real>(job, c * axis.inner), encoder.spacing);
      const Real mean = clamp<Real>(sums[c] / Real(picks * run), -E::kMax, E::kMax);
      const int32_t code = code_of(quantizer, E::store(mean), grid, 0);
      centres[c] = int16_t(code == kOutlier ? 0 : clamp<int32_t>(code, INT16_MIN, INT16_MAX));
    }
  }
}

// Up to a block of adjacent values, as codes and as each predictor's residuals.
class Run {
 public:
  Run(const Encoder& encoder, const Stages& stages, uint64_t start, int count, bool up)
      : job_(encoder.job), start_(start), count_(count) {
    const auto quantize = [&](uint64_t from, uint32_t* codes) {
      if (stages.quantize(encoder, from, count, reinterpret_cast<int32_t*>(codes))) {
        std::replace(codes, codes + count, uint32_t(kOutlier), 0u);
      }
    };
    quantize(start, codes_);
    if (up && start % kChunk >= job_.header.lag) {
      quantize(start - job_.header.lag, above_);
    } else if (up) {
      std::fill_n(above_, count, 0);
    }
  }

  void predict(Predictor predictor, uint32_t* __restrict residuals) const {
    const int count = count_;
    if (predictor == Predictor::kChannel) return subtract_centres(residuals);
    uint32_t down[kBlock];
    for (int i = 0; uses_up(predictor) && i < count; ++i) down[i] = codes_[i] - above_[i];
    const uint32_t* from = uses_up(predictor) ? down : codes_;
    if (uses_left(predictor)) {
      for (int i = 1; i < count; ++i) residuals[i] = from[i] - from[i - 1];
      residuals[0] = residuals[count - 1];  // the first is unknown, and another stands in for it
    } else {
      std::copy_n(from, count, residuals);
    }
  }

 private:
  void subtract_centres(uint32_t* __restrict residuals) const {
    const Axis axis = job_.header.centre_axis;
    const auto* centres = reinterpret_cast<const int16_t*>(job_.stream + job_.header.centres_at());
    uint64_t entry = axis.entry(start_), within = start_ % axis.inner;
    for (int i = 0; i < count_; ++i) {
      residuals[i] = codes_[i] - uint32_t(centres[entry]);
      if (++within < axis.inner) continue;
      within = 0;
      if (++entry == axis.count) entry = 0;
    }
  }

  const EncodeJob& job_;
  const uint64_t start_;
  const int count_;
  uint32_t codes_[kBlock], above_[kBlock];
};

// Calls visit(run) for runs of `length` values: a 64th of the tensor, but from `fewest` to `most` runs.
template <class Visit>
void for_each_sampled_run(const Encoder& encoder, const Stages& stages, int length, uint64_t fewest,
                          uint64_t most, bool up, Visit visit) {
  const EncodeJob& job = encoder.job;
  const uint64_t whole = job.header.count / length;
  const auto runs = uint32_t(std::min(whole, std::clamp(whole / 64, fewest, most)));
  std::vector<uint64_t> starts(runs);
  for (uint32_t run = 0; run < runs; ++run) starts[run] = sample_place(run, runs, whole) * length;
  constexpr uint32_t kAhead = 4;
  for (uint32_t run = 0; run < runs + kAhead; ++run) {
    for (int i = 0; run < runs && i < length; i += 16) {
      prefetch(job, starts[run] + i);
      if (up && starts[run] >= job.header.lag) prefetch(job, starts[run] + i - job.header.lag);
    }
    if (run >= kAhead) visit(Run(encoder, stages, starts[run - kAhead], length, up));
  }
}

class Histogram {
 public:
  // `count` is even, and at most a block.
  void add(const uint32_t* residuals, int count) {
    int bins[kBlock];
    for (int i = 0; i < count; ++i) bins[i] = residual_bin(int32_t(residuals[i]));
    for (int i = 0; i < count; i += 2) ++counts_[bins[i]][0], ++counts_[bins[i + 1]][1];
    total_ += count;
  }

  // In bits a value.
  float entropy() const {
    float bits = 0;
    for (int bin = 0; bin < kResidualBins; ++bin) bits += bin_bits(bin, count(bin), total_);
    return bits / float(std::max(total_, 1u));
  }

  Spread spread() const {
    uint32_t below[kResidualBins + 1] = {};
    for (int bin = 0; bin < kResidualBins; ++bin) below[bin + 1] = below[bin] + count(bin);
    return Spread(below);
  }

 private:
  uint32_t count(int bin) const { return counts_[bin][0] + counts_[bin][1]; }

  uint32_t counts_[kResidualBins][2] = {};  // two, so that equal neighbours do not wait for each other
  uint32_t total_ = 0;
};

// Many short runs tell the predictors apart, and show where the residuals lie.
Predictor choose_predictor(const Encoder& encoder, const Stages& stages, Histogram* histograms) {
  constexpr int kRun = 32;
  const EncodeJob& job = encoder.job;
  const bool up = may_look_up(job);
  const uint64_t fewest = std::clamp<uint64_t>(job.header.count / 256, 8, 32);
  for_each_sampled_run(encoder, stages, kRun, fewest, job.header.count >> 21 ? 192 : 64, up,
                       [&](const Run& run) {
                         for (int index = 0; index < kPredictors; ++index) {
                           if (!job.allows(Predictor(index))) continue;
                           uint32_t residuals[kRun];
                           run.predict(Predictor(index), residuals);
                           histograms[index].add(residuals, kRun);
                         }
                       });
  Predictor best = Predictor::kNone;
  float least = infinity<float>();
  for (int index = 0; index < kPredictors; ++index) {
    if (!job.allows(Predictor(index))) continue;
    const float bits = histograms[index].entropy() + predictor_cost(Predictor(index), job.header);
    if (bits < least) best = Predictor(index), least = bits;
  }
  return best;
}

// Whole blocks are sampled, since each has a shift of its own.
void build_code(Encoder& encoder, const Stages& stages, const Histogram& histogram) {
  Header& header = encoder.job.header;
  constexpr int kMostBlocks = 96;
  std::vector<uint32_t> sample;
  sample.reserve(kMostBlocks * kBlock);
  for_each_sampled_run(encoder, stages, kBlock, 16, kMostBlocks, uses_up(header.predictor),
                       [&](const Run& run) {
                         sample.resize(sample.size() + kBlock);
                         run.predict(header.predictor, &sample[sample.size() - kBlock]);
                       });

  const Spread spread = histogram.spread();
  header.patience = uint8_t(spread.patience());
  std::array<uint32_t, kSymbols> best_counts;
  float least = infinity<float>();
  for (int width = narrowest_width(histogram.entropy());; width *= 2) {
    std::array<uint32_t, kSymbols> counts = {};
    Trial trial = {width, 0, 0};
    for (size_t at = 0; at < sample.size(); at += kBlock) {
      trial.uncoded +=
          stages.count_symbols(&sample[at], spread.window(width), header.patience, counts.data());
    }
    for (const uint32_t count : counts) trial.coded += symbol_bits(count, sample.size() * width / 8);
    if (trial.cost() < least) {
      least = trial.cost();
      best_counts = counts;
      set_window(header, spread.window(width));
    }
    if (trial.is_last()) break;
  }
  build_code_lengths(best_counts.data(), encoder.job.stream + header.lengths_at());
}

}  // namespace

void plan(Encoder& encoder, const Stages& stages) {
  EncodeJob& job = encoder.job;
  Header& header = job.header;
  encoder.spacing = {};
  visit_quantizer(header, [&](auto quantizer) {
    using Q = decltype(quantizer);
    if constexpr (Q::kBounded) {
      encoder.spacing = stages.survey(job);
      header.low = encoder.spacing.unit;
    }
    if (job.allows(Predictor::kChannel)) write_centres(quantizer, encoder, stages);
  });
  stages.write_steps(encoder);

  if (job.planned) {
    if (header.width) std::copy_n(job.lengths, sizeof job.lengths, job.stream + header.lengths_at());
  } else if (!wants_table(job) && !has_choice(job)) {
    set_predictor(header, Predictor(bit_width(job.predictors) - 1));
  } else {
    Histogram histograms[kPredictors];
    set_predictor(header, choose_predictor(encoder, stages, histograms));
    if (wants_table(job)) build_code(encoder, stages, histograms[int(header.predictor)]);
  }
  if (header.width) encoder.table.build(job.stream + header.lengths_at());
  header.size = header.chunks_at();
  store(job.stream, header);
}

}  // namespace comet::cpu

#include "backend.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "../bits.h"
#include "planner.h"

namespace comet::cpu {
namespace {

const std::vector<const Stages*>& usable_stages() {
  static const std::vector<const Stages*> stages = [] {
    std::vector<const Stages*> found = {&kBaseline};
#ifdef COMET_X86_TARGETS
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return found;
    found.push_back(&kAvx2);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&kAvx512);
    }
#endif
    return found;
  }();
  return stages;
}

// torch.set_flush_denormal and some libraries change the thread's arithmetic, which would break the bound.
#ifdef __x86_64__
class IeeeArithmetic {
 public:
  // Only SSE's control word matters here, and it is much quicker to set than the whole environment.
  IeeeArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~IeeeArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
};
#else
class IeeeArithmetic {
 public:
  IeeeArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~IeeeArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};
#endif

// OpenMP's workers do not survive a fork, and a parallel region in the child would wait for them forever.
std::atomic<bool> forked{false};
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Threads come from the OpenMP pool that torch has loaded; a second pool would fight its spinning workers.
template <class Work>
void for_each_chunk(uint64_t chunks, int threads, Work work) {
  constexpr uint64_t kBatch = 4;  // adjacent chunks, so that a thread's prefetching pays
  std::atomic<uint64_t> next{0};
  const auto drain = [&] {
    for (uint64_t first; (first = next.fetch_add(kBatch)) < chunks;) {
      for (uint64_t chunk = first; chunk < std::min(first + kBatch, chunks); ++chunk) work(chunk);
    }
  };
  if (threads <= 1 || chunks <= kBatch || forked) return drain();
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
#endif
  {
    const IeeeArithmetic arithmetic;
    drain();
  }
}

// Calls work(first, end) for runs of rows, each of about a chunk's values and of at least `fewest` rows.
template <class Work>
void for_each_run_of_rows(uint64_t count, uint64_t length, uint64_t fewest, int threads, Work work) {
  const uint64_t rows = count / length, each = std::max(divide_up<uint64_t>(kChunk, length), fewest);
  for_each_chunk(divide_up(rows, each), threads,
                 [&](uint64_t run) { work(run * each, std::min((run + 1) * each, rows)); });
}

void renormalise(const Output& output, uint64_t count, const Stages& stages, int threads) {
  if (!output.mapping.row) return;
  for_each_run_of_rows(count, output.mapping.row, 1, threads, [&](uint64_t first, uint64_t end) {
    stages.renormalise(output.mapping, output.values, first, end);
  });
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Stages* stages : usable_stages()) names.push_back(stages->name);
  return names;
}

uint64_t encode(const EncodeJob& job, Target target) {
  const Stages& stages = *usable_stages().at(target.instruction_set);
  const IeeeArithmetic arithmetic;
  Encoder encoder;
  encoder.job = job;
  plan(encoder, stages);
  for_each_chunk(job.header.chunks(), target.threads,
                 [&](uint64_t chunk) { stages.encode_chunk(encoder, chunk); });
  return load<Header>(job.stream).size;
}

void round_trip(const EncodeJob& job, const Output& output, Target target) {
  const Stages& stages = *usable_stages().at(target.instruction_set);
  const IeeeArithmetic arithmetic;
  Encoder encoder;
  encoder.job = without_coding(job);
  std::vector<uint8_t> front(front_bytes(encoder.job.header));
  encoder.job.stream = front.data();
  plan(encoder, stages);
  for_each_chunk(job.header.chunks(), target.threads,
                 [&](uint64_t chunk) { stages.round_trip_chunk(encoder, chunk, output); });
  renormalise(output, job.header.count, stages, target.threads);
}

void decode(const DecodeJob& job, Target target) {
  const Stages& stages = *usable_stages().at(target.instruction_set);
  const IeeeArithmetic arithmetic;
  Decoder decoder;
  decoder.job = job;
  decoder.header = load<Header>(job.stream);
  if (decoder.header.width) decoder.table.build(job.stream + decoder.header.lengths_at());
  for_each_chunk(decoder.header.chunks(), target.threads,
                 [&](uint64_t chunk) { stages.decode_chunk(decoder, chunk); });
  renormalise(job.output, job.count, stages, target.threads);
}

void measure(const ConfidenceJob& job, Target target) {
  const Stages& stages = *usable_stages().at(target.instruction_set);
  const uint64_t adjacent = std::min<uint64_t>(job.axis.inner, 64);
  Tally all = {};
  for_each_run_of_rows(job.count, job.axis.count, adjacent, target.threads,
                       [&](uint64_t first, uint64_t end) {
                         const Tally own = stages.tally_rows(job, first, end);
                         for (int word = 0; word < Tally::kWords; ++word)
                           __atomic_fetch_add(&all.words[word], own.words[word], __ATOMIC_RELAXED);
                       });
  job.set_unit(all);
}

void measure(const DeviationJob& job, Target target) {
  const Stages& stages = *usable_stages().at(target.instruction_set);
  constexpr uint64_t kMatrices = 32;
  for_each_chunk(divide_up(job.x.count(), kMatrices), target.threads, [&](uint64_t chunk) {
    stages.find_deviations(job, chunk * kMatrices, std::min((chunk + 1) * kMatrices, job.x.count()));
  });
}

void measure(const AttentionJob& job, Target target) {
  const Stages& stages = *usable_stages().at(target.instruction_set);
  for_each_chunk(job.all_slices(), target.threads, [&](uint64_t slice) { stages.find_moments(job, slice); });
  visit_float(job.dtype, [&](auto element) {
    using Real = typename decltype(element)::Real;
    Moments<Real> totals[3] = {};
    const Moments<Real>* next = job.moments<Real>();
    const uint64_t counts[] = {slices(job.q), slices(job.k), slices(job.v)};
    for (int operand = 0; operand < 3; ++operand) {
      for (uint64_t slice = 0; slice < counts[operand]; ++slice) totals[operand].add(*next++);
    }
    job.set_units(totals[0], totals[1], totals[2]);
  });
}

void measure(const LinesJob& job, Target) {
  visit_float(job.dtype, [&](auto element) {
    for (uint64_t entry = 0; entry < job.entries; ++entry)
      job.set_line<typename decltype(element)::Real>(entry);
  });
}

}  // namespace comet::cpu

// comet._native. It takes addresses, not tensors, so one build serves every version of torch. It trusts its
// callers, which are in comet/codec and comet/runtime.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>

#include "bits.h"
#include "cached_table.h"
#include "cpu/backend.h"
#include "element.h"
#include "stream.h"

#ifdef COMET_CUDA
#include "../kernels/launch.h"
#endif

namespace py = pybind11;

namespace comet {
namespace {

using Pair = std::pair<uint64_t, uint64_t>;

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void set_bound(EncodeJob& job, int scale, double unit, double ceiling) {
  const auto as_real = [&](double bound) -> double {
    if (job.header.dtype == Dtype::kFloat64) return lesser(bound, Ieee<double>::kMax);
    return float(lesser<double>(bound, Ieee<float>::kMax));
  };
  job.unit = as_real(unit);
  job.ceiling = as_real(ceiling);
  job.scale = Scale(scale);
}

EncodeJob make_job(uintptr_t values, uint64_t count, int dtype, int mode, uint64_t seed, double unit,
                   double ceiling, int scale, uintptr_t bounds, Pair bound_axis,
                   std::pair<double, double> thresholds, int predictors, Pair centre_axis, uint32_t lag,
                   bool huffman, const CachedTable* table, const Mapping* mapping) {
  EncodeJob job = {};
  job.header.count = count;
  job.header.seed = seed;
  job.header.step_axis = {bound_axis.first, bound_axis.second};
  job.header.centre_axis = {centre_axis.first, centre_axis.second};
  std::tie(job.header.low, job.header.high) = thresholds;
  job.header.lag = lag;
  if (mapping) job.mapping = *mapping;
  job.header.dtype = job.mapping.maps() ? job.mapping.coded() : Dtype(dtype);
  job.header.mode = Mode(mode);
  job.header.chunk_log2 = kChunkLog2;
  if (subtracts_dither(job.header.mode)) job.header.dither = DitherKind::kGroups;
  job.values = at<void>(values);
  job.bounds = at<void>(bounds);
  set_bound(job, scale, unit, ceiling);
  job.predictors = uint8_t(predictors);
  job.huffman = huffman;
  job.capacity = stream_capacity(job.header);
  if (table) table->apply(job);
  return job;
}

Output output_at(uintptr_t values, const Mapping* mapping) {
  return {at<void>(values), mapping ? *mapping : Mapping{}};
}

// An Axis of the stream, and the windows' stride and padding along it.
using Pooled = std::array<uint32_t, 4>;

Mapping make_pooling(Pooled rows, Pooled columns, uint32_t width, uint32_t span) {
  const auto axis = [](Pooled n) { return PooledAxis{Divisor::of(n[0]), Divisor::of(n[1]), n[2], n[3]}; };
  return {Map::kPlaces, Dtype::kInt64, 0, {axis(rows), axis(columns), Divisor::of(width), Divisor::of(span)}};
}

// The addresses of the values, of a table of bounds and of a norm's statistics, the last two of which may be
// 0; then the bound's scale, unit and ceiling; and the seed.
using Inputs = std::tuple<uintptr_t, uintptr_t, uintptr_t, std::tuple<int, double, double>, uint64_t>;

PreparedJob with_inputs(PreparedJob job, const Inputs& inputs) {
  const auto& [values, bounds, statistics, bound, seed] = inputs;
  job.encode.values = at<void>(values);
  job.encode.bounds = at<void>(bounds);
  job.encode.header.seed = seed;
  set_bound(job.encode, std::get<0>(bound), std::get<1>(bound), std::get<2>(bound));
  if (job.deviations) {
    job.deviations->x.values = at<void>(values);
    job.deviations->spread.statistics = at<void>(statistics);
    if (!statistics) job.deviations->spread.known = Known::kNothing;
  }
  return job;
}

// A small tensor's scratch lies on the stack, since a large block from malloc costs as much as its coding.
class Scratch {
 public:
  explicit Scratch(uint64_t bytes) : heap_(bytes > sizeof stack_ ? new uint8_t[bytes] : nullptr) {}
  uint8_t* data() { return heap_ ? heap_.get() : stack_; }

 private:
  alignas(64) uint8_t stack_[72 << 10];
  std::unique_ptr<uint8_t[]> heap_;
};

void prepare_on_cpu(PreparedJob& job, void* table, cpu::Target target) {
  if (const DeviationJob* deviations = job.use_table(table)) cpu::measure(*deviations, target);
}

// Returns the stream, and its bound. The GIL guards the cached table.
std::pair<py::bytes, double> cpu_store(const PreparedJob& prepared, const Inputs& inputs, CachedTable& table,
                                       int threads, int instruction_set) {
  PreparedJob job = with_inputs(prepared, inputs);
  table.apply(job.encode);
  Scratch scratch(job.table_bytes() + job.encode.capacity);
  job.encode.stream = scratch.data() + job.table_bytes();
  {
    const py::gil_scoped_release unlocked;
    prepare_on_cpu(job, scratch.data(), {threads, instruction_set});
    cpu::encode(job.encode, {threads, instruction_set});
  }
  const Receipt receipt = receipt_of(job.encode.stream);
  table.observe(receipt, job.encode.planned);
  return {py::bytes(reinterpret_cast<char*>(job.encode.stream), receipt.header.size), receipt.header.low};
}

void cpu_load(const py::bytes& stream, uintptr_t values, uint64_t count, bool magnitudes,
              const Mapping* mapping, int threads, int instruction_set) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(std::string_view(stream).data());
  const py::gil_scoped_release unlocked;
  cpu::decode({bytes, output_at(values, mapping), count, magnitudes}, {threads, instruction_set});
}

#ifdef COMET_CUDA
// The table of bounds follows the encoder's own workspace.
void prepare_on_gpu(PreparedJob& job, uintptr_t workspace, cuda::Target target) {
  void* table = at<void>(workspace + cuda::workspace_bytes(job.encode));
  if (const DeviationJob* deviations = job.use_table(table)) cuda::measure(*deviations, target);
}

// Returns whether the cached table was used.
bool cuda_store(const PreparedJob& prepared, const Inputs& inputs, const CachedTable& table, uintptr_t stream,
                uint64_t capacity, uintptr_t receipt, uintptr_t workspace, int device,
                uintptr_t cuda_stream) {
  if (capacity < front_bytes(prepared.encode.header)) throw py::value_error("the buffer is too small");
  PreparedJob job = with_inputs(prepared, inputs);
  table.apply(job.encode);
  job.encode.stream = at<uint8_t>(stream);
  job.encode.capacity = capacity;
  job.encode.receipt = at<Receipt>(receipt);
  job.encode.receipt->header.size = 0;
  const py::gil_scoped_release unlocked;
  prepare_on_gpu(job, workspace, {device, cuda_stream});
  cuda::encode(job.encode, at<void>(workspace), {device, cuda_stream});
  return job.encode.planned;
}
#endif

// An address, and the size and stride of five dimensions.
using Strided = std::pair<uintptr_t, std::array<uint64_t, 10>>;

Matrices as_matrices(const Strided& x) {
  const auto& n = x.second;
  return {at<void>(x.first), {{n[0], n[1]}, {n[2], n[3]}, {n[4], n[5]}}, {n[6], n[7]}, {n[8], n[9]}};
}

NormSpread make_spread(int known, uintptr_t statistics, uint64_t sharing, double epsilon) {
  return {Known(known), at<void>(statistics), sharing, epsilon};
}

DeviationJob make_deviation_job(const Strided& x, int dtype, NormSpread spread) {
  return {as_matrices(x), Dtype(dtype), spread, nullptr};
}

LinesJob make_lines_job(uint64_t entries, int dtype, uint64_t channels, uintptr_t weights, uintptr_t biases,
                        uintptr_t means, NormSpread spread) {
  return {entries,          Dtype(dtype),    channels, at<void>(weights),
          at<void>(biases), at<void>(means), spread,   nullptr};
}

AttentionJob make_attention_job(const Strided& q, const Strided& k, const Strided& v, int dtype,
                                double scale) {
  return {as_matrices(q), as_matrices(k), as_matrices(v), Dtype(dtype), scale, nullptr};
}

ConfidenceJob make_confidence_job(uintptr_t values, uint64_t count, int dtype, Pair axis, int reading,
                                  uintptr_t shared) {
  return {at<void>(values),        count,  Dtype(dtype), {axis.first, axis.second}, Reading(reading),
          at<SharedTally>(shared), nullptr};
}

template <class Job>
void bind_measuring(py::module_& module) {
  const auto unlocked = py::call_guard<py::gil_scoped_release>();
  module.def(
      "cpu_measure",
      [](Job job, uintptr_t results, int threads, int instruction_set) {
        job.results = at<void>(results);
        cpu::measure(job, {threads, instruction_set});
      },
      unlocked);
#ifdef COMET_CUDA
  module.def(
      "cuda_measure",
      [](Job job, uintptr_t results, int device, uintptr_t cuda_stream) {
        job.results = at<void>(results);
        cuda::measure(job, {device, cuda_stream});
      },
      unlocked);
#endif
}

void bind_cpu(py::module_& module) {
  const auto unlocked = py::call_guard<py::gil_scoped_release>();
  module.def("instruction_sets", cpu::instruction_sets);
  module.def(
      "cpu_encode",
      [](EncodeJob job, uintptr_t stream, int threads, int instruction_set) {
        job.stream = at<uint8_t>(stream);
        return cpu::encode(job, {threads, instruction_set});
      },
      unlocked);
  module.def("cpu_store", cpu_store);
  module.def("cpu_load", cpu_load);
  module.def(
      "cpu_round_trip",
      [](const PreparedJob& prepared, const Inputs& inputs, uintptr_t decoded, const Mapping* mapping,
         int threads, int instruction_set) {
        PreparedJob job = with_inputs(prepared, inputs);
        Scratch table(job.table_bytes());
        prepare_on_cpu(job, table.data(), {threads, instruction_set});
        cpu::round_trip(job.encode, output_at(decoded, mapping), {threads, instruction_set});
      },
      unlocked);
  module.def(
      "cpu_decode",
      [](uintptr_t stream, uintptr_t values, uint64_t count, bool magnitudes, const Mapping* mapping,
         int threads, int instruction_set) {
        cpu::decode({at<uint8_t>(stream), output_at(values, mapping), count, magnitudes},
                    {threads, instruction_set});
      },
      unlocked);
  module.def(
      "sort_chunks",
      [](uintptr_t stream, uint64_t size, uintptr_t sorted) {
        return sort_chunks(at<uint8_t>(stream), size, at<uint8_t>(sorted));
      },
      unlocked);
  module.def(
      "find_fault",
      [](uintptr_t stream, uint64_t size) -> std::optional<std::string> {
        try {
          validate(at<uint8_t>(stream), size);
        } catch (const CorruptData& fault) {
          return fault.what();
        }
        return std::nullopt;
      },
      unlocked);
}

void bind_cuda(py::module_& module) {
#ifdef COMET_CUDA
  const auto unlocked = py::call_guard<py::gil_scoped_release>();
  module.attr("HAS_CUDA") = true;
  module.def("cuda_workspace_bytes", [](const EncodeJob& job) { return cuda::workspace_bytes(job); });
  module.def("cuda_workspace_bytes",
             [](const PreparedJob& job) { return cuda::workspace_bytes(job.encode) + job.table_bytes(); });
  module.def("cuda_store", cuda_store);
  module.def(
      "cuda_round_trip",
      [](const PreparedJob& prepared, const Inputs& inputs, uintptr_t decoded, const Mapping* mapping,
         uintptr_t workspace, int device, uintptr_t cuda_stream) {
        PreparedJob job = with_inputs(prepared, inputs);
        prepare_on_gpu(job, workspace, {device, cuda_stream});
        cuda::round_trip(job.encode, at<void>(workspace), output_at(decoded, mapping), {device, cuda_stream});
      },
      unlocked);
  module.def(
      "cuda_wait",
      [](uintptr_t receipt, int device, uintptr_t cuda_stream) {
        cuda::wait_for(at<Receipt>(receipt), {device, cuda_stream});
      },
      unlocked);
  module.def(
      "cuda_pin",
      [](int device, uintptr_t address, uint64_t bytes) {
        return cuda::pin(at<void>(address), bytes, device);
      },
      unlocked);
  module.def(
      "cuda_unpin", [](int device, uintptr_t address) { cuda::unpin(at<void>(address), device); }, unlocked);
  module.def("cuda_unavailable_reason", cuda::unavailable_reason);
  module.def("cuda_versions", cuda::versions);
  module.def(
      "cuda_encode",
      [](EncodeJob job, uintptr_t stream, uintptr_t workspace, int device, uintptr_t cuda_stream) {
        job.stream = at<uint8_t>(stream);
        cuda::encode(job, at<void>(workspace), {device, cuda_stream});
      },
      unlocked);
  module.def(
      "cuda_decode",
      [](uintptr_t stream, uintptr_t values, uint64_t count, bool magnitudes, const Mapping* mapping,
         int device, uintptr_t cuda_stream) {
        cuda::decode({at<uint8_t>(stream), output_at(values, mapping), count, magnitudes},
                     {device, cuda_stream});
      },
      unlocked);
#else
  module.attr("HAS_CUDA") = false;
#endif
#ifdef COMET_EMULATOR
  module.attr("EMULATED") = true;
#else
  module.attr("EMULATED") = false;
#endif
}

}  // namespace
}  // namespace comet

PYBIND11_MODULE(_native, module) {
  using namespace comet;
  module.attr("CHUNK") = kChunk;
  module.attr("MAX_VALUES") = kMaxValues;
  module.attr("MIN_LAG") = kMinLag;
  module.attr("MAX_LAG") = kMaxLag;
  module.attr("LEAST_UNIT") = kLeastUnit;
  module.attr("RECEIPT_BYTES") = sizeof(Receipt);
  module.attr("TALLY_BYTES") = sizeof(SharedTally);
  py::class_<CachedTable>(module, "CachedTable", py::module_local())
      .def(py::init())
      .def(py::init([](uintptr_t front) {
        CachedTable table;
        table.observe(receipt_of(at<uint8_t>(front)), false);
        return table;
      }))
      .def("observe",
           [](CachedTable& table, uintptr_t receipt, bool used_table) {
             std::atomic_thread_fence(std::memory_order_acquire);  // the caller has seen the size arrive
             table.observe(*at<Receipt>(receipt), used_table);
             return at<Receipt>(receipt)->header.low;
           })
      .def("rescaled", &CachedTable::rescaled)
      .def_property_readonly("highest_rate", &CachedTable::highest_rate);
  py::class_<Mapping>(module, "Mapping", py::module_local())
      .def(
          py::init([](int map, int dtype, uint32_t row) { return Mapping{Map(map), Dtype(dtype), row, {}}; }))
      .def(py::init(&make_pooling));
  py::class_<ConfidenceJob>(module, "ConfidenceJob", py::module_local()).def(py::init(&make_confidence_job));
  py::class_<NormSpread>(module, "NormSpread", py::module_local()).def(py::init(&make_spread));
  py::class_<LinesJob>(module, "LinesJob", py::module_local()).def(py::init(&make_lines_job));
  py::class_<DeviationJob>(module, "DeviationJob", py::module_local()).def(py::init(&make_deviation_job));
  py::class_<AttentionJob>(module, "AttentionJob", py::module_local())
      .def(py::init(&make_attention_job))
      .def("reals", [](const AttentionJob& job) { return 3 * (1 + job.all_slices()); });
  py::class_<EncodeJob>(module, "EncodeJob", py::module_local())
      .def(py::init(&make_job))
      .def("capacity", [](const EncodeJob& job) { return job.capacity; });
  py::class_<PreparedJob>(module, "PreparedJob", py::module_local())
      .def(py::init([](const EncodeJob& job, std::optional<DeviationJob> deviations) {
        return PreparedJob{job, deviations};
      }))
      .def_property_readonly("front_bytes",
                             [](const PreparedJob& job) { return front_bytes(job.encode.header); });
  bind_cpu(module);
  bind_cuda(module);
  bind_measuring<DeviationJob>(module);
  bind_measuring<AttentionJob>(module);
  bind_measuring<ConfidenceJob>(module);
  bind_measuring<LinesJob>(module);
}

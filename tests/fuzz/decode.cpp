// libFuzzer's target: what the validator accepts must decode within its buffers, and fill them. With
// FUZZ_KERNEL the second decoder is the CUDA kernel, on the emulator.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "../../src/bits.h"
#include "../../src/cpu/backend.h"
#include "../../src/stream.h"

#ifdef FUZZ_KERNEL
#include "../../kernels/launch.h"

namespace comet::cuda {
void launch_decode(const DecodeJob& job, Target target);  // the encoder's kernels need not be built
}
#endif

using namespace comet;

namespace {

// Chunks are independent, so more of them would only slow the search.
constexpr uint64_t kMostValues = 4 * kChunk;

void expect(bool holds, const char* fault) {
  if (holds) return;
  fprintf(stderr, "%s\n", fault);
  abort();
}

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

// Mostly mends the sizes after a mutation, or few inputs that change their length would reach a chunk.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  size = LLVMFuzzerMutate(data, size, most);
  if (seed % 8 == 0 || size < sizeof(Header)) return size;
  size -= size % 8;
  store<uint64_t>(data, size);
  const auto header = load<Header>(data);
  if (header.count == 0 || header.count > kMaxValues) return size;
  if (header.chunks_at() < sizeof(Header) || header.chunks_at() > size) return size;
  uint8_t* last = data + header.chunks_at() - 8;
  const auto entry = load<ChunkEntry>(last);
  if (entry.offset() < size) store(last, ChunkEntry::of(entry.offset(), size - entry.offset(), entry.kind()));
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::vector<uint8_t> sorted(size);
  const bool sorts = sort_chunks(data, size, sorted.data());
  try {
    validate(data, size);
  } catch (const CorruptData&) {
    return 0;
  }
  expect(sorts && memcmp(sorted.data(), data, size) == 0, "sorting changed a valid stream");
  const auto header = load<Header>(data);
  if (header.count == 0 || header.count > kMostValues) return 0;

  // The buffers start out different, so a value that a decoder leaves unwritten shows.
  const size_t bytes = header.count * value_bytes(header.dtype);
  std::vector<uint8_t> first(bytes, 0x55), second(bytes, 0xaa);
  const bool magnitudes = header.dtype <= Dtype::kFloat64 && header.seed % 4 == 0;
  cpu::decode({data, {first.data(), {}}, header.count, magnitudes}, {1, 0});
#ifdef FUZZ_KERNEL
  cuda::launch_decode({data, {second.data(), {}}, header.count, magnitudes}, {0, 0});
#else
  cpu::decode({data, {second.data(), {}}, header.count, magnitudes}, {1, 0});
#endif
  expect(first == second, "two decodings differ");
  return 0;
}

// Linked into the emulator by kernel_counts.py. It counts how often warps and blocks enter each nest of
// marked scopes, and the sectors of global memory that blocks touch.
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "emulator.h"

namespace {

constexpr int kSectorBytes = 32;

struct Nest {
  uint64_t warps = 0, blocks = 0, last_block = 0, sectors = 0;
  std::map<int, Nest> inner;
};

// Threads share a `visit` when they came the same way, through the same iteration of every loop: when a GPU
// would run them together.
struct Frame {
  Nest* nest;
  uint64_t visit;
  std::map<int, uint64_t> entered;
};

Nest root;
Nest* kernel;
std::vector<Frame> stacks[emulator::kMaxThreads];
std::unordered_map<uint64_t, uint32_t> warps_of_visit;
std::unordered_set<uint64_t> sectors;

void print(const Nest& nest, const std::string& path, std::string& out) {
  for (const auto& [scope, inner] : nest.inner) {
    const std::string name = path + " " + std::to_string(scope);
    for (uint64_t count : {inner.warps, inner.blocks, inner.last_block, inner.sectors})
      out += std::to_string(count) + " ";
    out += name + "\n";
    print(inner, name, out);
  }
}

}  // namespace

// The launchers share some marked code with the kernels.
void enter_scope(int scope) {
  if (!emulator::is_running()) return;
  std::vector<Frame>& stack = stacks[threadIdx.x];
  if (stack.empty()) stack.push_back({&root, 0, {}});
  Frame& outer = stack.back();
  Nest& nest = outer.nest->inner[scope];
  if (outer.nest == &root) kernel = &nest;
  uint64_t visit = (outer.visit + (uint64_t(scope) << 32) + ++outer.entered[scope]) * 0x9e3779b97f4a7c15u;
  visit ^= visit >> 29;
  uint32_t& warps = warps_of_visit[visit];
  const uint32_t warp = 1u << threadIdx.x / emulator::kWarp;
  nest.blocks += warps == 0;
  nest.last_block += warps == 0 && blockIdx.x + 1 == gridDim.x;
  nest.warps += !(warps & warp);
  warps |= warp;
  stack.push_back({&nest, visit, {}});
}

void leave_scope() {
  if (!emulator::is_running()) return;
  std::vector<Frame>& stack = stacks[threadIdx.x];
  stack.pop_back();
  if (stack.size() == 1) stack.clear();
}

void emulator::observe_access(uintptr_t address, size_t size, Access access) {
  if (!is_running() || is_register(address)) return;
  for (uint64_t sector = address / kSectorBytes; sector * kSectorBytes < address + size; ++sector) {
    sectors.insert(2 * sector + (access != Access::kLoad));
  }
}

void emulator::observe_block() {
  kernel->sectors += sectors.size();
  sectors.clear();
  warps_of_visit.clear();
}

// A line for each nest: warps, blocks, the last block, sectors, and then its scopes. The counts start again.
extern "C" __attribute__((visibility("default"))) const char* take_counts() {
  static std::string out;
  print(root, "", out = "");
  root = {};
  return out.c_str();
}

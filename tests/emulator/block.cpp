// A block's threads as fibers. One runs until it must wait, and a ready one chosen at random follows it.
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#include <cstring>
#include <new>
#include <utility>

#include "emulator.h"

#ifndef __x86_64__
#error "the emulator's context switch is written for x86-64"
#endif

// Saves the registers that a callee must keep, and resumes from another stack. swapcontext would add a
// system call, and a block switches thousands of times.
extern "C" void emulator_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden emulator_switch
  .globl emulator_switch
emulator_switch:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

Coordinate threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;  // a sanitizer's report is written on this stack too
constexpr size_t kGuardBytes = 4 << 10;
constexpr int kHost = kMaxThreads;

struct Fiber {
  void* resume;
  const void* stack;
  size_t stack_bytes;
};

// Threads that wait for the rest of their warp or block.
struct Meeting {
  int arrived;
  Site site;
};

struct Warp {
  Meeting meeting;
  int round;
  uint32_t lanes[2][kWarp];  // a lane can be one round ahead of a lane that has yet to read
};

struct Block {
  const std::function<void()>* body;
  std::minstd_rand* random;
  int threads, finished, current;
  int ready[kMaxThreads], ready_count;
  Warp warps[kMaxThreads / kWarp];
  Meeting barrier;
  int votes, tally;
};

Fiber fibers[kMaxThreads + 1];
Block block;
std::string fault;

std::string describe(Site site) {
  const char* slash = strrchr(site.file, '/');
  return std::string(slash ? slash + 1 : site.file) + ":" + std::to_string(site.line);
}

void arrive_on_stack() {
  Fiber previous = {};
  __sanitizer_finish_switch_fiber(nullptr, &previous.stack, &previous.stack_bytes);
  if (!fibers[kHost].stack) {
    fibers[kHost].stack = previous.stack;
    fibers[kHost].stack_bytes = previous.stack_bytes;
  }
}

void switch_to(int next) {
  const int from = block.current;
  if (next == from) return;
  threadIdx.x = block.current = next;
  __sanitizer_start_switch_fiber(nullptr, fibers[next].stack, fibers[next].stack_bytes);
  emulator_switch(&fibers[from].resume, fibers[next].resume);
  arrive_on_stack();
}

void run_another() {
  if (block.ready_count == 0) return switch_to(kHost);
  int& chosen = block.ready[uint64_t((*block.random)()) * block.ready_count >> 31];
  const int next = chosen;
  chosen = block.ready[--block.ready_count];
  switch_to(next);
}

void fiber_main() {
  arrive_on_stack();
  (*block.body)();
  find_hidden_stores();
  ++block.finished;
  run_another();
}

void prepare(int thread) {
  Fiber& fiber = fibers[thread];
  if (!fiber.stack) {
    void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE)) throw std::bad_alloc();
    fiber = {nullptr, memory, kStackBytes};
  }
  // The tops are staggered, or they would all fall in the same few cache sets.
  void** top = reinterpret_cast<void**>(uintptr_t(fiber.stack) + kStackBytes - thread % 64 * 320);
  *--top = nullptr;  // where a call would have left its return address
  *--top = reinterpret_cast<void*>(fiber_main);
  for (int saved = 0; saved < 6; ++saved) *--top = nullptr;
  fiber.resume = top;
}

// Returns whether the caller is the last of threads [first, first + count), and so has made them all ready.
bool meet(Meeting& meeting, int first, int count, Site site, const char* kind) {
  find_hidden_stores();
  if (meeting.arrived++ == 0) meeting.site = site;
  if (site.line != meeting.site.line ||
      (site.file != meeting.site.file && strcmp(site.file, meeting.site.file))) {
    fail(std::string("divergent ") + kind + "s at " + describe(meeting.site) + " and " + describe(site));
  }
  if (meeting.arrived < count) return false;
  meeting.arrived = 0;
  for (int thread = first; thread < first + count; ++thread) block.ready[block.ready_count++] = thread;
  return true;
}

std::string describe_deadlock() {
  for (const Warp& warp : block.warps) {
    if (warp.meeting.arrived)
      return "some lanes never reach the collective at " + describe(warp.meeting.site);
  }
  return "some threads never reach the barrier at " + describe(block.barrier.site);
}

}  // namespace

std::string run_block(int threads, const std::function<void()>& thread, std::minstd_rand& random) {
  block = {};
  block.body = &thread;
  block.random = &random;
  block.threads = threads;
  block.current = kHost;
  fibers[kHost] = {};
  fault.clear();
  for (int k = 0; k < threads; ++k) {
    prepare(k);
    block.ready[block.ready_count++] = k;
  }
  run_another();
  if (block.finished == threads) return "";
  // Abandoned frames leave their red zones behind.
  for (int k = 0; k < threads; ++k) __asan_unpoison_memory_region(fibers[k].stack, kStackBytes);
  return fault.empty() ? describe_deadlock() : fault;
}

void fail(const std::string& what) {
  fault = "thread " + std::to_string(threadIdx.x) + ": " + what;
  switch_to(kHost);
  __builtin_unreachable();
}

int barrier(bool vote, Site site) {
  block.votes += vote;
  if (meet(block.barrier, 0, block.threads, site, "barrier")) {
    block.tally = std::exchange(block.votes, 0);
    pass_barrier();
  }
  run_another();
  return block.tally;
}

void warp_barrier(Site site) {
  Warp& warp = block.warps[block.current / kWarp];
  if (meet(warp.meeting, block.current - lane(), kWarp, site, "collective")) pass_warp_barrier();
  run_another();
}

const uint32_t* exchange(unsigned mask, uint32_t value, Site site) {
  if (mask != 0xffffffffu) fail("the mask at " + describe(site) + " does not name the whole warp");
  Warp& warp = block.warps[block.current / kWarp];
  uint32_t* lanes = warp.lanes[warp.round % 2];
  lanes[lane()] = value;
  warp.round += meet(warp.meeting, block.current - lane(), kWarp, site, "collective");
  run_another();
  return lanes;
}

int source_lane(int wanted, int width) {
  if (width < 1 || width > kWarp || width & (width - 1))
    fail("a shuffle's width is not a power of 2 up to 32");
  return (wanted & -width) == (lane() & -width) ? wanted : lane();
}

}  // namespace emulator

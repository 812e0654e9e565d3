// How the emulator's parts see each other. One kernel runs at a time, and one block of it.
#pragma once

#include <cuda_runtime.h>

#include <random>
#include <string>

namespace emulator {

constexpr int kMaxThreads = 1024;
constexpr size_t kDefaultSharedBytes = 48 << 10;  // what a kernel may take without asking
constexpr size_t kMaxSharedBytes = 227 << 10;     // an H100's

// block.cpp

// Runs `thread` once for each thread of a block, and returns the fault that stopped it, if any.
std::string run_block(int threads, const std::function<void()>& thread, std::minstd_rand& random);

// Abandons the block, from one of its threads.
[[noreturn]] void fail(const std::string& fault);

// memory.cpp

enum class Access { kLoad, kStore, kAtomic };

// Shared memory becomes poison, of which the block may use `bytes`.
void reset_shared_memory(size_t bytes);

// A thread calls this before it lets another run.
void find_hidden_stores();

// Orders every earlier access to shared memory before every later one.
void pass_barrier();

// The same among the running thread's warp.
void pass_warp_barrier();

}  // namespace emulator

#include "emulator/block.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <new>
#include <vector>

#include "emulator/fiber.h"
#include "emulator/machine.h"

namespace emulator {
namespace {

constexpr int kPoison = 0xff;  // NaN in every floating-point type, and -1 as an index.
constexpr std::align_val_t kSharedAlignment{128};

enum class State { kReady, kAtBarrier, kAtWarpOperation, kFinished };

struct Copy {
  void* to;
  unsigned char bytes[16];
};

struct Thread {
  Fiber fiber;
  bool idle = false;  // Its fiber waits between two blocks.
  State state = State::kReady;
  const char* barrier_file = nullptr;
  int barrier_line = 0;
  WarpOperation operation = nullptr;
  void* argument = nullptr;
  std::vector<Copy> copies;
};

struct Block {
  unsigned index = 0;
  const std::function<void()>* body = nullptr;
  unsigned char* shared = nullptr;
  std::size_t shared_bytes = 0;
  unsigned running = 0;
  Thread* thread = nullptr;
  std::string fault;
};

Block block;
std::deque<Thread> threads;

void wait_in(State state) {
  block.thread->state = state;
  block.thread->fiber.pause();
}

void thread_main() {
  for (;;) {
    (*block.body)();
    if (!block.thread->copies.empty()) fault("a thread ended with an asynchronous copy in flight");
    block.thread->idle = true;
    wait_in(State::kFinished);
  }
}

// Runs a warp as far ahead of the others as it can get, and each lane as far ahead of its own.
void run_warp(int warp) {
  Thread* lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = &threads[warp * kLanes + lane];
  const std::vector<int> order = machine().arrange(kLanes);
  while (block.fault.empty()) {
    for (const int lane : order) {
      block.running = warp * kLanes + lane;
      block.thread = lanes[lane];
      block.thread->idle = false;
      block.thread->fiber.resume();
      if (!block.fault.empty()) return;
    }
    LaneArguments arguments;
    int waiting = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      arguments[lane] = lanes[lane]->argument;
      if (lanes[lane]->state != State::kAtWarpOperation) continue;
      waiting += lanes[lane]->operation == lanes[0]->operation ? 1 : kLanes + 1;
    }
    if (waiting == 0) return;
    const char* error = waiting == kLanes
                            ? lanes[0]->operation(arguments)
                            : "divergent warp: not every lane reached a shuffle or a product";
    if (error != nullptr) block.fault = error;
  }
}

bool stopped_alike(const Thread& a, const Thread& b) {
  return a.state == b.state &&
         (a.state == State::kFinished ||
          (a.barrier_line == b.barrier_line && std::strcmp(a.barrier_file, b.barrier_file) == 0));
}

void run_threads(int count) {
  do {
    for (const int warp : machine().arrange(count / kLanes)) run_warp(warp);
    for (int index = 1; index < count && block.fault.empty(); ++index) {
      if (stopped_alike(threads[index], threads[0])) continue;
      block.fault = "divergent barrier: threads 0 and " + std::to_string(index) + " disagree";
    }
  } while (block.fault.empty() && threads[0].state != State::kFinished);
}

struct Shuffle {
  std::uint64_t value;
  int lane;
  std::uint64_t result;
};

const char* exchange(const LaneArguments& lanes) {
  for (void* lane : lanes) {
    auto& own = *static_cast<Shuffle*>(lane);
    if (own.lane < 0 || own.lane >= kLanes) return "a shuffle names a lane outside the warp";
    own.result = static_cast<const Shuffle*>(lanes[own.lane])->value;
  }
  return nullptr;
}

}  // namespace

std::string run_block(unsigned index, int count, std::size_t shared_bytes,
                      const std::function<void()>& body) {
  // Allocated to the byte, so that AddressSanitizer sees an access past its end.
  auto* shared = static_cast<unsigned char*>(operator new(shared_bytes, kSharedAlignment));
  std::memset(shared, kPoison, shared_bytes);
  block = {index, &body, shared, shared_bytes};
  while (static_cast<int>(threads.size()) < count) threads.emplace_back();
  for (int thread = 0; thread < count; ++thread) {
    if (!threads[thread].idle) threads[thread].fiber.reset(thread_main);
    threads[thread].copies.clear();
  }
  run_threads(count);
  operator delete(shared, kSharedAlignment);
  return block.fault;
}

unsigned current_thread() { return block.running; }
unsigned current_block() { return block.index; }
unsigned char* shared_memory() { return block.shared; }

void fault(const char* message) {
  block.fault = message;
  wait_in(State::kFinished);  // Never resumed.
}

void check_aligned(const void* address, std::size_t alignment) {
  if ((reinterpret_cast<std::uintptr_t>(address) & (alignment - 1)) != 0) {
    fault("misaligned address");
  }
}

bool is_shared(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) -
             reinterpret_cast<std::uintptr_t>(block.shared) <
         block.shared_bytes;
}

void check_global(const void* address, std::size_t alignment) {
  check_aligned(address, alignment);
  if (is_shared(address)) fault("an instruction for global memory got a shared address");
}

void require_capability(int capability, const char* feature) {
  if (machine().gpu().device.capability >= capability) return;
  block.fault = std::string("illegal instruction: this GPU lacks ") + feature;
  wait_in(State::kFinished);
}

void sync_block(const char* file, int line) {
  block.thread->barrier_file = file;
  block.thread->barrier_line = line;
  wait_in(State::kAtBarrier);
}

// The destination is spoiled at once and filled at the wait: the worst of both timings.
void copy_async(void* to, const void* from) {
  check_aligned(to, 16);
  check_global(from, 16);
  if (!is_shared(to)) fault("an asynchronous copy's destination is outside shared memory");
  Copy copy{to};
  std::memcpy(copy.bytes, from, sizeof(copy.bytes));
  std::memset(to, kPoison, sizeof(copy.bytes));
  block.thread->copies.push_back(copy);
}

void wait_for_copies() {
  for (const Copy& copy : block.thread->copies) std::memcpy(copy.to, copy.bytes, 16);
  block.thread->copies.clear();
}

void join_warp(WarpOperation operation, void* argument) {
  block.thread->operation = operation;
  block.thread->argument = argument;
  wait_in(State::kAtWarpOperation);
}

std::uint64_t shuffle(std::uint64_t value, int lane) {
  Shuffle own{value, lane, 0};
  join_warp(exchange, &own);
  return own.result;
}

}  // namespace emulator

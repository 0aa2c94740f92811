// Hands a set of independent tasks to workers, which are the threads that take part in a call.
#pragma once

#include <cstddef>
#include <functional>

#include "cpu/runtime/machine.h"

namespace deformkit::cpu {

// Each worker starts on its own run of consecutive tasks, which keeps neighbouring tiles in one
// core's cache, and then helps the others. Who runs a task therefore varies: a task may use its
// worker's scratch, but its result must not depend on the worker.
class Scheduler {
 public:
  using Task = std::function<void(int64_t task, int worker)>;

  static constexpr int64_t kBytesPerWorker = kCacheLine;

  // `memory` starts on a cache line and has kBytesPerWorker for each worker.
  Scheduler(const ParallelFor& parallel_for, int workers, std::byte* memory)
      : parallel_for_(parallel_for), workers_(workers), memory_(memory) {}

  // Returns when tasks 0 to `tasks` - 1 have all run.
  void run(int64_t tasks, const Task& task) const;

 private:
  const ParallelFor& parallel_for_;
  int workers_;
  std::byte* memory_;
};

// How many of the machine's threads pay for themselves on this much work.
int useful_workers(const Machine& machine, double cycles);

}  // namespace deformkit::cpu

#include "cpu/runtime/scheduler.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <new>

namespace deformkit::cpu {
namespace {

struct alignas(Scheduler::kBytesPerWorker) Queue {
  std::atomic<int64_t> next;
  int64_t end;
};

}  // namespace

void Scheduler::run(int64_t tasks, const Task& task) const {
  const int workers = static_cast<int>(smaller(workers_, tasks));
  if (workers <= 1 || !parallel_for_) {
    for (int64_t index = 0; index < tasks; ++index) task(index, 0);
    return;
  }
  auto* queues = reinterpret_cast<Queue*>(memory_);
  for (int worker = 0; worker < workers; ++worker) {
    const Range share = even_part(tasks, workers, worker);
    new (queues + worker) Queue{share.begin, share.end};
  }
  // Rounding and the flushing of denormals are settings of a thread. Every worker takes the
  // caller's, or results would depend on who ran a task.
  std::fenv_t callers;
  std::fegetenv(&callers);
  const auto work = [&](int worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    for (int step = 0; step < workers; ++step) {
      Queue& queue = queues[(worker + step) % workers];
      while (queue.next.load(std::memory_order_relaxed) < queue.end) {
        const int64_t index = queue.next.fetch_add(1, std::memory_order_relaxed);
        if (index < queue.end) task(index, worker);
      }
    }
    std::fesetenv(&own);
  };
  parallel_for_(workers, std::cref(work));
}

int useful_workers(const Machine& machine, double cycles) {
  return static_cast<int>(
      std::clamp(cycles / machine.cycles_per_worker, 1.0, static_cast<double>(machine.threads)));
}

}  // namespace deformkit::cpu

// Threads for callers who bring none.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace deformkit::cpu {

// Starts threads when a phase first needs them, and keeps them for the later phases: a backward
// pass has hundreds.
class ThreadTeam {
 public:
  ThreadTeam() = default;
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam();

  // A ParallelFor. The calling thread works too.
  void run(int jobs, const std::function<void(int)>& job);

 private:
  void grow_to(int helpers);
  void help();
  void take_jobs(std::unique_lock<std::mutex>& lock);

  std::vector<std::thread> helpers_;
  std::mutex mutex_;  // Guards all below.
  std::condition_variable posted_;
  std::condition_variable finished_;
  const std::function<void(int)>* job_ = nullptr;
  int untaken_ = 0;
  int unfinished_ = 0;
  bool closing_ = false;
};

}  // namespace deformkit::cpu

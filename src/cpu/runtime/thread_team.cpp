#include "cpu/runtime/thread_team.h"

#include <system_error>
#include <utility>

namespace deformkit::cpu {

ThreadTeam::~ThreadTeam() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadTeam::run(int jobs, const std::function<void(int)>& job) {
  grow_to(jobs - 1);
  std::unique_lock lock(mutex_);
  job_ = &job;
  untaken_ = unfinished_ = jobs;
  posted_.notify_all();
  take_jobs(lock);
  finished_.wait(lock, [&] { return unfinished_ == 0; });
}

void ThreadTeam::grow_to(int helpers) {
  try {
    while (std::cmp_less(helpers_.size(), helpers)) helpers_.emplace_back([this] { help(); });
  } catch (const std::system_error&) {
    // The system has no more threads to give. Those that exist take all the jobs.
  }
}

void ThreadTeam::help() {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    take_jobs(lock);
    posted_.wait(lock, [&] { return closing_ || untaken_ > 0; });
  }
}

void ThreadTeam::take_jobs(std::unique_lock<std::mutex>& lock) {
  while (untaken_ > 0) {
    const int index = --untaken_;
    const std::function<void(int)>& job = *job_;
    lock.unlock();
    job(index);
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_one();
  }
}

}  // namespace deformkit::cpu

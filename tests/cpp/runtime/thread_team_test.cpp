// The threads that the single calls start for themselves.
#include "cpu/runtime/thread_team.h"

#include <gtest/gtest.h>

#include <atomic>
#include <vector>

namespace deformkit::testing {
namespace {

TEST(ThreadTeam, RunsEachJobOnceAndAllAtTheSameTime) {
  cpu::ThreadTeam team;
  for (const int jobs : {3, 1, 5, 2, 5}) {
    std::vector<int> runs(jobs);
    std::atomic<int> started = 0;
    team.run(jobs, [&](int index) {
      ++runs[index];
      ++started;
      while (started < jobs) std::this_thread::yield();
    });
    EXPECT_EQ(runs, std::vector<int>(jobs, 1));
  }
}

}  // namespace
}  // namespace deformkit::testing

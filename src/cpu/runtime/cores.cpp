#include "cpu/runtime/cores.h"

#include <algorithm>
#include <fstream>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "core/arithmetic.h"

namespace deformkit::cpu {
namespace {

int allowed_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

// One control group's quota in cores, rounded up. Version 2 writes "no quota" as "max", and
// version 1 as -1.
std::optional<int64_t> group_quota(const std::string& folder, bool is_version_2) {
  int64_t quota = 0;
  int64_t period = 0;
  if (is_version_2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return ceil_div(quota, period);
}

}  // namespace

// The tightest quota of this process's control group and of those above it. Going up also finds a
// container's own group, which is mounted at the top whatever its path is on the host.
std::optional<int64_t> cpu_quota(const std::string& root) {
  std::ifstream groups(root + "/proc/self/cgroup");
  std::optional<int64_t> tightest;
  std::string number, controllers, path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    if (!path.ends_with('/')) path += '/';
    for (auto end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
      const auto quota = group_quota(mount + path.substr(0, end), is_version_2);
      if (quota && (!tightest || quota < tightest)) tightest = quota;
    }
  }
  return tightest;
}

int usable_cores() {
  // Read once: the files take longer to read than a small call takes to run.
  static const std::optional<int64_t> quota = cpu_quota("");
  const int allowed = allowed_cores();
  return quota && *quota < allowed ? static_cast<int>(*quota) : allowed;
}

}  // namespace deformkit::cpu

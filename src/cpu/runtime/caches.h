// The sizes of the processor's caches, as the operating system reports them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace deformkit::cpu {

// What a task can count on, whichever core it lands on: the smallest level 1 data cache, and the
// smallest share of a level 2 cache. 0 where the system does not tell.
struct Caches {
  int64_t l1_bytes = 0;
  int64_t l2_bytes = 0;

  bool operator==(const Caches&) const = default;
};

// Of all the machine's cores, so that a plan does not depend on where a process is pinned.
Caches system_caches();

// From Linux's files below `root`, which is empty except in tests.
Caches linux_caches(const std::string& root);

// From macOS's named values. `sysctl` gives 0 for a name that does not exist.
Caches macos_caches(const std::function<int64_t(const std::string&)>& sysctl);

}  // namespace deformkit::cpu

// How many threads are worth starting, for callers who name no number.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace deformkit::cpu {

// The cores that this process may run on, but no more than its CPU quota pays for; at least 1.
int usable_cores();

// The CPU time that Linux's control groups grant this process, in cores and rounded up, if they
// limit it. The files are read below `root`, which is empty except in tests.
std::optional<int64_t> cpu_quota(const std::string& root);

}  // namespace deformkit::cpu

#include "cpu/runtime/caches.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "core/checks.h"

#if defined(_WIN32)
#include <windows.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <unistd.h>
#endif

namespace deformkit::cpu {
namespace {

struct Cache {
  int64_t bytes = 0;
  int64_t threads = 0;  // The hardware threads that share it.
};

// Lowers `caches` to one core's figures. The threads that share an L1 are one core, and the cores
// that share an L2 divide it, as four efficiency cores do.
void include_core(Caches& caches, const Cache& l1, const Cache& l2) {
  const auto lower = [](int64_t& least, int64_t bytes) {
    if (bytes > 0 && (least == 0 || bytes < least)) least = bytes;
  };
  const int64_t cores = l2.threads / std::max<int64_t>(l1.threads, 1);
  lower(caches.l1_bytes, l1.bytes);
  lower(caches.l2_bytes, l2.bytes / std::max<int64_t>(cores, 1));
}

template <class Value>
Value read_value(const std::string& path) {
  Value value{};
  std::ifstream(path) >> value;
  return value;
}

// The set bits of a mask that is written as 32-bit words, such as "00000000,000f0000".
int64_t count_bits(const std::string& path) {
  std::ifstream file(path);
  int64_t count = 0;
  for (uint32_t word = 0; file >> std::hex >> word; file.ignore()) count += std::popcount(word);
  return count;
}

#ifdef _WIN32
Caches windows_caches() {
  using Entry = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<Entry> entries(bytes / sizeof(Entry));
  if (!GetLogicalProcessorInformation(entries.data(), &bytes)) return {};
  const auto cache_of = [&](const Entry& core, int level) -> Cache {
    for (const Entry& entry : entries) {
      if (entry.Relationship == RelationCache && entry.Cache.Level == level &&
          entry.Cache.Type != CacheInstruction && (entry.ProcessorMask & core.ProcessorMask) != 0) {
        return {entry.Cache.Size, std::popcount(entry.ProcessorMask)};
      }
    }
    return {};
  };
  Caches caches;
  for (const Entry& core : entries) {
    if (core.Relationship != RelationProcessorCore) continue;
    include_core(caches, cache_of(core, 1), cache_of(core, 2));
  }
  return caches;
}
#endif

}  // namespace

Caches linux_caches(const std::string& root) {
  const std::string folder = root + "/sys/devices/system/cpu/";
  // A list such as "0-63", which ends with the highest number.
  const auto present = read_value<std::string>(folder + "present");
  const int last_cpu = std::atoi(present.c_str() + (present.find_last_of("-,") + 1));
  Caches caches;
  for (int cpu = 0; cpu <= last_cpu; ++cpu) {
    Cache levels[2];
    // The data, the instruction and the level 2 cache come first.
    for (int index = 0; index < 3; ++index) {
      const std::string cache = concat(folder, "cpu", cpu, "/cache/index", index, "/");
      if (read_value<std::string>(cache + "type") == "Instruction") continue;
      const int level = read_value<int>(cache + "level");
      if (level != 1 && level != 2) continue;
      levels[level - 1] = {read_value<int>(cache + "size") * int64_t{1024},
                           count_bits(cache + "shared_cpu_map")};
    }
    include_core(caches, levels[0], levels[1]);
  }
  return caches;
}

Caches macos_caches(const std::function<int64_t(const std::string&)>& sysctl) {
  // From macOS 12 on, each kind of core is a "performance level".
  const int64_t kinds = sysctl("hw.nperflevels");
  if (kinds == 0) return {sysctl("hw.l1dcachesize"), sysctl("hw.l2cachesize")};
  Caches caches;
  for (int kind = 0; kind < kinds; ++kind) {
    const auto value = [&](const char* name) { return sysctl(concat("hw.perflevel", kind, name)); };
    const int64_t core_threads = value(".logicalcpu") / std::max<int64_t>(value(".physicalcpu"), 1);
    include_core(caches, {value(".l1dcachesize"), core_threads},
                 {value(".l2cachesize"), value(".cpusperl2")});
  }
  return caches;
}

Caches system_caches() {
#if defined(_WIN32)
  return windows_caches();
#elif defined(__APPLE__)
  return macos_caches([](const std::string& name) {
    int64_t value = 0;  // A 32-bit value fills the low half.
    std::size_t bytes = sizeof(value);
    return sysctlbyname(name.c_str(), &value, &bytes, nullptr, 0) == 0 ? value : 0;
  });
#else
  Caches caches = linux_caches("");
#ifdef _SC_LEVEL1_DCACHE_SIZE
  // Some sandboxes hide the files. glibc asks the core that it runs on.
  if (caches == Caches{}) {
    include_core(caches, {sysconf(_SC_LEVEL1_DCACHE_SIZE)}, {sysconf(_SC_LEVEL2_CACHE_SIZE)});
  }
#endif
  return caches;
#endif
}

}  // namespace deformkit::cpu

#include "cpu/runtime/machine.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>

#if __has_include(<unistd.h>)
#include <unistd.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "core/checks.h"
#include "cpu/runtime/dispatch.h"

namespace deformkit::cpu {
namespace {

// More threads than this gain nothing, and would only enlarge the scratch.
constexpr int kMostThreads = 1024;

#ifdef DEFORMKIT_SIMULATE_AVX512
constexpr bool kSimulatesAvx512 = true;
#else
constexpr bool kSimulatesAvx512 = false;
#endif

std::string available_names() {
  std::string names;
  for (const Isa isa : kWidestFirst) {
    if (isa_available(isa)) names += concat(names.empty() ? "" : ", ", isa_name(isa));
  }
  return names;
}

bool detect_bf16_dot() {
#ifdef __x86_64__
  unsigned eax = 0;
  unsigned unused = 0;
  constexpr unsigned kAvx512Bf16 = 1U << 5;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax & kAvx512Bf16) != 0;
#else
  return false;
#endif
}

// The size of the data cache at `level`, or 0.
int64_t detect_cache(int level) {
  for (int index = 0; index < 4; ++index) {
    const std::string folder = concat("/sys/devices/system/cpu/cpu0/cache/index", index, "/");
    int found_level = 0;
    std::string type;
    int64_t kib = 0;
    std::ifstream(folder + "level") >> found_level;
    std::ifstream(folder + "type") >> type;
    std::ifstream(folder + "size") >> kib;
    if (found_level == level && type != "Instruction" && kib > 0) return kib * kKiB;
  }
#ifdef _SC_LEVEL1_DCACHE_SIZE
  return larger(sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE), 0);
#else
  return 0;
#endif
}

Machine detect_machine() {
  Machine machine{.bf16_dot = kSimulatesAvx512 || detect_bf16_dot()};
  // Hypervisors report nonsense at times, and a large L2 is shared by several cores.
  if (const int64_t l1 = detect_cache(1); l1 > 0) {
    machine.l1_bytes = std::clamp(l1, 16 * kKiB, 128 * kKiB);
  }
  if (const int64_t l2 = detect_cache(2); l2 > 0) {
    machine.l2_bytes = std::clamp(l2, 256 * kKiB, 2 * kMiB);
  }
  return machine;
}

}  // namespace

const char* isa_name(Isa isa) {
  switch (isa) {
    case Isa::kBaseline:
      return "portable";  // Programs and DEFORMKIT_CPU_ISA know it by this name.
    case Isa::kNeon:
      return "neon";
    case Isa::kAvx2:
      return "avx2";
    case Isa::kAvx512:
      return "avx512";
  }
  return "unknown";
}

bool isa_available(Isa isa) {
#if defined(DEFORMKIT_X86_KERNELS)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::kAvx2 || (isa == Isa::kAvx512 && kSimulatesAvx512)) return avx2;
  if (isa == Isa::kAvx512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  }
#elif defined(DEFORMKIT_NEON_KERNELS)
  if (isa == Isa::kNeon) return true;
#endif
  return isa == Isa::kBaseline;
}

Isa default_isa() {
  const char* variable = std::getenv("DEFORMKIT_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  const std::string forced = variable == nullptr ? "" : variable;
  for (const Isa isa : kWidestFirst) {
    if (isa_available(isa) && (forced.empty() || forced == isa_name(isa))) return isa;
  }
  fail("deformkit", "DEFORMKIT_CPU_ISA is '", forced,
       "' but must be a set that this CPU can run: ", available_names(),
       ". Unset it to get the fastest.");
}

Machine this_machine(const char* op, const Context& context) {
  if (context.threads < 1) {
    fail(op, "context.threads must be at least 1 but is ", context.threads,
         ". std::thread::hardware_concurrency() can return 0.");
  }
  if (!isa_available(context.isa)) {
    fail(op, "context.isa is ", isa_name(context.isa),
         " but must be a set that this CPU can run: ", available_names(),
         ". Leave it at its default to get the fastest.");
  }
  static const Machine detected = detect_machine();
  Machine machine = detected;
  machine.isa = context.isa;
  machine.threads = std::min(context.threads, kMostThreads);
  machine.bf16_dot = detected.bf16_dot && context.isa == Isa::kAvx512;
  return machine;
}

}  // namespace deformkit::cpu

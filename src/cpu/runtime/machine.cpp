#include "cpu/runtime/machine.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <string>

#include "core/checks.h"
#include "cpu/runtime/caches.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/x86_features.h"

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

Machine detect_machine() {
  Machine machine{.bf16_dot = kSimulatesAvx512 || x86_features().bf16_dot};
  // Hypervisors report nonsense at times.
  const auto [l1, l2] = system_caches();
  if (l1 > 0) machine.l1_bytes = std::clamp(l1, 16 * kKiB, 128 * kKiB);
  if (l2 > 0) machine.l2_bytes = std::clamp(l2, 256 * kKiB, 2 * kMiB);
  return machine;
}

}  // namespace

const char* isa_name(Isa isa) {
  static constexpr const char* kNames[] = {"baseline", "neon", "avx2", "avx512"};
  const auto index = static_cast<std::size_t>(isa);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

bool isa_available(Isa isa) {
#if defined(DEFORMKIT_X86_KERNELS)
  if (isa == Isa::kAvx2 || (isa == Isa::kAvx512 && kSimulatesAvx512)) return x86_features().avx2;
  if (isa == Isa::kAvx512) return x86_features().avx512;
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

// What the planners know about the CPU.
#pragma once

#include "core/workspace.h"
#include "deformkit/cpu.h"

namespace deformkit::cpu {

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;

// Regions start on a cache line, so that no two workers write to the same one.
using WorkspaceLayout = BasicWorkspaceLayout<kCacheLine>;

// No plan depends on an address, as the kernels load their vectors from any.
inline constexpr int kPlannedAlignment = 1;

constexpr int vector_bytes(Isa isa) {
  if (isa == Isa::kAvx512) return 64;
  return isa == Isa::kAvx2 ? 32 : 16;
}

// A *microtile* is the sums of a matrix product that stay in registers, and this is its width. Six
// rows of four vectors take 24 of 32 registers, and six rows of two take 12 of 16. The other
// registers hold the operands.
constexpr int microtile_vectors(Isa isa) {
  return isa == Isa::kAvx512 || isa == Isa::kNeon ? 4 : 2;
}

inline constexpr int kMicrotileRows = 6;

struct Machine {
  Isa isa = Isa::kBaseline;
  int threads = 1;
  bool bf16_dot = false;
  // The caches of one core. The defaults serve where the system does not tell.
  int64_t l1_bytes = 32 * kKiB;
  int64_t l2_bytes = 512 * kKiB;

  // The rest is the same on every machine. Tests shrink it, so that small calls take every path.

  // The work that makes another thread worth waking: about 15 microseconds, several times what
  // waking it and moving the data to it cost.
  double cycles_per_worker = 40e3;
  // Small images are staged together, so that tiles run across them, up to this size for every
  // eight workers.
  int64_t chunk_bytes = 4 * kMiB;
  // What a backward task may keep for the end of a round.
  int64_t round_bytes = 768 * kKiB;
};

// This CPU, as `context` uses it. Throws Error if the context cannot run here.
Machine this_machine(const char* op, const Context& context);

}  // namespace deformkit::cpu

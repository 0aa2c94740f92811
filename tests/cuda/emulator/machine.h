// A test-only GPU on the host, which runs the real kernels, planner and launch code.
//
// It takes the least helpful choice that CUDA allows. Shared memory starts as NaN, an asynchronous
// copy arrives only at its wait, and one warp runs as far ahead as the
// barriers let it. It refuses misaligned addresses, divergent barriers and warps, instructions that
// the GPU lacks and launches beyond its limits. AddressSanitizer checks every access.
//
// It does not model time, the memory model's weak ordering or nvcc's code generation.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "emulator/gpus.h"

namespace emulator {

// The order in which blocks, warps and lanes run.
enum class Order { kForward, kBackward, kShuffled };

struct Launch {
  std::string name;  // The kernel's, "memset", "product" or "wait".
  int device;
  deformkit::cuda::Stream stream;
  std::int64_t blocks;
  std::int64_t shared_bytes;
  const char* type = "";  // The kernel's C++ type, mangled.
};

// A kernel or a memset. It returns its fault, or an empty string.
using Work = std::function<std::string()>;

struct Machine {
  std::vector<Gpu> gpus = {kH100};
  static inline thread_local int current = 0;
  int driver_version = 13000;
  bool is_busy = false;  // As while another process has the GPU to itself.
  bool has_code = true;  // Whether the build has this GPU's architecture.
  // Without it, the runtime may report a missing symbol rather than a missing image.
  bool misses_symbol = false;
  std::size_t largest_allocation = SIZE_MAX;
  int device_selections = 0;
  Order order = Order::kShuffled;
  std::mt19937 random{1};

  // If not negative, only this many blocks at the end of each launch run. With 0, work is recorded
  // and memory is left alone, as in a graph capture.
  std::int64_t last_blocks = -1;
  // If set, says by its index in `launches` whether work is only recorded.
  std::function<bool(int)> skips;
  // Outside the relaxed mode, a capture forbids allocations.
  bool relaxed_capture = false;
  // The index in `launches` of one that the GPU refuses.
  int refused_launch = -1;
  // A stream that holds work back, or captures it, takes this one's place.
  std::function<std::string(deformkit::cuda::Stream, const Work&)> submit =
      [](deformkit::cuda::Stream, const Work& work) { return work(); };

  std::vector<Launch> launches;
  std::map<std::pair<int, const void*>, int> allowed_shared_bytes;

  const Gpu& gpu() const { return gpus[current]; }

  // 0 to count - 1, in `order`.
  std::vector<int> arrange(int count);

  // `last_blocks`, as it applies to the work that was recorded last.
  std::int64_t blocks_to_run() const;

  int count(const std::string& name) const;
};

Machine& machine();

// Starts again, with this one GPU.
Machine& reset_machine(const Gpu& gpu = kH100, Order order = Order::kShuffled);

}  // namespace emulator

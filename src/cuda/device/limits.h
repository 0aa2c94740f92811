// The sizes that planners and kernels agree on. They are argued from the limits of registers,
// caches and shared memory, not tuned on a GPU.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/workspace.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

using WorkspaceLayout = BasicWorkspaceLayout<256>;  // Two cache lines, as cudaMalloc gives.

inline constexpr int kBlockThreads = 256;
inline constexpr int kVectorBytes = 16;

// A plan may read or write a tensor in place, a vector at a time, if its address allows that.
inline constexpr int kPlannedAlignment = kVectorBytes;

// The lanes that share a pixel or a query. With a vector each, they read a 128-byte cache line.
inline constexpr int kMaxPixelLanes = 8;

// The samples whose loads a planar kernel has in flight together: 12 vectors.
inline constexpr int kPlanarSamplesInFlight = 3;

// The shared memory that a block gets on every GPU, without a kernel attribute.
inline constexpr int64_t kDefaultSharedBytes = int64_t{48} << 10;

// The 32-bit kernels take sizes, positions and counts below this. core/sampling.h needs two spare
// bits, and a sum of two must fit as well.
inline constexpr int64_t kNarrowLimit = int64_t{1} << 29;

// The exponent of the least power of two that is at least `count`, or else is `most`.
inline int bits_to_cover(int64_t count, int64_t most) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(smaller(count, most) - 1)));
}

// Whether the GPU can add four float sums in one atomic, and may.
inline bool has_vector_atomics(DType dtype, const Context& context) {
  return context.device.capability >= 90 && dtype != DType::kFloat64 && !context.deterministic;
}

// A batch goes through the scratch in equal passes. A pass's scratch stays in half of L2 between
// its packing and its use, unless that is too little work to fill the GPU. `image_items` is the
// most things that a kernel counts in one image.
inline int64_t choose_pass_images(int64_t batch, int64_t image_bytes, int64_t image_items,
                                  const Device& device) {
  constexpr int64_t kPassBytesPerMultiprocessor = int64_t{128} << 10;
  const int64_t budget =
      larger(device.l2_bytes / 2, device.multiprocessors * kPassBytesPerMultiprocessor);
  const int64_t fitting = image_bytes == 0 ? batch : budget / image_bytes;
  const int64_t most = larger(smaller(fitting, (kNarrowLimit - 1) / larger(image_items, 1)), 1);
  return batch == 0 ? 1 : ceil_div(batch, ceil_div(batch, most));
}

}  // namespace deformkit::cuda

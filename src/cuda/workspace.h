// How a GPU's workspace is laid out, and how many images go through it at once.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/workspace.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

// Regions start on two cache lines, as what cudaMalloc gives does.
using WorkspaceLayout = BasicWorkspaceLayout<256>;

// Equal passes whose scratch stays in half of L2 between its packing and its use, unless that is
// too little work to fill the GPU.
inline int64_t choose_pass_images(int64_t batch, int64_t image_bytes, const Device& device) {
  constexpr int64_t kMaxPassImages = 65535;  // A sample names its image in 16 bits.
  constexpr int64_t kPassBytesPerMultiprocessor = int64_t{128} << 10;
  const int64_t budget =
      larger(device.l2_bytes / 2, device.multiprocessors * kPassBytesPerMultiprocessor);
  const int64_t most = std::clamp<int64_t>(budget / larger(image_bytes, 1), 1, kMaxPassImages);
  return batch == 0 ? 1 : ceil_div(batch, ceil_div(batch, most));
}

}  // namespace deformkit::cuda

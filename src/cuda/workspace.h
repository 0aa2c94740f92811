// Divides a caller's workspace into aligned parts.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "deformkit/cuda.h"

namespace deformkit::cuda {

struct Region {
  int64_t start = 0;
  int64_t bytes = 0;
};

class WorkspaceLayout {
 public:
  Region add(int64_t bytes) {
    const Region region{end_, bytes};
    end_ += round_up(bytes, kAlignment);
    return region;
  }

  // With room to align the workspace's address.
  int64_t bytes() const { return end_ == 0 ? 0 : end_ + kAlignment; }

  static void* address(Workspace workspace, Region region) {
    if (region.bytes == 0) return nullptr;
    const auto misalignment = reinterpret_cast<std::uintptr_t>(workspace.data) % kAlignment;
    return static_cast<char*>(workspace.data) + (kAlignment - misalignment) + region.start;
  }

 private:
  static constexpr int64_t kAlignment = 256;  // Two cache lines, as cudaMalloc gives.
  int64_t end_ = 0;
};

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

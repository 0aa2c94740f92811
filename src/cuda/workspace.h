// Divides a caller's workspace into aligned parts.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "deformkit/view.h"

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

}  // namespace deformkit::cuda

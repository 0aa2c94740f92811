// Divides a caller's workspace into aligned regions. A planner does so before the workspace exists.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/checks.h"

namespace deformkit {

// A part of a workspace. It starts `start` bytes after the workspace's first aligned address.
struct Region {
  int64_t start = 0;
  int64_t bytes = 0;
};

template <int64_t Alignment>
class BasicWorkspaceLayout {
 public:
  // Appends a region of as many bytes as the product of `factors`, which cannot overflow.
  Region add(std::initializer_list<int64_t> factors) {
    Region region{end_, 1};
    for (const int64_t factor : factors) region.bytes = capped_product(region.bytes, factor);
    end_ += round_up(region.bytes, Alignment);
    return region;
  }

  // The size of all regions. It is above kSizeLimit if any region's is.
  int64_t bytes() const { return end_; }

  // What to ask of the caller, whose workspace may start at any address.
  int64_t workspace_bytes() const { return end_ == 0 ? 0 : end_ + Alignment; }

  static std::byte* start_of(Workspace workspace) {
    const auto address = reinterpret_cast<std::uintptr_t>(workspace.data);
    return static_cast<std::byte*>(workspace.data) + (0 - address) % Alignment;
  }

  // Null for an empty region.
  static void* address(Workspace workspace, Region region) {
    return region.bytes == 0 ? nullptr : start_of(workspace) + region.start;
  }

 private:
  int64_t end_ = 0;
};

// Tensors that exist never need this much scratch, but expanded ones can.
inline void check_workspace_size(const char* op, int64_t bytes) {
  if (bytes <= kSizeLimit) return;
  fail(op, "this call is too large: its scratch would pass the limit of 2^48 bytes.");
}

}  // namespace deformkit

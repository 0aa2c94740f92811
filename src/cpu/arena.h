// Lays regions out in a workspace that does not exist yet.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/checks.h"
#include "cpu/machine.h"

namespace deformkit::cpu {

class Arena {
 public:
  // Reserves the product of `factors` in bytes, on a cache line, and returns the region's offset.
  int64_t reserve(std::initializer_list<int64_t> factors) {
    int64_t bytes = 1;
    for (const int64_t factor : factors) bytes = capped_product(bytes, factor);
    const int64_t offset = bytes_;
    bytes_ += round_up(bytes, kCacheLine);
    return offset;
  }

  // Above kSizeLimit if any region is.
  int64_t bytes() const { return bytes_; }

  // What to ask of the caller, whose workspace may start anywhere.
  int64_t workspace_bytes() const { return bytes_ + kCacheLine; }

  static std::byte* start_of(Workspace workspace) {
    const auto address = reinterpret_cast<std::uintptr_t>(workspace.data);
    return static_cast<std::byte*>(workspace.data) + (0 - address) % kCacheLine;
  }

 private:
  int64_t bytes_ = 0;
};

}  // namespace deformkit::cpu

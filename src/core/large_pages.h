// A hint about memory that a host has just allocated for a result, or for scratch.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace deformkit {

// Fresh memory faults once per page, and scattered samples miss the TLB. With large pages a layer
// of many offset groups runs about a tenth faster. The system may ignore the hint.
inline void prefer_large_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kPage = std::size_t{2} << 20;
  if (data == nullptr || bytes < 2 * kPage) return;
  const std::size_t skipped = (0 - reinterpret_cast<std::uintptr_t>(data)) % kPage;
  madvise(static_cast<std::byte*>(data) + skipped, (bytes - skipped) / kPage * kPage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace deformkit

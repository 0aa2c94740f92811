#include "torch/kept_pages.h"

#ifdef __linux__
#include <sys/mman.h>

#include <atomic>
#endif

namespace deformkit::binding {

#ifdef __linux__
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr std::size_t kHugePage = 2 * kMiB;
// glibc would keep a block of this size too. Beyond it, pages stay mapped but count as free memory
// until they are written again.
constexpr std::size_t kHeldBytes = 32 * kMiB;
// One huge call should not make the process look huge for ever.
constexpr std::size_t kMostBytes = 256 * kMiB;

// Nobody waits for this, so it does no harm if it is set in a forked process.
std::atomic_flag is_borrowed;
std::byte* kept = nullptr;
std::size_t kept_bytes = 0;

void replace_kept(std::size_t bytes) {
  if (kept != nullptr) munmap(kept, kept_bytes);
  kept = nullptr;
  kept_bytes = 0;
  if (bytes > kMostBytes) return;
  bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return;
  madvise(pages, bytes, MADV_HUGEPAGE);
  kept = static_cast<std::byte*>(pages);
  kept_bytes = bytes;
}

}  // namespace

BorrowedPages borrow_pages(std::size_t bytes) {
  if (is_borrowed.test_and_set()) return nullptr;
  if (bytes > kept_bytes) replace_kept(bytes);
  if (kept != nullptr) return BorrowedPages(kept, {bytes});
  is_borrowed.clear();
  return nullptr;
}

void ReturnPages::operator()(std::byte* pages) const {
  if (used_bytes > kHeldBytes) madvise(pages + kHeldBytes, kept_bytes - kHeldBytes, MADV_FREE);
  is_borrowed.clear();
}
#else
BorrowedPages borrow_pages(std::size_t /*bytes*/) { return nullptr; }

void ReturnPages::operator()(std::byte* /*pages*/) const {}
#endif

}  // namespace deformkit::binding

#include "torch/kept_pages.h"

#ifdef __linux__
#include <sys/mman.h>

#include <atomic>
#endif

namespace deformkit::binding {

#ifdef __linux__
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
// The allocator reuses smaller blocks itself.
constexpr std::size_t kFewestBytes = 2 * kHugePage;
// glibc would keep a block of this size too. Beyond it, pages stay mapped but count as free memory
// until they are written again.
constexpr std::size_t kHeldBytes = std::size_t{32} << 20;
// One huge call should not make the process look huge for ever.
constexpr std::size_t kMostBytes = std::size_t{256} << 20;

struct Mapping {
  std::size_t bytes;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

  explicit Mapping(std::size_t size) : bytes(size) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (data != MAP_FAILED) munmap(data, bytes);
  }
};

// There is no lock, which another thread could be holding at a fork.
std::atomic<Mapping*> kept = nullptr;

}  // namespace

std::shared_ptr<void> borrow_pages(std::size_t bytes) {
  if (bytes < kFewestBytes) return nullptr;
  bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  std::unique_ptr<Mapping> mapping(kept.exchange(nullptr));
  if (!mapping || mapping->bytes < bytes) {
    mapping.reset();
    if (bytes > kMostBytes) return nullptr;
    mapping = std::make_unique<Mapping>(bytes);
    if (mapping->data == MAP_FAILED) return nullptr;
    madvise(mapping->data, bytes, MADV_HUGEPAGE);
  }
  void* data = mapping->data;
  return {data, [used = mapping.release()](void* pages) {
            if (used->bytes > kHeldBytes) {
              madvise(static_cast<std::byte*>(pages) + kHeldBytes, used->bytes - kHeldBytes,
                      MADV_FREE);
            }
            delete kept.exchange(used);
          }};
}
#else
std::shared_ptr<void> borrow_pages(std::size_t /*bytes*/) { return nullptr; }
#endif

}  // namespace deformkit::binding

// The memory of a CPU workspace, which is kept from one call to the next.
//
// glibc returns large blocks to the system when they are freed. Each step of a training loop would
// then wait for its scratch to be mapped and zeroed again. A small layer would feel any allocator.
#pragma once

#include <cstddef>
#include <memory>

namespace deformkit::binding {

struct ReturnPages {
  std::size_t used_bytes;
  void operator()(std::byte* pages) const;
};
using BorrowedPages = std::unique_ptr<std::byte, ReturnPages>;

// The process's one buffer, grown to at least `bytes`. Null while another thread has it, for a size
// that is not kept, on systems other than Linux, and if memory is short.
BorrowedPages borrow_pages(std::size_t bytes);

}  // namespace deformkit::binding

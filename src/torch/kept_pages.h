// The memory of a large CPU workspace, which is kept from one call to the next.
//
// glibc returns large blocks to the system when they are freed. Each step of a training loop would
// then wait for its scratch to be mapped and zeroed again.
#pragma once

#include <cstddef>
#include <memory>

namespace deformkit::binding {

// At least `bytes`: the kept pages if they are enough, and else new ones. Once released they are
// kept in place of any others, though the system may take them back. Null for a size that is not
// kept, on systems other than Linux, and if memory is short.
std::shared_ptr<void> borrow_pages(std::size_t bytes);

}  // namespace deformkit::binding

// What the unpacked route's plan and its kernels agree on.
#pragma once

#include <cstdint>

namespace deformkit::cpu {

// How many outputs' weights are taken at once: whole microtiles of both of the route's products.
inline constexpr std::int64_t kUnpackedRows = 24;

}  // namespace deformkit::cpu

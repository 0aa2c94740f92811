// From an instruction set known at run time to one known at compile time.
#pragma once

#include <type_traits>

#include "deformkit/cpu.h"

namespace deformkit::cpu {

// Every set, in the order in which they are preferred.
inline constexpr Isa kWidestFirst[] = {Isa::kAvx512, Isa::kAvx2, Isa::kNeon, Isa::kBaseline};

// Returns `get(std::integral_constant<Isa, isa>())`, for the sets that the library has kernels for.
template <class Get>
decltype(auto) with_isa([[maybe_unused]] Isa isa, Get get) {
#if defined(DEFORMKIT_X86_KERNELS)
  if (isa == Isa::kAvx512) return get(std::integral_constant<Isa, Isa::kAvx512>());
  if (isa == Isa::kAvx2) return get(std::integral_constant<Isa, Isa::kAvx2>());
#elif defined(DEFORMKIT_NEON_KERNELS)
  if (isa == Isa::kNeon) return get(std::integral_constant<Isa, Isa::kNeon>());
#endif
  return get(std::integral_constant<Isa, Isa::kBaseline>());
}

}  // namespace deformkit::cpu

// The memory of an Accumulator.
#pragma once

#include <bit>
#include <cstdint>

#include "core/arithmetic.h"
#include "deformkit/view.h"

namespace deformkit::cuda {

// The type that sums of `dtype` are kept in.
constexpr DType real_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

struct AccumulatorPlan {
  DType dtype = DType::kFloat32;  // Of the gradient.
  bool deterministic = false;
  int64_t image_elements = 0;
  int64_t max_terms = 1;  // The most additions that one element can get.

  // The bits of one fixed-point term that leave room for the sum of them all.
  int term_bits() const {
    return 62 - static_cast<int>(std::bit_width(static_cast<std::uint64_t>(max_terms - 1)));
  }

  int64_t sum_bytes(int64_t images) const {
    return images * image_elements * element_size(real_dtype(dtype)) * (deterministic ? 2 : 1);
  }

  int64_t flag_bytes(int64_t images) const {
    return deterministic ? ceil_div(images * image_elements, 16) * 4 : 0;
  }

  int64_t bytes(int64_t images) const {
    return sum_bytes(images) + flag_bytes(images) + (deterministic ? images * 4 : 0);
  }
};

inline const char* atomics_name(const AccumulatorPlan& plan, bool vector_atomics) {
  if (plan.deterministic) return "fixed-point atomics";
  return vector_atomics ? "vector atomics" : "scalar atomics";
}

}  // namespace deformkit::cuda

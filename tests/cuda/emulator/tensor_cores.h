// `ldmatrix` and `mma.sync`, with the fragment layouts that the PTX ISA gives.
#pragma once

#include <cstdint>
#include <type_traits>

#include "emulator/numbers.h"

namespace emulator {

// ldmatrix.sync.aligned.m8n8.x4.shared.b16
void load_matrices(std::uint32_t (&words)[4], const void* row);

// mma.sync.aligned.m16n8k16.row.col.f32, on float16 or else bfloat16 operands.
void multiply_fragments(bool is_half, float (&c)[4], const std::uint32_t (&a)[4],
                        const std::uint32_t (&b)[2]);

template <class T>
void multiply_matrices(float (&sums)[4], const std::uint32_t (&left)[4], std::uint32_t right_near,
                       std::uint32_t right_far) {
  multiply_fragments(std::is_same_v<T, __half>, sums, left, {right_near, right_far});
}

}  // namespace emulator

// Tensor-core fragments. Their elements are dealt to the lanes in a scrambled order, because CUDA
// promises none. Only the shapes that the hardware has will compile.
#pragma once

#include <type_traits>

#include "emulator/block.h"
#include "emulator/numbers.h"

namespace emulator {

// The share of a matrix that one lane holds.
struct LaneShare {
  float x[8];
  const void* source;  // Of the last load, which all lanes must agree on.
  unsigned stride;
};

// Which element of a row-major matrix of `size` elements is in a lane's `slot`.
constexpr int scrambled(int lane, int slot, int size) {
  return ((slot * kLanes + lane) * 37 + 11) % size;
}

// Checks the address and stride of a matrix, and that all lanes agree on them if `converge`.
void check_matrix(const void* data, unsigned stride, unsigned element_bytes, bool converge);

void multiply_shares(LaneShare& result, const LaneShare& left, const LaneShare& right,
                     const LaneShare& sum, int depth);

float round_to_tf32(float value);

inline float to_float(__half value) { return __half2float(value); }
inline float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }
inline float to_float(float value) { return value; }

}  // namespace emulator

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

namespace precision {
struct tf32;
}  // namespace precision

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment : emulator::LaneShare {
  static_assert(M == 16 && N == 16);
  static_assert(std::is_same_v<Use, accumulator> ||
                K == (std::is_same_v<T, precision::tf32> ? 8 : 16));
  // NOLINTBEGIN(bugprone-branch-clone): K may equal M and N.
  static constexpr int kRows = std::is_same_v<Use, matrix_b> ? K : M;
  static constexpr int kColumns = std::is_same_v<Use, matrix_a> ? K : N;
  // NOLINTEND(bugprone-branch-clone)
  static constexpr int num_elements = kRows * kColumns / emulator::kLanes;

  // Where this lane's `slot` is in memory.
  static unsigned place(int slot, unsigned pitch, bool column_major) {
    const int element = emulator::scrambled(emulator::current_lane(), slot, kRows * kColumns);
    const unsigned row = element / kColumns;
    const unsigned column = element % kColumns;
    return column_major ? column * pitch + row : row * pitch + column;
  }
};

inline float __float_to_tf32(float value) { return emulator::round_to_tf32(value); }

inline void fill_fragment(emulator::LaneShare& share, float value) {
  for (float& element : share.x) element = value;
}

template <class Use, int K, class T, class Layout, class Stored>
void load_matrix_sync(fragment<Use, 16, 16, K, T, Layout>& to, const Stored* from,
                      unsigned stride) {
  static_assert(std::is_same_v<Stored, std::conditional_t<K == 8, float, T>>);
  emulator::require_capability(std::is_same_v<T, __half> ? 70 : 80, "this tensor-core type");
  emulator::check_matrix(from, stride, sizeof(Stored), false);
  to.source = from;
  to.stride = stride;
  for (int slot = 0; slot < to.num_elements; ++slot) {
    to.x[slot] =
        emulator::to_float(from[to.place(slot, stride, std::is_same_v<Layout, col_major>)]);
  }
}

template <int K>
void store_matrix_sync(float* to, const fragment<accumulator, 16, 16, K, float>& from,
                       unsigned stride, layout_t layout) {
  emulator::check_matrix(to, stride, sizeof(float), true);
  for (int slot = 0; slot < from.num_elements; ++slot) {
    to[from.place(slot, stride, layout == mem_col_major)] = from.x[slot];
  }
}

template <int K, class T, class LeftLayout, class RightLayout>
void mma_sync(fragment<accumulator, 16, 16, K, float>& result,
              const fragment<matrix_a, 16, 16, K, T, LeftLayout>& left,
              const fragment<matrix_b, 16, 16, K, T, RightLayout>& right,
              const fragment<accumulator, 16, 16, K, float>& sum) {
  emulator::multiply_shares(result, left, right, sum, K);
}

}  // namespace nvcuda::wmma

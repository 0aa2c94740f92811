#include "emulator/wmma.h"

#include <bit>
#include <cmath>
#include <cstdint>

namespace emulator {
namespace {

constexpr int kSide = 16;
constexpr std::uint32_t kTf32Bits = 0xffffe000U;

struct Matrix {
  const void* data;
  unsigned stride;

  bool operator==(const Matrix&) const = default;
};

struct Product {
  LaneShare* result;
  const LaneShare* left;
  const LaneShare* right;
  const LaneShare* sum;
  int depth;
};

// The hardware ignores the bits that TF32 lacks. No 16-bit value has them.
float truncated(float value) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & kTf32Bits);
}

bool same_source(const LaneShare& a, const LaneShare& b) {
  return Matrix{a.source, a.stride} == Matrix{b.source, b.stride};
}

const char* compare_matrices(const LaneArguments& lanes) {
  for (const void* lane : lanes) {
    if (*static_cast<const Matrix*>(lane) != *static_cast<const Matrix*>(lanes[0])) {
      return "the lanes of a warp store a fragment to different addresses";
    }
  }
  return nullptr;
}

const char* multiply(const LaneArguments& lanes) {
  const auto& first = *static_cast<const Product*>(lanes[0]);
  const int depth = first.depth;
  float left[kSide * kSide];
  float right[kSide * kSide];
  float sum[kSide * kSide];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = *static_cast<const Product*>(lanes[lane]);
    if (!same_source(*own.left, *first.left) || !same_source(*own.right, *first.right)) {
      return "the lanes of a warp loaded a fragment from different addresses";
    }
    for (int slot = 0; slot < kSide * depth / kLanes; ++slot) {
      const int element = scrambled(lane, slot, kSide * depth);
      left[element] = truncated(own.left->x[slot]);
      right[element] = truncated(own.right->x[slot]);
    }
    for (int slot = 0; slot < 8; ++slot) sum[scrambled(lane, slot, 256)] = own.sum->x[slot];
  }
  for (int row = 0; row < kSide; ++row) {
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < kSide; ++column) {
        sum[row * kSide + column] += left[row * depth + k] * right[k * kSide + column];
      }
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    LaneShare& result = *static_cast<const Product*>(lanes[lane])->result;
    for (int slot = 0; slot < 8; ++slot) result.x[slot] = sum[scrambled(lane, slot, 256)];
  }
  return nullptr;
}

}  // namespace

void check_matrix(const void* data, unsigned stride, unsigned element_bytes, bool converge) {
  check_aligned(data, 32);
  if (stride * element_bytes % 16 != 0) fault("a fragment's stride is not a multiple of 16 bytes");
  Matrix matrix{data, stride};
  if (converge) join_warp(compare_matrices, &matrix);
}

void multiply_shares(LaneShare& result, const LaneShare& left, const LaneShare& right,
                     const LaneShare& sum, int depth) {
  Product product{&result, &left, &right, &sum, depth};
  join_warp(multiply, &product);
}

float round_to_tf32(float value) {
  if (!std::isfinite(value)) return value;
  return truncated(std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) + 0x1000U));
}

}  // namespace emulator

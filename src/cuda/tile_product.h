// A block's product of two tiles in shared memory, on tensor cores or with FMA, and its pipeline.
//
// The result has kTileRows rows and up to max_tile_columns() columns. The 8 warps stand 2 by 4, and
// each owns 32 rows of every fourth strip of 16 columns, so a narrow result idles no more warps
// than it must. Strips from `columns` on are neither read nor written.
#pragma once

#include <type_traits>

#include "cuda/conv_plan.h"
#include "cuda/conv_tiles.h"
#include "cuda/launch.h"

namespace deformkit::cuda {

inline constexpr int kStrip = 16;

// Operands are stored as [row or column][depth], or as [depth][row or column] if `DepthOuter`.
template <class T, bool DepthOuter>
struct TileShape {
  using Real = RealOf<T>;
  static constexpr int kSize = kVectorSize<T>;
  static constexpr int kDepth = kStepVectors * kSize;
  static constexpr int kColumns = max_tile_columns(sizeof(T));
  static constexpr int kStrips = kColumns / (4 * kStrip);  // For each warp.
  static constexpr int kLeftVectors = DepthOuter ? kTileRows / kSize : kStepVectors;
  static constexpr int kRightVectors = DepthOuter ? kColumns / kSize : kStepVectors;
  static constexpr int kLeftStride = (kLeftVectors + 1) * kSize;
  static constexpr int kRightStride = (kRightVectors + 1) * kSize;
  static_assert(!DepthOuter || kDepth * row_bytes(kLeftVectors) <= kLeftBytes);
  static_assert(!DepthOuter ||
                kLeftBytes + kDepth * row_bytes(kRightVectors) <= stage_bytes(sizeof(T)));

  static DEFORMKIT_DEVICE T* left(int stage) {
    return reinterpret_cast<T*>(shared_memory() + stage * stage_bytes(sizeof(T)));
  }
  static DEFORMKIT_DEVICE T* right(int stage) { return left(stage) + kLeftBytes / sizeof(T); }

  static DEFORMKIT_DEVICE int at(int line, int depth, int stride) {
    return DepthOuter ? depth * stride + line : line * stride + depth;
  }
  static DEFORMKIT_DEVICE int warp_row() { return warp_index() % 2 * 32; }
  static DEFORMKIT_DEVICE int warp_column(int strip) {
    return (strip * 4 + warp_index() / 2) * kStrip;
  }
};

// A finished product in shared memory, where it overlays the stages.
template <class Real>
struct ResultTile {
  bool column_major;
  int stride;

  DEFORMKIT_DEVICE ResultTile(bool by_columns, int columns)
      : column_major(by_columns), stride((by_columns ? kTileRows : columns) + kVectorSize<Real>) {}

  DEFORMKIT_DEVICE Real& operator()(int row, int column) const {
    return reinterpret_cast<Real*>(
        shared_memory())[column_major ? column * stride + row : row * stride + column];
  }
};

template <class T, bool DepthOuter>
class TensorCoreProduct : public TileShape<T, DepthOuter> {
  using Shape = TileShape<T, DepthOuter>;
  using Core = TensorCore<T, DepthOuter>;

 public:
  DEFORMKIT_DEVICE explicit TensorCoreProduct(int columns) : columns_(columns) {
    DEFORMKIT_UNROLL
    for (int i = 0; i < 2 * Shape::kStrips; ++i) Core::clear(sums_[i / 2][i % 2]);
  }

  DEFORMKIT_DEVICE void add(int stage) {
    if (Shape::warp_column(0) >= columns_) return;
    DEFORMKIT_NO_UNROLL
    for (int depth = 0; depth < Shape::kDepth; depth += Core::kDepth) {
      typename Core::Left lefts[2];
      DEFORMKIT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int at = Shape::at(Shape::warp_row() + half * 16, depth, Shape::kLeftStride);
        Core::load(lefts[half], Shape::left(stage) + at, Shape::kLeftStride);
      }
      DEFORMKIT_UNROLL
      for (int strip = 0; strip < Shape::kStrips; ++strip) {
        if (Shape::warp_column(strip) >= columns_) continue;
        typename Core::Right strip_values;
        const int at = Shape::at(Shape::warp_column(strip), depth, Shape::kRightStride);
        Core::load(strip_values, Shape::right(stage) + at, Shape::kRightStride);
        Core::multiply_add(sums_[strip][0], lefts[0], strip_values);
        Core::multiply_add(sums_[strip][1], lefts[1], strip_values);
      }
    }
  }

  DEFORMKIT_DEVICE void store(const ResultTile<float>& result) const {
    DEFORMKIT_UNROLL
    for (int i = 0; i < 2 * Shape::kStrips; ++i) {
      if (Shape::warp_column(i / 2) >= columns_) continue;
      Core::store(&result(Shape::warp_row() + i % 2 * 16, Shape::warp_column(i / 2)),
                  sums_[i / 2][i % 2], result.stride, result.column_major);
    }
  }

 private:
  int columns_;
  typename Core::Sum sums_[Shape::kStrips][2];
};

// A lane has 4 rows by 4 columns of each strip. They are neighbours if a vector runs along them,
// and otherwise as far apart as puts the lanes' rows in different banks.
template <class Real, bool DepthOuter>
class FmaProduct : public TileShape<Real, DepthOuter> {
  using Shape = TileShape<Real, DepthOuter>;
  static constexpr int kSize = Shape::kSize;

 public:
  DEFORMKIT_DEVICE explicit FmaProduct(int columns) : columns_(columns) {}

  DEFORMKIT_DEVICE void add(int stage) {
    if (Shape::warp_column(0) >= columns_) return;
    const Real* left = Shape::left(stage) + Shape::at(row(0), 0, Shape::kLeftStride);
    const Real* right = Shape::right(stage) + Shape::at(column(0, 0), 0, Shape::kRightStride);
    DEFORMKIT_NO_UNROLL
    for (int depth = 0; depth < Shape::kDepth; depth += kSize) {
      Real lefts[4][kSize];
      load(left + Shape::at(0, depth, Shape::kLeftStride), Shape::kLeftStride, kRowStep, lefts);
      DEFORMKIT_UNROLL
      for (int strip = 0; strip < Shape::kStrips; ++strip) {
        if (Shape::warp_column(strip) >= columns_) continue;
        Real rights[4][kSize];
        load(right + Shape::at(strip * 4 * kStrip, depth, Shape::kRightStride), Shape::kRightStride,
             kColumnStep, rights);
        add_products(lefts, rights, sums_[strip]);
      }
    }
  }

  DEFORMKIT_DEVICE void store(const ResultTile<Real>& result) const {
    DEFORMKIT_UNROLL
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
      if (Shape::warp_column(strip) >= columns_) continue;
      DEFORMKIT_UNROLL
      for (int i = 0; i < 16; ++i) result(row(i / 4), column(strip, i % 4)) = sums_[strip][i];
    }
  }

 private:
  static constexpr int kRowStep = DepthOuter ? 1 : 8;
  static constexpr int kColumnStep = DepthOuter ? 1 : 4;

  static DEFORMKIT_DEVICE int row(int index) {
    return Shape::warp_row() + lane_index() % 8 * (DepthOuter ? 4 : 1) + index * kRowStep;
  }
  static DEFORMKIT_DEVICE int column(int strip, int index) {
    return Shape::warp_column(strip) + lane_index() / 8 * (DepthOuter ? 4 : 1) +
           index * kColumnStep;
  }

  // Four rows or columns, `step` apart, one vector deep.
  static DEFORMKIT_DEVICE void load(const Real* from, int stride, int step,
                                    Real (&lines)[4][kSize]) {
    DEFORMKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (DepthOuter) {
        const int depth = i % kSize;
        Real values[kSize];
        widen_vector<Real>(load_vector(from + depth * stride + (i - depth)), values);
        DEFORMKIT_UNROLL
        for (int line = 0; line < kSize; ++line) lines[i - depth + line][depth] = values[line];
      } else {
        widen_vector<Real>(load_vector(from + i * step * stride), lines[i]);
      }
    }
  }

  static DEFORMKIT_DEVICE void add_products(const Real (&lefts)[4][kSize],
                                            const Real (&rights)[4][kSize], Real (&sums)[16]) {
    DEFORMKIT_UNROLL
    for (int depth = 0; depth < kSize; ++depth) {
      DEFORMKIT_UNROLL
      for (int i = 0; i < 16; ++i) sums[i] += lefts[i / 4][depth] * rights[i % 4][depth];
    }
  }

  int columns_;
  Real sums_[Shape::kStrips][16] = {};
};

// One way to multiply. A kernel is compiled to a trap where the architecture does not offer it.
template <class Element, bool UsesTensorCores>
struct Math {
  using T = Element;
  static constexpr bool kAvailable = !UsesTensorCores || TensorCore<T, false>::kAvailable;
  static constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : 2;
  template <bool DepthOuter>
  using Product = std::conditional_t<UsesTensorCores, TensorCoreProduct<T, DepthOuter>,
                                     FmaProduct<T, DepthOuter>>;
};

template <class Visit>
void with_math(const ConvPlan& plan, Visit visit) {
  if (plan.operand == DType::kFloat16) return visit(Math<Half, true>{});
  if (plan.operand == DType::kBFloat16) return visit(Math<BFloat16, true>{});
  if (plan.operand == DType::kFloat64) return visit(Math<double, false>{});
  if (plan.tensor_cores) return visit(Math<float, true>{});
  visit(Math<float, false>{});
}

// Keeps `facts`, which all threads agree on, in shared memory. Ends in a barrier.
template <class Facts>
DEFORMKIT_DEVICE const Facts& share(const Facts& facts, const TilePlan& tiles) {
  static_assert(sizeof(Facts) <= kTileFactsBytes);
  auto* shared = reinterpret_cast<Facts*>(shared_memory() + tiles.shared_bytes - kTileFactsBytes);
  if (thread_index() == 0) *shared = facts;
  sync_block();
  return *shared;
}

// The part of a matrix in global memory that starts at a tile's corner.
struct MatrixCorner {
  const Vector* data;
  int64_t stride;  // In vectors.
  int64_t rows;
  int64_t vectors;
};

// Starts to copy `rows` rows of `Vectors` vectors to shared memory, with zeros past the edges.
template <int Vectors>
DEFORMKIT_DEVICE void copy_tile(void* to, int rows, const MatrixCorner& from) {
  const int vector = thread_index() % Vectors;
  const int filled = vector < from.vectors ? static_cast<int>(smaller(rows, from.rows)) : 0;
  DEFORMKIT_NO_UNROLL
  for (int row = thread_index() / Vectors; row < rows; row += kBlockThreads / Vectors) {
    Vector* place = static_cast<Vector*>(to) + row * (Vectors + 1) + vector;
    if (row < filled) {
      copy_async(place, from.data + row * from.stride + vector);
    } else {
      store_vector(place, zero_vector());
    }
  }
}

// Sums `steps` products and leaves the result in shared memory, visible to the whole block. While
// one step multiplies, the next one's operands are on their way:
//     copy(step, stage)   starts asynchronous copies into a stage
//     fetch(step)         starts loads into registers; the block is just past a barrier
//     put(stage)          writes what was fetched to a stage
// No thread may still be reading the stages when this starts.
template <class Product, class Result, class Copy, class Fetch, class Put>
DEFORMKIT_DEVICE void multiply_tiles(int columns, int stages, int64_t steps, const Result& result,
                                     Copy copy, Fetch fetch, Put put) {
  Product product(columns);
  DEFORMKIT_NO_UNROLL
  for (int64_t step = -1; step < steps; ++step) {
    const int stage = static_cast<int>(step) & (stages - 1);
    if (step >= 0) {
      if (stages == 1) {
        sync_block();
        copy(step, stage);
      }
      put(stage);
      wait_for_copies();
      sync_block();
    }
    if (step + 1 < steps) {
      if (stages == 2) copy(step + 1, stage ^ 1);
      fetch(step + 1);
    }
    if (step >= 0) product.add(stage);
  }
  sync_block();
  product.store(result);
  sync_block();
}

}  // namespace deformkit::cuda

// The sizes that the convolution's planner and kernels agree on. They are argued from the limits of
// registers and shared memory, not tuned on a GPU.
#pragma once

#include "core/arithmetic.h"
#include "deformkit/view.h"

namespace deformkit::cuda {

inline constexpr int kBlockThreads = 256;
inline constexpr int kVectorBytes = 16;

// ---- The matrix kernels

// Rows of a block's result. With 128 columns, a thread has 32 sums, and registers left for the
// 8 vectors of corners in flight, within the 128 that let two blocks share a multiprocessor.
inline constexpr int kTileRows = 64;

// A float64 sum takes two registers.
DEFORMKIT_INLINE constexpr int max_tile_columns(int element_bytes) {
  return element_bytes == 8 ? 64 : 128;
}

// A step of the product is one 128-byte cache line deep.
inline constexpr int kStepVectors = 8;

// Rows in shared memory end in a spare vector, so that those of a warp fall in different banks.
DEFORMKIT_INLINE constexpr int row_bytes(int vectors) { return (vectors + 1) * kVectorBytes; }

// A stage holds one step of both operands. Stored the other way round, neither is larger.
inline constexpr int kLeftBytes = kTileRows * row_bytes(kStepVectors);

DEFORMKIT_INLINE constexpr int stage_bytes(int element_bytes) {
  return kLeftBytes + max_tile_columns(element_bytes) * row_bytes(kStepVectors);
}

// Samples that the table holds for each of a tile's pixels. A step needs up to 8. With 9, a 3x3
// kernel fills the table once, and it still fits 48 KiB beside one stage.
inline constexpr int kTableSlots = 9;
inline constexpr int kTableEntries = kTableSlots * kTileRows;

DEFORMKIT_INLINE constexpr int table_bytes(int element_bytes) {
  return kTableEntries * (element_bytes == 8 ? 48 : 32);
}

// The end of shared memory holds what a block knows of its tile, which would otherwise take up
// the same registers in every thread.
inline constexpr int kTileFactsBytes = 128;

// ---- The direct kernels

// A thread takes whole groups, of up to this many inputs and this many outputs in all.
inline constexpr int kBundle = 4;

}  // namespace deformkit::cuda

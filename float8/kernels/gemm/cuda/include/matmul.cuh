// What every product is told, however it reads x and the weight: out [m, n] = x [m, k] @ (weight [n, k] * scale).T.
//
// Macros: DENSE, FP8      the types of the result and of the weight
//         BLOCK_COLUMNS   the scale changes along k after this many columns, or never if it is 0
//         GROUPED         the weight is a stack of experts, and each group of x's rows has its own
//         RESIDENT        how many blocks a multiprocessor holds
//         SHARED_BYTES    the block's shared memory
#pragma once
#include "formats.cuh"

constexpr bool BLOCK_SCALES = BLOCK_COLUMNS > 0;

struct Matmul {
  const float* scale;
  const u16* bias;  // [groups, n]
  u16* out;
  const int* offsets;  // where each group's rows end. Rows after the last group give zeros
  int m, n, k, groups;
  int block_rows, scale_group_stride, scale_row_stride, scale_column_stride;
};

// Rows past the end have the last row's.
inline const float* scales_of_row(const Matmul& a, int group, int weight_row) {
  const float* grid = a.scale + i64(group) * a.scale_group_stride;
  return grid + i64(u32(min(weight_row, a.n - 1)) / a.block_rows) * a.scale_row_stride;
}

// Steps past the end have the last block.
template <int STEP>
inline int block_of_step(const Matmul& a, u32 step) {
  return min(step, (a.k - 1u) / STEP) / (BLOCK_SCALES ? BLOCK_COLUMNS / STEP : 1);
}

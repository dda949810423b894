// Where Hopper's two products find the weight's scales.
#pragma once
#include "ring.cuh"

constexpr bool BLOCK_SCALES = BLOCK_STEPS > 0;

// Rows past the end have the last row's.
template <class Arguments>
inline const float* scales_of_row(const Arguments& a, int weight_row) {
  return a.scale + i64(u32(min(weight_row, a.n - 1)) / a.block_rows) * a.scale_row_stride;
}

// Steps past the end have the last block.
template <class Arguments>
inline int block_of_step(const Arguments& a, u32 step) {
  return min(step, (a.k - 1u) / STEP) / (BLOCK_SCALES ? BLOCK_STEPS : 1);
}

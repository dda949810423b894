// Copies each token's row of x to its TOP_K places in sorted order, and its scales too if it has any.
//
// Macros: TOP_K
#include "ptx.cuh"

struct Arguments {
  const uint4* x;
  const float* scale;
  const int* positions;
  uint4* out;
  float* out_scale;  // column-major
  i64 scale_row_stride, scale_column_stride;
  int tokens, row_vectors, scale_columns;  // a row has no more scales than vectors
};

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS) scatter_rows(const Arguments a) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, token = index / a.row_vectors;
  const int column = index % a.row_vectors;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= a.tokens) return;

  const uint4 vector = a.x[index];
  const bool has_scale = column < a.scale_columns;
  const float scale = has_scale ? a.scale[token * a.scale_row_stride + column * a.scale_column_stride] : 0.f;
  int rows[TOP_K];  // all at once, since no load can overtake a store
#pragma unroll
  for (int i = 0; i < TOP_K; ++i) rows[i] = a.positions[token * TOP_K + i];
#pragma unroll
  for (const i64 row : rows) {
    a.out[row * a.row_vectors + column] = vector;
    if (has_scale) a.out_scale[i64(column) * a.tokens * TOP_K + row] = scale;
  }
}

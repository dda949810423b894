// From a float32 sum to a result: the scales that the main loop has not applied, then the bias. The caller rounds once.
#pragma once
#include "matmul.cuh"

// Of one column of the result, which is one row of the weight.
struct Epilogue {
  float scale;
  u16 bias;

  static Epilogue load(const Matmul& a, int group, int column) {
    const u16 bias = a.bias ? a.bias[i64(group) * a.n + u32(min(column, a.n - 1))] : 0;
    return {BLOCK_SCALES ? 1.f : *scales_of_row(a, group, column), bias};
  }

  float apply(float sum, float x_scale = 1.f) const { return fmaf(sum * x_scale, scale, DENSE::widen(bias)); }
};

// The rows that belong to no group. Each block's first `threads` threads call this.
inline void zero_leftover_rows(const Matmul& a, int threads) {
  const i64 first = i64(min(max(a.offsets[a.groups - 1], 0), a.m)) * a.n + i64(blockIdx.x) * threads + threadIdx.x;
  for (i64 i = first; i < i64(a.m) * a.n; i += i64(gridDim.x) * threads) a.out[i] = 0;
}

// From a float32 sum to a result: the scales that the main loop has not applied, then the bias. The caller rounds once.
#pragma once
#include "matmul.cuh"

// Of one column of the result, which is one row of the weight.
struct Epilogue {
  float scale;
  u16 bias;

  static Epilogue load(const Matmul& a, int column) {
    return {BLOCK_SCALES ? 1.f : *scales_of_row(a, column), a.bias ? a.bias[u32(min(column, a.n - 1))] : u16(0)};
  }

  float apply(float sum, float x_scale = 1.f) const { return fmaf(sum * x_scale, scale, DENSE::widen(bias)); }
};

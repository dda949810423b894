// The grid of scales.
#pragma once
#include "vectors.h"

struct Grid {
  float* scales;
  i64 row_stride, column_stride, block_rows, block_columns;

  float* of_row(i64 row) const { return scales + row / block_rows * row_stride; }
};

// Walks along a row from some column on, and gives each element its scale.
class ScalesOfRow {
 public:
  ScalesOfRow(const Grid& grid, i64 row, i64 column)
      : scale(grid.of_row(row) + column / grid.block_columns * grid.column_stride),
        left(grid.block_columns - column % grid.block_columns),
        stride(grid.column_stride),
        width(grid.block_columns) {}

  __attribute__((always_inline)) Values next(int count) {
    if (left == 0) scale += stride, left = width;
    if (__builtin_expect(left >= count, 1)) return left -= count, Values{broadcast(*scale), broadcast(*scale)};
    float each[STEP] = {};
    for (int i = 0; i < count; ++i, --left) {
      if (left == 0) scale += stride, left = width;
      each[i] = *scale;
    }
    return {load<Floats>(each), load<Floats>(each + LANES)};
  }

 private:
  const float* scale;
  i64 left, stride, width;
};

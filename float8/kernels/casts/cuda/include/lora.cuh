// What the two passes of a merge share.
//
// Macros: DENSE, FP8                  the types of the factors and of the weight
//         BLOCK_ROWS, BLOCK_COLUMNS   what shares a scale
//         ALIGNED                     every row and every block of scales starts and ends on a whole vector of eight
#pragma once
#include "vectors.cuh"

constexpr int MOST_ADAPTERS = 64;

struct Adapter {
  const DENSE::Bits *up, *down;
  int rank;
  float strength;
};

struct Arguments {
  const u8* codes;
  const float* scale;
  u8* new_codes;
  float* new_scale;  // starts as a copy of `scale`
  const u64* seed;
  i64 first_index;
  u32 rows, columns, grid_columns, adapter_count;
  Adapter adapters[MOST_ADAPTERS];
};

// How many of the eight values from an existing column on exist, at least.
inline int count_from(const Arguments& a, u32 column) { return ALIGNED ? 8 : a.columns - column; }

inline i64 block_of(const Arguments& a, u32 row, u32 column) {
  return i64(row / BLOCK_ROWS) * a.grid_columns + column / BLOCK_COLUMNS;
}

// The product of two 16-bit floats is exact, so fusing it changes nothing.
inline float add_product(float sum, float up, float down) {
  return is_same<DENSE, FP32> ? sum + up * down : fmaf(up, down, sum);
}

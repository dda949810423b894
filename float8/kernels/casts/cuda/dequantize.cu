// out [rows, columns] = codes * scale, rounded once from float32. A block does one stretch of a few rows.
//
// Macros: DENSE, FP8   the types of the result and of the codes
//         ALIGNED      every row and every block of scales starts and ends on a whole vector of eight
#include "vectors.cuh"

struct Arguments {
  const u8* codes;
  const float* scale;
  DENSE::Bits* out;
  i64 codes_stride, scale_row_stride, scale_column_stride;
  u32 rows, columns, block_rows, block_columns;
};

constexpr int THREADS = 128, ROWS = 4, STRETCH = THREADS * 8;

// Left to itself, the compiler would spill a scale for each value to keep more blocks resident.
extern "C" __global__ void __launch_bounds__(THREADS, ALIGNED ? 8 : 4) dequantize(const Arguments a) {
  const u32 stretches = (a.columns + STRETCH - 1) / STRETCH;
  const u32 first_row = blockIdx.x / stretches * ROWS, column = blockIdx.x % stretches * STRETCH + threadIdx.x * 8;
  wait_for_previous_kernel();
  if (column >= a.columns) return;
  const int count = a.columns - column;

  uint2 codes[ROWS];
  float scales[ROWS][8];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const u32 row = min(first_row + r, a.rows - 1);
    codes[r] = load_codes<ALIGNED>(a.codes + row * a.codes_stride + column, count);
    const float* row_scales = a.scale + row / a.block_rows * a.scale_row_stride;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 source = ALIGNED ? column : min(column + i, a.columns - 1);
      scales[r][i] = row_scales[source / a.block_columns * a.scale_column_stride];
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    float values[8];
    decode_eight<FP8>(codes[r], values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= scales[r][i];
    if (first_row + r < a.rows)
      store_dense<DENSE, ALIGNED>(a.out + i64(first_row + r) * a.columns + column, count, values);
  }
}

// Quantizes the columns of x [matrices, rows, columns] and stores them as rows, padded with zeros to whole tiles. From
// the same read it quantizes the rows of x times its matrix's factors. find_amax.cu has run before.
//
// Each thread holds a square of 8 x 8 values, so it has eight of a row and eight of a column with no exchange. A warp's
// squares lie 8 down and 4 across, so that every access covers whole sectors of 32 bytes.
//
// Macros: those of find_amax.cu
#include "gradient_casts.cuh"
#include "tiles.cuh"

struct Arguments {
  const DENSE::Bits* x;
  const float *factors, *column_amax, *row_amax;
  u8 *column_codes, *row_codes;
  float *column_scale, *row_scale;
  int rows, columns, padded_rows;
};

constexpr int THREADS = 256, SIDE = 128;

// Fits one of a matrix's `count` rows or columns. Of the tiles that it crosses, the first stores its scale.
inline Divisor fit_line(const float* amax, float* scale, i64 matrix, int index, int count, bool is_first_tile) {
  const Fit fit = Fit::to(index < count ? amax[matrix * count + index] : 0.f);
  if (is_first_tile && index < count) scale[matrix * count + index] = fit.scale;
  return fit.divisor();
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_columns(const Arguments a) {
  const Tile<SIDE, SIDE> tile(blockIdx.x, a.rows, a.columns);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row_in_tile = warp / 4 * 64 + lane / 4 * 8, column_in_tile = warp % 4 * 32 + lane % 4 * 8;
  const int row = tile.row + row_in_tile, column = tile.column + column_in_tile;
  const i64 corner = (tile.matrix * a.rows + row) * a.columns + column;
  const auto count_in_row = [&](int i) { return row + i < a.rows ? a.columns - column : 0; };
  let_next_kernel_start();
  wait_for_previous_kernel();

  DenseEight<DENSE> held[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    held[i] = DenseEight<DENSE>::load<ALIGNED>(a.x + corner + i64(i) * a.columns, count_in_row(i));

  __shared__ alignas(Divisor) u8 memory[2 * SIDE * sizeof(Divisor)];  // a shared variable can have no constructor
  Divisor *of_columns = reinterpret_cast<Divisor*>(memory), *of_rows = of_columns + SIDE;
  if (const int own = threadIdx.x % SIDE; threadIdx.x < SIDE)
    of_columns[own] = fit_line(a.column_amax, a.column_scale, tile.matrix, tile.column + own, a.columns, !tile.row);
  else if constexpr (WITH_ROWS)
    of_rows[own] = fit_line(a.row_amax, a.row_scale, tile.matrix, tile.row + own, a.rows, !tile.column);
  __syncthreads();

  u8* column_codes = a.column_codes + (tile.matrix * a.columns + column) * a.padded_rows + row;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float of_row[8];  // the compiler widens only the one that is used
      held[i].widen(of_row);
      values[i] = of_row[j];
    }
    const uint2 codes = encode(values, of_columns[column_in_tile + j]);
    if (column + j < a.columns) store_codes<true>(column_codes + i64(j) * a.padded_rows, 8, codes);
  }

  if constexpr (WITH_ROWS) {
    float factors[8];
    load_factors(a.factors + tile.matrix * a.columns + column, a.columns - column, factors);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (u32& word : held[i].words) asm volatile("" : "+r"(word));  // or all 64 stay widened, in twice the registers
      float values[8];
      held[i].widen(values);
      multiply(values, factors);
      const uint2 codes = encode(values, of_rows[row_in_tile + i]);
      store_codes<ALIGNED>(a.row_codes + corner + i64(i) * a.columns, count_in_row(i), codes);
    }
  }
}

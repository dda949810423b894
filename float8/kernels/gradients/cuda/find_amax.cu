// The first pass of quantize_columns.cu. It finds the largest magnitude of each column of x [matrices, rows, columns],
// and of each row of x times its matrix's factors. The results start as zeros.
//
// Macros: DENSE      the type of x
//         WITH_ROWS  the rows are wanted too
//         and those of gradient_casts.cuh
#include "gradient_casts.cuh"
#include "tiles.cuh"

struct Arguments {
  const DENSE::Bits* x;
  const float* factors;
  float *column_amax, *row_amax;
  int rows, columns;
};

constexpr int THREADS = 256, WARPS = THREADS / 32, TILE_ROWS = 128, TILE_COLUMNS = 256;
constexpr int WARP_ROWS = TILE_ROWS / WARPS, ROWS_IN_FLIGHT = 4;

// Magnitudes are ordered as their bits are, with NaN last. So the order in which tiles arrive does not matter.
inline void raise_to(float* amax, u32 magnitude) { atomicMax(reinterpret_cast<u32*>(amax), magnitude); }

extern "C" __global__ void __launch_bounds__(THREADS) find_amax(const Arguments a) {
  // The end of x was written last, and may still be in L2. The start is then there for the second pass.
  const Tile<TILE_ROWS, TILE_COLUMNS> tile(gridDim.x - 1 - blockIdx.x, a.rows, a.columns);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = tile.row + warp * WARP_ROWS, column = tile.column + lane * 8;
  const DENSE::Bits* x = a.x + (tile.matrix * a.rows + row) * a.columns + column;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float factors[8], column_amax[8] = {};
  if constexpr (WITH_ROWS) load_factors(a.factors + tile.matrix * a.columns + column, a.columns - column, factors);
  u32 row_amax = 0;  // of the warp's row that has this lane's number
#pragma unroll 1
  for (int first = 0; first < WARP_ROWS; first += ROWS_IN_FLIGHT) {
    DenseEight<DENSE> held[ROWS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      const int count = row + first + i < a.rows ? a.columns - column : 0;
      held[i] = DenseEight<DENSE>::load<ALIGNED>(x + i64(first + i) * a.columns, count);
    }
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      float values[8];
      held[i].widen(values);
#pragma unroll
      for (int j = 0; j < 8; ++j) column_amax[j] = max_keeping_nan(column_amax[j], fabsf(values[j]));
      if constexpr (WITH_ROWS) {
        multiply(values, factors);
        const u32 amax = __reduce_max_sync(ALL_LANES, __float_as_uint(amax_of(values)));
        if (lane == first + i) row_amax = amax;
      }
    }
  }
  if (WITH_ROWS && lane < WARP_ROWS && row + lane < a.rows)
    raise_to(a.row_amax + tile.matrix * a.rows + row + lane, row_amax);

  alignas(16) __shared__ float amax_of_warps[WARPS][TILE_COLUMNS];
#pragma unroll
  for (int j = 0; j < 8; ++j) amax_of_warps[warp][lane * 8 + j] = column_amax[j];
  __syncthreads();
  float amax = 0.f;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) amax = max_keeping_nan(amax, amax_of_warps[other][threadIdx.x]);
  if (const int own_column = tile.column + threadIdx.x; own_column < a.columns)
    raise_to(a.column_amax + tile.matrix * a.columns + own_column, __float_as_uint(amax));
}

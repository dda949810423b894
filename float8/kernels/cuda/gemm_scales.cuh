// How gemm.cu reads scales that change along k.
#pragma once
#include "gemm.cuh"

// The first tile's scales come from far away, and nothing else would hide that.
inline void prefetch_scales(const Arguments& a, Tile tile, int first_step) {
  const i64 block = block_of_step(a, first_step + threadIdx.x);
  if (threadIdx.x < TILE_N) prefetch_to_l2(scales_of_row(a, tile.column + threadIdx.x) + block * a.scale_column_stride);
}

constexpr int FACTORS = 2 * PIECES * SCALE_RUNS;

// The products of x's and the weight's block scales. The four lanes that hold the same rows each load them for one of
// every four steps, a round ahead. So nothing waits for memory, and the grids may have any layout.
struct BlockScales {
  // Narrow tiles have quick steps, and registers to spare.
  static constexpr int DEPTH = PIECES * TILE_N > 128 ? 1 : PIECES * TILE_N > 64 ? 2 : 4, ROUND = 4 * DEPTH;
  u32 x_rows[2 * PIECES];  // no GPU holds 2^32 scales of x
  const float* weight_rows[SCALE_RUNS];
  float next_x[DEPTH][2 * PIECES], next_weight[DEPTH][SCALE_RUNS], products[DEPTH][FACTORS];

  void start_tile(const Arguments& a, Tile tile, int first_step, const Consumer& me) {
    if constexpr (!BLOCK_SCALES) return;
    const int first_row = tile.row + me.first_row() + me.row;
#pragma unroll
    for (int r = 0; r < 2 * PIECES; ++r)
      x_rows[r] = u32(min(first_row + r / 2 * 64 + r % 2 * 8, a.m - 1)) * a.x_scale_row_stride;
#pragma unroll
    for (int run = 0; run < SCALE_RUNS; ++run) weight_rows[run] = scales_of_row(a, tile.column + run * SCALE_RUN);
    request_round(a, first_step, me);
  }

  void request_round(const Arguments& a, int first_step, const Consumer& me) {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      const u32 block = block_of_step(a, first_step + 4 * d + me.lane % 4);
#pragma unroll
      for (int r = 0; r < 2 * PIECES; ++r) next_x[d][r] = a.x_scale[x_rows[r] + block * a.x_scale_column_stride];
#pragma unroll
      for (int run = 0; run < SCALE_RUNS; ++run)
        next_weight[d][run] = weight_rows[run][wide_product(block, a.scale_column_stride)];
    }
  }

  // A factor for each of the thread's rows and each run of columns. `step` counts up from 0.
  void take(float (&factors)[FACTORS], const Arguments& a, int first_step, int step, const Consumer& me) {
    if (step % 4 == 0) {
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
#pragma unroll
        for (int i = 0; i < FACTORS; ++i) {
          if (step % ROUND == 0) products[d][i] = next_x[d][i / SCALE_RUNS] * next_weight[d][i % SCALE_RUNS];
          else if (d + 1 < DEPTH) products[d][i] = products[d + 1][i];
        }
    }
#pragma unroll
    for (int i = 0; i < FACTORS; ++i) factors[i] = __shfl_sync(ALL_LANES, products[0][i], step, 4);
    if (step % ROUND == 0) request_round(a, first_step + step + ROUND, me);
  }
};

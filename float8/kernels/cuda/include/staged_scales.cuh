// Scales that are too many for a consumer to load itself. A block's last two warps copy them into each stage.
#pragma once
#include "pipeline.cuh"
#include "scheduler.cuh"

constexpr int SCALE_THREADS = 64;

// The scales of a stage's weights, in cells that never straddle two blocks.
template <int STAGE_ROWS, int STAGE_COLUMNS, int ROWS_OF_CELL, int COLUMNS_OF_CELL, bool IS_COLUMN_MAJOR = false>
struct alignas(16) StagedScales {
  static constexpr int HEIGHT = STAGE_ROWS / ROWS_OF_CELL, WIDTH = STAGE_COLUMNS / COLUMNS_OF_CELL;
  static constexpr int CELLS = HEIGHT * WIDTH, COPIERS = CELLS < SCALE_THREADS ? CELLS : SCALE_THREADS;
  static constexpr int PASSES = (CELLS + COPIERS - 1) / COPIERS;
  static_assert(COPIERS % (IS_COLUMN_MAJOR ? HEIGHT : WIDTH) == 0);
  float cells[HEIGHT][WIDTH];

  float of(u32 row, u32 column) const { return cells[row / ROWS_OF_CELL][column / COLUMNS_OF_CELL]; }

  // Each of the COPIERS threads arrives at every stage's barrier.
  template <int STAGES, class Scheduler>
  static void produce(StagedScales* stages, Pipeline<STAGES>& pipeline, const Matmul& a, Scheduler work,
                      Tile own_tile(const Scheduler&, u32)) {
    const u32 thread = threadIdx.x - (blockDim.x - SCALE_THREADS);
    // Neighbouring threads read neighbouring scales.
    const auto row_of = [&](int pass) { return IS_COLUMN_MAJOR ? thread % HEIGHT : pass * (COPIERS / WIDTH) + thread / WIDTH; };
    const auto column_of = [&](int pass) { return IS_COLUMN_MAJOR ? pass * (COPIERS / HEIGHT) + thread / HEIGHT : thread % WIDTH; };
    wait_for_previous_kernel();
    PipelineState<STAGES> at;
    for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
      const Tile tile = own_tile(work, index);
      const float* rows[PASSES];
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass)
        rows[pass] = scales_of_row(a, tile.group, tile.column + row_of(pass) * ROWS_OF_CELL);
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step && thread < COPIERS; ++step, at.advance()) {
        pipeline.wait_until_free(at);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          const u32 column = min(step * STAGE_COLUMNS + column_of(pass) * COLUMNS_OF_CELL, a.k - 1u);
          if (CELLS % COPIERS == 0 || pass * COPIERS + thread < CELLS)
            copy_word(shared_address(&stages[at.stage].cells[row_of(pass)][column_of(pass)]),
                      rows[pass] + wide_product(column / max(BLOCK_COLUMNS, 1), a.scale_column_stride));
        }
        pipeline.full[at.stage].arrive_after_copies();
      }
      __syncwarp();
    }
    commit_copies(), wait_for_copies<0>();
  }
};

// Scales that change along k travel with the pipeline's stages. A block's last two warps copy them there.
#pragma once
#include "pipeline.cuh"
#include "scheduler.cuh"

constexpr int SCALE_THREADS = 64;

// The scales of one operand in a stage, in cells that never straddle two blocks.
template <int STAGE_ROWS, int STAGE_COLUMNS, int ROWS_OF_CELL, int COLUMNS_OF_CELL, bool IS_COLUMN_MAJOR = false>
struct alignas(16) StagedScales {
  static constexpr u32 HEIGHT = STAGE_ROWS / ROWS_OF_CELL, WIDTH = STAGE_COLUMNS / COLUMNS_OF_CELL;
  static constexpr u32 PASSES = (HEIGHT * WIDTH + SCALE_THREADS - 1) / SCALE_THREADS;
  static_assert(SCALE_THREADS % (IS_COLUMN_MAJOR ? HEIGHT : WIDTH) == 0);
  float cells[HEIGHT][WIDTH + (WIDTH == 8)];  // padded against bank conflicts

  float of(u32 row, u32 column) const { return cells[row / ROWS_OF_CELL][column / COLUMNS_OF_CELL]; }

  // A thread's share of copying a tile's scales. Neighbouring threads read neighbouring ones.
  struct Copier {
    u32 thread = threadIdx.x % SCALE_THREADS;
    const float* rows[PASSES];

    u32 row_of(u32 pass) const { return IS_COLUMN_MAJOR ? thread % HEIGHT : pass * (SCALE_THREADS / WIDTH) + thread / WIDTH; }
    u32 column_of(u32 pass) const { return IS_COLUMN_MAJOR ? pass * (SCALE_THREADS / HEIGHT) + thread / HEIGHT : thread % WIDTH; }

    template <class ScalesOfRow>
    explicit Copier(ScalesOfRow scales_of) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) rows[pass] = scales_of(row_of(pass) * ROWS_OF_CELL);
    }

    void copy(StagedScales& target, const Matmul& a, u32 first_column, u32 column_stride) const {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const u32 column = min(first_column + column_of(pass) * COLUMNS_OF_CELL, a.k - 1u);
        if (pass * SCALE_THREADS + thread < HEIGHT * WIDTH)
          copy_word(shared_address(&target.cells[row_of(pass)][column_of(pass)]),
                    rows[pass] + wide_product(column / max(BLOCK_COLUMNS, 1), column_stride));
      }
    }
  };
};

// `start_tile` takes the scheduler and an index. Its result takes a stage and a step, and copies their scales.
template <int STAGES, class Scheduler, class StartTile>
inline void produce_scales(Pipeline<STAGES>& pipeline, const Matmul& a, Scheduler work, StartTile start_tile) {
  wait_for_previous_kernel();
  PipelineState<STAGES> at;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    const auto copy = start_tile(work, index);
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, at.advance()) {
      pipeline.wait_until_free(at);
      copy(at.stage, step);
      pipeline.full[at.stage].arrive_after_copies();
    }
  }
  commit_copies(), wait_for_copies<0>();
}

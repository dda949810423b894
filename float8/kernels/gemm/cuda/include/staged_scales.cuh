// Scales that change along k travel with the pipeline's stages. As a rule a block's last two warps copy them there.
#pragma once
#include "pipeline.cuh"
#include "scheduler.cuh"

constexpr int SCALE_THREADS = 64;

// Each copy takes time from the consumers, so scales that lie in aligned fours along k are copied as such.
enum class ScaleOrder { rows, rows_in_fours, columns };

// The scales of one operand in a stage, in cells that never straddle two blocks.
template <int STAGE_ROWS, int STAGE_COLUMNS, int ROWS_OF_CELL, int COLUMNS_OF_CELL, ScaleOrder ORDER = ScaleOrder::rows,
          int COPIERS = SCALE_THREADS>
struct alignas(16) StagedScales {
  static constexpr u32 HEIGHT = STAGE_ROWS / ROWS_OF_CELL, WIDTH = STAGE_COLUMNS / COLUMNS_OF_CELL;
  float cells[HEIGHT][WIDTH];

  float of(u32 row, u32 column) const { return cells[row / ROWS_OF_CELL][column / COLUMNS_OF_CELL]; }

  // A thread's share of copying a tile's scales. Neighbouring threads read neighbouring ones.
  struct Copier {
    static constexpr bool BY_COLUMNS = ORDER == ScaleOrder::columns, IN_FOURS = ORDER == ScaleOrder::rows_in_fours;
    static constexpr u32 ROW_COPIES = IN_FOURS ? 1 : WIDTH, COPIES = HEIGHT * ROW_COPIES;
    static constexpr u32 PASSES = (COPIES + COPIERS - 1) / COPIERS, LINE = BY_COLUMNS ? HEIGHT : ROW_COPIES;
    static_assert(COPIERS % LINE == 0 && (!IN_FOURS || WIDTH == 4));
    u32 thread = threadIdx.x % COPIERS;
    const float* grid;
    u32 column_stride, rows[PASSES];  // offsets, since these warps may have too few registers for addresses

    u32 line_of(u32 pass) const { return pass * (COPIERS / LINE) + thread / LINE; }
    u32 row_of(u32 pass) const { return BY_COLUMNS ? thread % LINE : line_of(pass); }
    u32 column_of(u32 pass) const { return BY_COLUMNS ? line_of(pass) : thread % LINE; }

    template <class ScalesOfRow>
    Copier(const float* grid, u32 column_stride, ScalesOfRow scales_of) : grid(grid), column_stride(column_stride) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) rows[pass] = scales_of(row_of(pass) * ROWS_OF_CELL) - grid;
    }

    void copy(StagedScales& staged, const Matmul& a, u32 first_column) const {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (pass * COPIERS + thread >= COPIES) return;
        const u32 column = min(first_column + column_of(pass) * COLUMNS_OF_CELL, a.k - 1u);
        const u32 target = shared_address(&staged.cells[row_of(pass)][column_of(pass)]);
        const float* source = grid + (rows[pass] + column / max(BLOCK_COLUMNS, 1) * column_stride);
        if constexpr (IN_FOURS) copy_sixteen_bytes_if(true, target, source, true);
        else copy_word(target, source);
      }
    }
  };
};

// Where a step's scales are, if one copy brings those of SPAN steps. There are as many spans as stages, so none is
// overwritten while a stage needs it.
template <int STAGES, int SPAN>
struct ScalePlace {
  u32 span = STAGES - 1, step = 0;

  void start_span() { step = 0, span = span + 1 < STAGES ? span + 1 : 0; }
  void start_tile() { step = SPAN - 1; }  // so that the next step starts a span
  void advance() {
    if (SPAN == 1 || ++step == SPAN) start_span();
  }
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

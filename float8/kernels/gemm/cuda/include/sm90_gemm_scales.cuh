// How scales that change along k reach the sums of sm90_gemm.cu. That file lists the macros.
//
// Whatever writes shared memory holds up the tensor cores, except TMA with a tensor map. So where it can, TMA brings
// the scales of x, the producer's warp copies the weight's once for each span of steps, and the copiers stay idle.
#pragma once
#include "sm90_gemm_layout.cuh"

// The first tile's scales come from far away, and nothing else would hide that.
inline void prefetch_scales(const Arguments& a, Tile tile, int first_step) {
  const i64 block = block_of_step<STEP>(a, first_step + threadIdx.x);
  if (threadIdx.x < TILE_N)
    prefetch_to_l2(scales_of_row(a, tile.group, tile.column + threadIdx.x) + block * a.scale_column_stride);
}

inline bool tma_loads_x_scales(const Arguments& a) { return BLOCK_SCALES && !GROUPED && a.has_x_scale_map; }

inline u32 count_copiers(const Arguments& a) {
  if (!tma_loads_x_scales(a)) return BLOCK_SCALES * SCALE_THREADS;
  return SPAN > 1 ? 0 : min(TILE_N / SCALE_RUN, SCALE_THREADS);
}

#if BLOCK_COLUMNS
// Blocks that share x have the same rows, so one of them loads the scales for both.
inline void load_x_scales(Shared& shared, const Arguments& a, Tile tile, int step, u32 stage, u32 rank) {
  const int block = block_of_step<STEP>(a, step);
  Barrier& filled = shared.pipeline.full[stage];
  if (!SHARES_X) a.x_scale_map.load(&shared.x_scales[stage], block, tile.row, filled);
  else if (rank == 0) a.x_scale_map.load_to_both_blocks(&shared.x_scales[stage], block, tile.row, filled);
}

inline WeightScales::Copier weight_scale_copier(const Arguments& a, Tile tile) {
  const auto scales_of = [&](int row) { return scales_of_row(a, tile.group, tile.column + row); };
  return WeightScales::Copier(a.scale, a.scale_column_stride, scales_of);
}

// The producer's whole warp calls this before a span's first stage is loaded, and that stage then waits for the copy.
inline void copy_span(Shared& shared, const Arguments& a, Tile tile, int first_step, State at, u32 span) {
  const WeightScales::Copier copier = weight_scale_copier(a, tile);
  shared.pipeline.wait_until_free(at);
  copier.copy(shared.weight_scales[span], a, first_step * STEP);
  shared.pipeline.full[at.stage].expect_copies();
  __syncwarp();
}

inline void copy_scales(Shared& shared, const Arguments& a, const Scheduler& work) {
  if (threadIdx.x % SCALE_THREADS >= count_copiers(a)) return;
  produce_scales(shared.pipeline, a, work, [&](const Scheduler& work, u32 index) {
    const Tile tile = own_tile(work, index);
    const auto x_scales_of = [&](int row) { return x_scales_of_row(a, tile.row + row); };
    const XScales::Copier x(a.x_scale, a.x_scale_column_stride, x_scales_of);
    const WeightScales::Copier weight = weight_scale_copier(a, tile);
    return [&, x, weight](u32 stage, int step) {
      if (!tma_loads_x_scales(a)) x.copy(shared.x_scales[stage], a, step * STEP);
      if (SPAN == 1) weight.copy(shared.weight_scales[stage], a, step * STEP);
    };
  });
}

// The block scales of a thread's sums in one step. A load from shared memory is slow while WGMMA runs, so they are
// asked for before the product ends, as far as there are registers.
struct Factors {
  static constexpr int RUNS = SHORT_BLOCKS ? TILE_N / 4 : TILE_N / SCALE_RUN;
  static constexpr int EARLY = RUNS < HELD_SCALES ? RUNS : HELD_SCALES;
  const float* weight_scales;
  u32 first_column;
  float of_row[PIECES][2], of_run[EARLY];

  Factors(const Shared& shared, u32 stage, Place place, const Consumer& me)
      : weight_scales(SPAN > 1 ? &shared.weight_scales[place.span].cells[0][place.step]
                               : shared.weight_scales[stage].cells[0]),
        first_column(u32(me.lane) % 4 * 2) {
    const float* x_scales = shared.x_scales[stage].cells[me.first_row() + me.row];
#pragma unroll
    for (int i = 0; i < 2 * PIECES; ++i) of_row[i / 2][i % 2] = x_scales[i / 2 * 64 + i % 2 * 8];
#pragma unroll
    for (int run = 0; run < EARLY; ++run) of_run[run] = load(run);
  }

  float load(int run) const { return weight_scales[SHORT_BLOCKS ? run / 2 * 8 + first_column + run % 2 : run * SPAN]; }

  float add(float total, float sum, int piece, int i) const {
    const int run = SHORT_BLOCKS ? i / 4 * 2 + i % 2 : 2 * i / SCALE_RUN;
    const float x_scale = of_row[piece][i / 2 % 2], scale = run < EARLY ? of_run[run] : load(run);
    return RUNS > EARLY ? fmaf(sum * scale, x_scale, total) : fmaf(sum, x_scale * scale, total);
  }
};
#else
inline void load_x_scales(Shared&, const Arguments&, Tile, int, u32, u32) {}
inline void copy_span(Shared&, const Arguments&, Tile, int, State, u32) {}
inline void copy_scales(Shared&, const Arguments&, const Scheduler&) {}

struct Factors {
  Factors(const Shared&, u32, Place, const Consumer&) {}
  float add(float total, float sum, int, int) const { return fmaf(sum, 1.f, total); }
};
#endif

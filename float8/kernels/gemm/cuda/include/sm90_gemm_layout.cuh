// The arguments of sm90_gemm.cu, and how a tile lies in shared memory and in registers. That file lists the macros.
#pragma once
#include "split_k.cuh"
#include "staged_scales.cuh"

struct Arguments : Matmul {
  const float* x_scale;
  int x_scale_row_stride, x_scale_column_stride;
  int has_x_scale_map;
  int weight_group_rows;  // from one expert to the next
  Operand x, weight;
  TensorMap out_map, x_scale_map;  // the second has a row for each block along k
};

// Rows past the end have the last row's.
inline const float* x_scales_of_row(const Arguments& a, int row) {
  return a.x_scale + i64(min(row, a.m - 1)) * a.x_scale_row_stride;
}

constexpr int CONSUMERS = TILE_M == 256 ? 2 : TILE_M / 64, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int CONSUMER_ROWS = TILE_M / CONSUMERS, PIECES = CONSUMER_ROWS / 64;  // a piece is one WGMMA's 64 rows
constexpr int OCTETS = TILE_N / 8;  // of each eight columns, a thread holds two columns of two rows
constexpr int CLUSTER = SHARES_X ? 2 : SPLITS;
static_assert(SPLITS == 1 || !(SHARES_X || GROUPED));

// Bands of this many rows make the tiles that run together cover about a square. Groups are seldom that tall.
constexpr int BAND_ROWS = GROUPED ? 0 : 2048;
using Order = OrderOfTiles<TILE_M, (TILE_N << SHARES_X), BAND_ROWS>;
using Scheduler = TileScheduler<Order, STEP, CLUSTER, (SPLITS > 1)>;

inline Tile own_tile(const Scheduler& work, u32 index) {
  Tile tile = work.tile(index);
  tile.column += SHARES_X * work.rank * TILE_N;
  return tile;
}

// Tiles start at multiples of TILE_N, so runs of this many columns never straddle two blocks of scales.
constexpr int SCALE_RUN = SHORT_BLOCKS ? 1 : (TILE_N & -TILE_N) < 128 ? (TILE_N & -TILE_N) : 128;
// The steps for which the weight's scales are copied at once. Small tiles mostly wait for memory, and gain nothing.
constexpr int SPAN = BLOCK_SCALES && !SHORT_BLOCKS && !GROUPED && TILE_M * TILE_N >= 128 * 128 ? 32 : 1;

constexpr int BOX_COLUMNS = TILE_N % 64 ? 32 : 64;  // a warp stores boxes of 16 rows
constexpr int BOX_SIZE = 16 * BOX_COLUMNS * 2;
// The largest tile fills each box several times, which leaves room for a fourth stage.
constexpr int BOXES = PIECES == 1 ? TILE_N / BOX_COLUMNS : BLOCK_SCALES ? 1 : 2;
// One box is slow, so a tile with spans keeps the last stage that it has multiplied, and puts two more boxes there.
constexpr bool BORROWS_STAGE = PIECES == 2 && SPAN > 1;
static_assert(!BORROWS_STAGE || (TILE_N == 2 * BOX_COLUMNS && BOX_SIZE == 16 * STEP));

using Sums = float[PIECES][TILE_N / 2];

// What the epilogue needs for a consumer's rows of a tile.
struct alignas(8) EpilogueInputs {
  float x_scale[BLOCK_SCALES ? 2 : CONSUMER_ROWS], scale[BLOCK_SCALES ? 2 : TILE_N];
  u32 bias[TILE_N / 2];
};

using XScales = StagedScales<TILE_M, STEP, 1, STEP>;
constexpr int WEIGHT_SCALE_THREADS = SPAN > 1 ? 32 : SCALE_THREADS;
using WeightScales = StagedScales<TILE_N, SPAN * STEP, SCALE_RUN, STEP, ScaleOrder::rows, WEIGHT_SCALE_THREADS>;

using Staging = SplitBuffer<TILE_N / 2, BOXES * BOX_SIZE>;
constexpr int BUFFERS = count_buffers(CONSUMER_WARPS);
static_assert(SPLITS == 1 || PIECES == 1);

constexpr int STAGE_BYTES = (TILE_M + TILE_N) * STEP + BLOCK_SCALES * (sizeof(XScales) + sizeof(WeightScales));
constexpr int OTHER_BYTES = BUFFERS * (sizeof(Staging) + sizeof(Barrier)) + CONSUMERS * sizeof(EpilogueInputs);
constexpr int STAGES = (SHARED_BYTES - OTHER_BYTES) / (STAGE_BYTES + 2 * sizeof(Barrier));
using State = PipelineState<STAGES>;
using Place = ScalePlace<STAGES, SPAN>;

// Swizzled boxes come first, since they need to start at multiples of 1024 bytes.
struct Shared {
  u8 x[STAGES][TILE_M * STEP], weight[STAGES][TILE_N * STEP];
  Staging staging[BUFFERS];
#if BLOCK_COLUMNS
  alignas(128) XScales x_scales[STAGES];
  WeightScales weight_scales[STAGES];
#endif
  EpilogueInputs epilogue[CONSUMERS];
  Pipeline<STAGES> pipeline;
  Barrier reduced[BUFFERS];
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

// A consumer thread. Of each piece it holds the rows `row` and `row + 8`, counted from its warpgroup's first.
struct Consumer {
  int warp, warpgroup, lane, row;

  explicit Consumer(int warp)
      : warp(warp), warpgroup(warp / 4), lane(threadIdx.x % 32), row(warp % 4 * 16 + lane / 4) {}
  int first_row() const { return warpgroup * CONSUMER_ROWS; }
};

// What the parts of gemm.cu share: its arguments, its shared memory and the order of its tiles.
#pragma once
#include "formats.cuh"
#include "ring.cuh"
#include "scale_grid.cuh"
#include "split_sums.cuh"
#include "wgmma.cuh"

struct Arguments {
  Operand x, weight;
  TensorMap out_map;
  const float *x_scale, *scale;
  const u16* bias;
  int m, n, k;
  int block_rows, scale_row_stride, scale_column_stride;
  int x_scale_row_stride, x_scale_column_stride;
  int band_height;
};

constexpr int CONSUMERS = TILE_M == 256 ? 2 : TILE_M / 64, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int CONSUMER_ROWS = TILE_M / CONSUMERS, PIECES = CONSUMER_ROWS / 64;  // a piece is one WGMMA's 64 rows
constexpr int OCTETS = TILE_N / 8;  // of each eight columns, a thread holds two columns of two rows
constexpr bool IS_PAIRED = SHARES_X || SHARES_WEIGHT;
constexpr int CLUSTER = IS_PAIRED ? 2 : SPLITS;
static_assert(SHARES_X + SHARES_WEIGHT + (SPLITS > 1) <= 1);

// Tiles start at multiples of TILE_N, so runs of this many columns never straddle two blocks of scales.
constexpr int SCALE_RUN = (TILE_N & -TILE_N) < 128 ? (TILE_N & -TILE_N) : 128, SCALE_RUNS = TILE_N / SCALE_RUN;
constexpr int BOX_COLUMNS = TILE_N % 64 ? 32 : 64;  // a warp stores boxes of 16 rows
constexpr int BOX_SIZE = 16 * BOX_COLUMNS * 2;
// The largest tile fills each box twice, which leaves room for a fourth stage.
constexpr int BOXES = PIECES * TILE_N / BOX_COLUMNS / (PIECES * TILE_N == 256 ? 2 : 1);

using Sums = float[PIECES][TILE_N / 2];

// What a consumer needs to finish its rows of a tile.
struct alignas(8) Finish {
  float x_scale[BLOCK_SCALES ? 2 : CONSUMER_ROWS], scale[BLOCK_SCALES ? 2 : TILE_N];
  u32 bias[TILE_N / 2];
};

using Outbox = Tray<TILE_N / 2, BOXES * BOX_SIZE>;
constexpr int TRAYS = count_trays(CONSUMER_WARPS);
static_assert(SPLITS == 1 || PIECES == 1);

constexpr int STAGE_BYTES = (TILE_M + TILE_N) * STEP;
constexpr int STAGES = (SHARED_BYTES - TRAYS * (sizeof(Outbox) + sizeof(Barrier)) - CONSUMERS * sizeof(Finish)) /
                       (STAGE_BYTES + 2 * sizeof(Barrier));
using Cursor = RingCursor<STAGES>;

// Swizzled boxes come first, since they need to start at multiples of 1024 bytes.
struct Shared {
  u8 x[STAGES][TILE_M * STEP], weight[STAGES][TILE_N * STEP];
  Outbox outboxes[TRAYS];
  Finish finish[CONSUMERS];
  Barrier filled[STAGES], emptied[STAGES], gathered[TRAYS];
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

// A consumer thread. Of each piece it holds the rows `row` and `row + 8`, counted from its warpgroup's first.
struct Consumer {
  int warp, warpgroup, lane, row;

  explicit Consumer(int warp)
      : warp(warp), warpgroup(warp / 4), lane(threadIdx.x % 32), row(warp % 4 * 16 + lane / 4) {}
  int first_row() const { return warpgroup * CONSUMER_ROWS; }
};

struct Tile {
  int row, column;
};

// Clusters take turns at the tiles. They go down each column of a band of rows, so that those running share L2.
struct Schedule {
  static constexpr int HEIGHT = TILE_M << SHARES_WEIGHT, WIDTH = TILE_N << SHARES_X;  // of a cluster's tiles
  u32 rank, first, stride, count, rows, columns, band_height;
  int first_step, end_step;

  explicit Schedule(const Arguments& a)
      : rank(blockIdx.x % CLUSTER), first(blockIdx.x / CLUSTER), stride(gridDim.x / CLUSTER),
        rows((a.m + HEIGHT - 1) / HEIGHT), columns((a.n + WIDTH - 1) / WIDTH), band_height(a.band_height) {
    const int steps = (a.k + STEP - 1) / STEP, split = SPLITS > 1 ? rank : 0;
    count = rows * columns;
    first_step = steps * split / SPLITS, end_step = steps * (split + 1) / SPLITS;
  }

  Tile tile(u32 index) const {
    const u32 top = index / (band_height * columns) * band_height, height = min(band_height, rows - top);
    const u32 within = index - top * columns;
    return {int((top + within % height) * HEIGHT + SHARES_WEIGHT * rank * TILE_M),
            int(within / height * WIDTH + SHARES_X * rank * TILE_N)};
  }
};

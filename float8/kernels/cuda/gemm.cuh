// What the parts of gemm.cu share: its arguments, its shared memory and the order of its tiles.
#pragma once
#include "formats.cuh"
#include "hopper.cuh"

// The copy engine is slow to fill rows that do not exist, so an operand's last tile has a shorter box.
struct Operand {
  TensorMap whole, last;
};

struct Arguments {
  Operand x, weight;
  TensorMap out_map;
  const float *x_scale, *scale;
  const u16* bias;
  u16* out;
  int m, n, k;
  int block_rows, scale_row_stride, scale_column_stride;
  int x_scale_row_stride, x_scale_column_stride;
  int band_height;
  // The previous kernel does not write the weight, and lets this one start only once all before it have ended.
  // quantize.cu is such a kernel, and the weight can then stream in while it runs.
  int weight_is_final;
};

constexpr int STEP = 128;  // of k: what one stage holds, and how far the tensor cores sum on their own
constexpr int CONSUMERS = TILE_M > 64 ? 2 : 1, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int CONSUMER_ROWS = TILE_M / CONSUMERS, PIECES = CONSUMER_ROWS / 64;  // a piece is one WGMMA's 64 rows
constexpr int OCTETS = TILE_N / 8;  // of each eight columns, a thread holds two columns of two rows
constexpr bool IS_PAIRED = SHARES_X || SHARES_WEIGHT, BLOCK_SCALES = BLOCK_STEPS > 0;
constexpr int CLUSTER = IS_PAIRED ? 2 : SPLITS;
static_assert(SHARES_X + SHARES_WEIGHT + (SPLITS > 1) <= 1);

// Tiles start at multiples of TILE_N, so runs of this many columns never straddle two blocks of scales.
constexpr int SCALE_RUN = (TILE_N & -TILE_N) < 128 ? (TILE_N & -TILE_N) : 128, SCALE_RUNS = TILE_N / SCALE_RUN;
constexpr int BOX_COLUMNS = TILE_N % 64 ? 32 : 64;  // a warp stores boxes of 16 rows
constexpr int BOXES = SPLITS > 1 ? 1 : PIECES * TILE_N / BOX_COLUMNS;

// Steps past the end have the last block.
inline int block_of_step(const Arguments& a, u32 step) {
  return min(step, (a.k - 1u) / STEP) / (BLOCK_SCALES ? BLOCK_STEPS : 1);
}

using Sums = float[PIECES][TILE_N / 2];

// What a consumer needs to finish its rows of a tile.
struct alignas(8) Finish {
  float x_scale[BLOCK_SCALES ? 2 : CONSUMER_ROWS], scale[BLOCK_SCALES ? 2 : TILE_N];
  u32 bias[TILE_N / 2];
};

union Outbox {
  u8 boxes[CONSUMER_WARPS][BOXES][16 * BOX_COLUMNS * 2];
  float4 partial_sums[SPLITS > 1 ? (OCTETS + SPLITS - 1) / SPLITS : 1][SPLITS][PIECES][32 * CONSUMER_WARPS];
};

constexpr int STAGE_BYTES = (TILE_M + TILE_N) * STEP;
constexpr int STAGES = (SHARED_BYTES - sizeof(Outbox) - CONSUMERS * sizeof(Finish)) /
                       (STAGE_BYTES + 2 * sizeof(Barrier));

// Swizzled boxes come first, since they need to start at multiples of 1024 bytes.
struct Shared {
  u8 x[STAGES][TILE_M * STEP], weight[STAGES][TILE_N * STEP];
  Outbox outbox;
  Finish finish[CONSUMERS];
  Barrier filled[STAGES], emptied[STAGES];
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

// A place in the ring of stages.
struct Cursor {
  u32 stage = 0, parity = 0;

  void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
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

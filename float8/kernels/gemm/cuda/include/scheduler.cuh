// Which tiles of the result a block computes, and which part of k it sums.
#pragma once
#include "matmul.cuh"

struct Tile {
  int row, column;
  int group, end_row;  // where its group's rows end, or all rows if there are no groups
  bool has_all_rows;   // of its group, so that no other tile reads its weights
};

// Tiles go down each column, so that neighbours take the same weight rows and L2 serves all but one of them. With
// BAND_ROWS they go down only so far before the next column, and the tiles that run together share rows of x too.
template <int HEIGHT, int WIDTH, int BAND_ROWS = 0>
struct TileOrder {
  int m;
  u32 rows, columns, count;

  TileOrder(int m, int n)
      : m(m), rows((m + HEIGHT - 1u) / HEIGHT), columns((n + WIDTH - 1u) / WIDTH), count(rows * columns) {}

  bool reaches(const Matmul&, u32 index) const { return index < count; }

  Tile tile(u32 index) const {
    constexpr u32 BAND = BAND_ROWS / HEIGHT;
    u32 top = 0, height = rows;
    if constexpr (BAND > 0) top = index / (BAND * columns) * BAND, height = min(BAND, rows - top);
    const u32 within = index - top * columns;
    return {int((top + within % height) * HEIGHT), int(within / height * WIDTH), 0, m, m <= HEIGHT};
  }
};

// Each group's tiles in turn. Only the device knows how many there are, so it walks the offsets as the index grows.
template <class Order>
struct GroupOrder {
  int n, group = -1, start_row = 0, rows = 0;
  u32 first_index = 0;

  GroupOrder(int m, int n) : n(n) {}

  // Whether the tile exists. A whole warp asks this before `tile`, once the kernel that wrote the offsets has ended.
  bool reaches(const Matmul& a, u32 index) {
    const int lane = threadIdx.x % 32;
    if (group < 0 && 32 * lane < a.groups) prefetch_to_l1(a.offsets + 32 * lane);
    // Behind `kept`, the count is worked out here and takes no register during a tile.
    while (index - first_index >= Order(kept(rows), n).count) {
      if (group + 1 == a.groups) return false;
      // Each lane takes one of the next groups. Bad offsets give wrong rows, but none outside the matrix.
      const int end = min(max(a.offsets[min(group + 1 + lane, a.groups - 1)], 0), a.m);
      const int last_end = __shfl_up_sync(ALL_LANES, end, 1), start = lane ? last_end : start_row + rows;
      const int size = max(end - start, 0);
      const u32 tiles = Order(size, n).count, end_index = first_index + Order(rows, n).count + sum_up_to_lane(tiles);
      const int found = __ffs(__ballot_sync(ALL_LANES, index < end_index) | 1u << 31) - 1;
      group = min(group + 1 + found, a.groups - 1), start_row = __shfl_sync(ALL_LANES, start, found);
      first_index = __shfl_sync(ALL_LANES, end_index - tiles, found), rows = __shfl_sync(ALL_LANES, size, found);
    }
    return true;
  }

  Tile tile(u32 index) const {
    const Tile own = Order(rows, n).tile(index - first_index);
    return {start_row + own.row, own.column, group, start_row + rows, own.has_all_rows};
  }
};

#if GROUPED
template <int HEIGHT, int WIDTH, int BAND_ROWS = 0>
using OrderOfTiles = GroupOrder<TileOrder<HEIGHT, WIDTH, BAND_ROWS>>;
#else
template <int HEIGHT, int WIDTH, int BAND_ROWS = 0>
using OrderOfTiles = TileOrder<HEIGHT, WIDTH, BAND_ROWS>;
#endif

// Persistent clusters take turns at the tiles. With split-K, a cluster's blocks each take some of the steps along k.
template <class Order, int STEP, int CLUSTER, bool IS_SPLIT>
struct TileScheduler : Order {
  u32 rank = blockIdx.x % CLUSTER, first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
  int first_step, end_step;

  explicit TileScheduler(const Matmul& a) : Order(a.m, a.n) {
    constexpr int PARTS = IS_SPLIT ? CLUSTER : 1;
    const int steps = (a.k + STEP - 1) / STEP, part = IS_SPLIT ? rank : 0;
    first_step = steps * part / PARTS, end_step = steps * (part + 1) / PARTS;
  }
};

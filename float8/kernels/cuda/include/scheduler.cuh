// Which tiles of the result a block computes, and which part of k it sums.
#pragma once
#include "matmul.cuh"

struct Tile {
  int row, column;
};

// Tiles go down each column, so that neighbours take the same weight rows and L2 serves all but one of them. With
// BAND_ROWS they go down only so far before the next column, and the tiles that run together share rows of x too.
template <int HEIGHT, int WIDTH, int BAND_ROWS = 0>
struct TileOrder {
  u32 rows, columns, count;

  TileOrder(int m, int n)
      : rows((m + HEIGHT - 1u) / HEIGHT), columns((n + WIDTH - 1u) / WIDTH), count(rows * columns) {}

  Tile tile(u32 index) const {
    constexpr u32 BAND = BAND_ROWS / HEIGHT;
    u32 top = 0, height = rows;
    if constexpr (BAND > 0) top = index / (BAND * columns) * BAND, height = min(BAND, rows - top);
    const u32 within = index - top * columns;
    return {int((top + within % height) * HEIGHT), int(within / height * WIDTH)};
  }
};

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

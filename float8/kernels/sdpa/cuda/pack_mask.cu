// Turns a boolean mask into bits. Each of a row's four lanes in sdpa_softmax.cuh gets one word for a tile of keys.
#include "ptx.cuh"

constexpr int TILE = 128, ROWS = 32;  // of the mask, for each thread block

struct Arguments {
  const u8* mask;  // [batch, rows, keys]
  u32* words;  // [batch, tiles, rows, 4]
  i64 batch_stride, row_stride, key_stride;
  int rows, keys;
};

extern "C" __global__ void __launch_bounds__(TILE, 1) pack_mask(const Arguments a) {
  const int bands = (a.rows + ROWS - 1) / ROWS, tiles = (a.keys + TILE - 1) / TILE;
  const int first_row = blockIdx.x % bands * ROWS, tile = blockIdx.x / bands;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int key = tile % tiles * TILE + lane / 2 * 8 + 2 * warp + lane % 2;
  const u8* column = a.mask + tile / tiles * a.batch_stride + key * a.key_stride;
  let_next_kernel_start();
  wait_for_previous_kernel();

  bool is_seen[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    is_seen[i] = key < a.keys && first_row + i < a.rows && column[(first_row + i) * a.row_stride];
  u32 own_word = 0;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const u32 word = __ballot_sync(ALL_LANES, is_seen[i]);
    if (i == lane) own_word = word;
  }
  if (first_row + lane < a.rows) a.words[(i64(tile) * a.rows + first_row + lane) * 4 + warp] = own_word;
}

// How gemm.cu turns a tile's sums into output: it applies the last scales, adds the bias and rounds once.
#pragma once
#include "gemm.cuh"

// Starts the copies that `finish_octet` reads. They have the whole product to arrive in.
inline void request_finish(Finish& finish, const Arguments& a, Tile tile, const Consumer& me) {
  const int thread = threadIdx.x % 128;
  sync_warpgroup(me.warpgroup);  // until everyone has finished the last tile
  if constexpr (!BLOCK_SCALES) {
    if (thread < CONSUMER_ROWS) {
      const i64 row = min(tile.row + me.first_row() + thread, a.m - 1);
      copy_word(shared_address(&finish.x_scale[thread]), a.x_scale + row * a.x_scale_row_stride);
    }
    for (int i = thread; i < TILE_N; i += 128)
      copy_word(shared_address(&finish.scale[i]), scales_of_row(a, tile.column + i));
  }
  if (thread < TILE_N / 2) {
    const bool exists = a.bias && tile.column + 2 * thread < a.n;
    copy_word(shared_address(&finish.bias[thread]),
              exists ? static_cast<const void*>(a.bias + tile.column + 2 * thread) : a.scale, exists);
  }
  commit_copies();
}

// The thread's pair of results in its upper row, and the pair in its lower row.
inline uint2 finish_octet(float4 sums, const Finish& finish, int piece, int octet, const Consumer& me) {
  const int pair = 4 * octet + me.lane % 4;
  const float upper = BLOCK_SCALES ? 1.f : finish.x_scale[64 * piece + me.row];
  const float lower = BLOCK_SCALES ? 1.f : finish.x_scale[64 * piece + me.row + 8];
  const float2 bias = DENSE::widen_pair(finish.bias[pair]);
  const float2 scale = BLOCK_SCALES ? float2{1.f, 1.f} : reinterpret_cast<const float2*>(finish.scale)[pair];
  return {DENSE::narrow_pair(fmaf(sums.x * upper, scale.x, bias.x), fmaf(sums.y * upper, scale.y, bias.y)),
          DENSE::narrow_pair(fmaf(sums.z * lower, scale.x, bias.x), fmaf(sums.w * lower, scale.y, bias.y))};
}

inline float4 octet_of(const float* sums, int octet) {
  return {sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]};
}

// Each warp fills its boxes, and the copy engine writes them out while the next tile is being multiplied.
inline void store_tile(const Sums& sums, Shared& shared, const Arguments& a, Tile tile, const Consumer& me) {
  const Finish& finish = shared.finish[me.warpgroup];
  uint2 results[PIECES][OCTETS];  // all at once, since no read of `finish` can overtake a store to a box
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet)
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      results[piece][octet] = finish_octet(octet_of(sums[piece], octet), finish, piece, octet, me);

  u8* boxes = shared.outboxes[me.warp % TRAYS].result;
  const u32 row_start = me.lane % 16 * BOX_COLUMNS * 2, swizzle = row_start / 128 % (BOX_COLUMNS / 8);
  const u32 first_octet = kept(row_start + (me.lane / 16 ^ swizzle) * 16);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
    for (int column = 0; column < TILE_N; column += BOX_COLUMNS) {
      u8* box = boxes + (piece * TILE_N + column) / BOX_COLUMNS % BOXES * BOX_SIZE;
      if (me.lane == 0) wait_for_box_stores<BOXES - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < BOX_COLUMNS / 8; i += 2) {
        const uint2 left = results[piece][column / 8 + i], right = results[piece][column / 8 + i + 1];
        store_matrices(box + (first_octet ^ 16 * i), left.x, left.y, right.x, right.y);
      }
      publish_to_copy_engine();
      __syncwarp();
      if (me.lane == 0)
        a.out_map.store(box, tile.row + me.first_row() + 64 * piece + me.warp % 4 * 16, 2 * (tile.column + column));
    }
}

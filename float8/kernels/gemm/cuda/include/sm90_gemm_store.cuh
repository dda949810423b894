// How sm90_gemm.cu finishes a tile: its last scales and bias, and its way out through shared memory.
#pragma once
#include "epilogue.cuh"
#include "sm90_gemm_layout.cuh"

// Block scales are already in the totals, so without a bias those need only be rounded.
inline bool has_epilogue_inputs(const Arguments& a) { return !BLOCK_SCALES || a.bias; }

// Starts the copies that `epilogue_of_octet` reads. They have the whole product to arrive in.
inline void load_epilogue_inputs(EpilogueInputs& inputs, const Arguments& a, Tile tile, const Consumer& me) {
  const int thread = threadIdx.x % 128;
  sync_warpgroup(me.warpgroup);  // until everyone has finished the last tile
  if constexpr (!BLOCK_SCALES) {
    if (thread < CONSUMER_ROWS)
      copy_word(shared_address(&inputs.x_scale[thread]), x_scales_of_row(a, tile.row + me.first_row() + thread));
    for (int i = thread; i < TILE_N; i += 128)
      copy_word(shared_address(&inputs.scale[i]), scales_of_row(a, tile.group, tile.column + i));
  }
  if (thread < TILE_N / 2) {
    const bool exists = a.bias && tile.column + 2 * thread < a.n;
    const void* pair = a.bias + i64(tile.group) * a.n + tile.column + 2 * thread;
    copy_word(shared_address(&inputs.bias[thread]), exists ? pair : a.scale, exists);
  }
  commit_copies();
}

// The thread's pair of results in its upper row, and the pair in its lower row.
inline uint2 epilogue_of_octet(const float* sums, const EpilogueInputs& inputs, int piece, int octet,
                               const Consumer& me) {
  const int pair = 4 * octet + me.lane % 4;
  const float upper = BLOCK_SCALES ? 1.f : inputs.x_scale[64 * piece + me.row];
  const float lower = BLOCK_SCALES ? 1.f : inputs.x_scale[64 * piece + me.row + 8];
  const float2 scale = BLOCK_SCALES ? float2{1.f, 1.f} : reinterpret_cast<const float2*>(inputs.scale)[pair];
  const u32 biases = inputs.bias[pair];
  const Epilogue left = {scale.x, u16(biases)}, right = {scale.y, u16(biases >> 16)};
  return {DENSE::narrow_pair(left.apply(sums[0], upper), right.apply(sums[1], upper)),
          DENSE::narrow_pair(left.apply(sums[2], lower), right.apply(sums[3], lower))};
}

// TMA clips a box only at the matrix's end, so the lanes store one that crosses a group's.
inline void store_rows(const u8* box, const Arguments& a, int row, int end_row, int column, const Consumer& me) {
  constexpr int VECTORS = BOX_COLUMNS / 8;
#pragma unroll 1
  for (int i = me.lane; i < (end_row - row) * VECTORS; i += 32) {
    const int own_column = column + i % VECTORS * 8;
    const uint4 vector = reinterpret_cast<const uint4*>(box)[i ^ i / 8 % VECTORS];
    if (own_column < a.n) *reinterpret_cast<uint4*>(a.out + i64(row + i / VECTORS) * a.n + own_column) = vector;
  }
}

using Results = uint2[PIECES][OCTETS];

// All come at once, since no read of `inputs` can overtake a store to a box.
template <bool HAS_INPUTS>
inline void finish_sums(Results& results, const Sums& sums, const EpilogueInputs& inputs, const Consumer& me) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet)
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const float* four = sums[piece] + 4 * octet;
      if constexpr (HAS_INPUTS) results[piece][octet] = epilogue_of_octet(four, inputs, piece, octet, me);
      else results[piece][octet] = {DENSE::narrow_pair(four[0], four[1]), DENSE::narrow_pair(four[2], four[3])};
    }
}

// Returns the room for one of a warp's boxes, once TMA has read whatever was there. With BORROWS_STAGE, the middle two
// of the four boxes take the place of the warp's own rows of x.
inline u8* wait_for_box(Shared& shared, int box, u32 last_stage, const Consumer& me) {
  const bool is_borrowed = BORROWS_STAGE && (box == 1 || box == 2);
  if (me.lane == 0 && (box == 0 || !BORROWS_STAGE)) wait_for_tma_stores<BOXES - 1>();
  if (me.lane == 0 && box == 3 && BORROWS_STAGE) wait_for_tma_stores<2>();
  __syncwarp();
  return is_borrowed ? shared.x[last_stage] + (me.first_row() + 64 * (box - 1) + me.warp % 4 * 16) * STEP
                     : shared.staging[me.warp % BUFFERS].result + box % BOXES * BOX_SIZE;
}

// Releases the borrowed stage. Only the last box may still be on its way out.
inline void return_stage(Shared& shared, u32 stage, const Consumer& me) {
  if (me.lane == 0) wait_for_tma_stores<1>();
  shared.pipeline.release<SHARES_X>(stage);
}

// Each warp fills its boxes, and TMA writes them out while the next tile is being multiplied.
inline void store_tile(const Sums& sums, Shared& shared, const Arguments& a, Tile tile, u32 last_stage,
                       const Consumer& me) {
  Results results;
  if (has_epilogue_inputs(a)) finish_sums<true>(results, sums, shared.epilogue[me.warpgroup], me);
  else finish_sums<false>(results, sums, shared.epilogue[me.warpgroup], me);

  const u32 row_start = me.lane % 16 * BOX_COLUMNS * 2, swizzle = row_start / 128 % (BOX_COLUMNS / 8);
  const u32 first_octet = kept(row_start + (me.lane / 16 ^ swizzle) * 16);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
    for (int column = 0; column < TILE_N; column += BOX_COLUMNS) {
      u8* box = wait_for_box(shared, (piece * TILE_N + column) / BOX_COLUMNS, last_stage, me);
#pragma unroll
      for (int i = 0; i < BOX_COLUMNS / 8; i += 2) {
        const uint2 left = results[piece][column / 8 + i], right = results[piece][column / 8 + i + 1];
        store_matrices(box + (first_octet ^ 16 * i), left.x, left.y, right.x, right.y);
      }
      fence_for_tma();
      __syncwarp();
      const int row = tile.row + me.first_row() + 64 * piece + me.warp % 4 * 16;
      if (GROUPED && row + 16 > tile.end_row) store_rows(box, a, row, tile.end_row, tile.column + column, me);
      else if (me.lane == 0) a.out_map.store(box, row, 2 * (tile.column + column));
      if (me.lane == 0) commit_tma_stores();
    }
}

// out [m, n] = (x [m, k] * x_scale) @ (weight [n, k] * scale).T + bias, with both operands in fp8, on sm90.
//
// Blocks are persistent. One thread feeds a ring of stages through the copy engine, and a warp beside it adds the
// stage's scales. One or two warpgroups consume the stages with WGMMA. The tensor cores keep only about 14 bits of a
// sum, so after each stage their sums are promoted: added to float32 totals.
//
// Macros: DENSE, FP8               the types of the result and of the weight; x is e4m3
//         TILE_M, TILE_N           a block's tile: 64, 128 or 256 rows, by a multiple of 32 columns
//         SHARES_X, SHARES_WEIGHT  two blocks with neighbouring tiles each load half of that operand for both
//         SPLITS                   this many blocks share one tile, each summing a part of k
//         BLOCK_SCALES             the scales change along k, at multiples of STEP
//         PROMOTES                 0 leaves the whole sum to the tensor cores
//         SHARED_BYTES, BOXES      the block's shared memory, and how many output boxes each warp has in it
#include "gemm_output.cuh"

// Wide tiles need the producers' registers, and only a whole warpgroup can hand them over.
constexpr bool MOVES_REGISTERS = CONSUMERS == 2 && (PIECES + PROMOTES) * TILE_N / 2 >= 128;
constexpr int THREADS = 32 * CONSUMER_WARPS + (MOVES_REGISTERS ? 128 : 64);

template <bool IS_SHARED, int ROWS>
inline void load_operand(const TensorMap& map, u8* stage, int row, int step, u32 rank, Barrier& filled) {
  if constexpr (IS_SHARED) map.load_to_both_blocks(stage + rank * (ROWS / 2 * STEP), row + rank * (ROWS / 2), step * STEP, filled);
  else map.load(stage, row, step * STEP, filled);
}

inline void produce_operands(Shared& shared, const Arguments& a, const Schedule& work) {
  const auto load_weight = [&](u32 stage, Tile tile, int step) {
    shared.filled[stage].arrive_expecting(STAGE_BYTES);
    load_operand<SHARES_WEIGHT, TILE_N>(a.weight_map, shared.weight[stage], tile.column, step, work.rank, shared.filled[stage]);
  };
  // The previous kernel only quantizes x, and lets this one start once all before it have ended. So the weight is
  // final, and streams in meanwhile.
  int loaded_early = min(STAGES, work.end_step - work.first_step);
  const Tile first_tile = work.tile(work.first);
  for (int stage = 0; stage < loaded_early; ++stage) load_weight(stage, first_tile, work.first_step + stage);
  wait_for_previous_kernel();

  Cursor at;
  for (u32 index = work.first; index < work.count; index += work.stride) {
    const Tile tile = work.tile(index);
    for (int step = work.first_step; step < work.end_step; ++step, at.advance()) {
      if (loaded_early > 0) {
        --loaded_early;
      } else {
        shared.emptied[at.stage].wait(at.parity ^ 1);
        load_weight(at.stage, tile, step);
      }
      load_operand<SHARES_X, TILE_M>(a.x_map, shared.x[at.stage], tile.row, step, work.rank, shared.filled[at.stage]);
    }
  }
}

// Word by word, since the copy engine would need the grids padded.
inline void produce_scales(Shared& shared, const Arguments& a, const Schedule& work) {
  const int lane = threadIdx.x % 32;
  wait_for_previous_kernel();
  Cursor at;
  for (u32 index = work.first; index < work.count; index += work.stride) {
    const Tile tile = work.tile(index);
    const i64 block_row = u32(min(tile.column + lane * SCALE_RUN, a.n - 1)) / a.block_rows;
    for (int step = work.first_step; step < work.end_step; ++step, at.advance()) {
      const i64 block = u32(step) / a.steps_per_block;
      const float* x_scales = a.x_scale + block * a.x_scale_column_stride;
      StepScales& scales = shared.scales[at.stage];
      shared.emptied[at.stage].wait(at.parity ^ 1);
#pragma unroll 2
      for (int row = lane; row < TILE_M; row += 32)
        copy_word(&scales.x[row], x_scales + i64(min(tile.row + row, a.m - 1)) * a.x_scale_row_stride);
      if (lane < SCALE_RUNS)
        copy_word(&scales.weight[lane], a.scale + block_row * a.scale_row_stride + block * a.scale_column_stride);
      shared.filled[at.stage].arrive_after_word_copies();
    }
  }
  wait_for_word_copies();
}

// Starts one piece's product for one stage.
inline void multiply_stage(float (&sums)[TILE_N / 2], const u8* x, const u8* weight, bool keeps_sums) {
  const u64 x_operand = describe_operand(x), weight_operand = describe_operand(weight);
#pragma unroll
  for (int offset = 0; offset < STEP; offset += 32) {
    u64 left = x_operand + offset / 16, right = weight_operand + offset / 16;
    int keeps = keeps_sums || offset > 0;
    if constexpr (is_same<FP8, E5M2>) WGMMA(TILE_N, "e4m3.e5m2");
    else WGMMA(TILE_N, "e4m3.e4m3");
  }
}

// A paired block's stage is also written by its neighbour, which therefore has to hear of it too.
inline void release(Barrier& emptied, const Consumer& me) {
  __syncwarp();
  if constexpr (IS_PAIRED) {
    if (me.lane < 2) emptied.arrive_in_block(me.lane);
  } else {
    if (me.lane == 0) emptied.arrive();
  }
}

inline void sum_promoted(Sums& totals, Shared& shared, Cursor& at, int steps, const Consumer& me) {
  float sums[TILE_N / 2];
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    shared.filled[at.stage].wait(at.parity);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int first_row = me.first_row() + 64 * piece;
      begin_products();
      multiply_stage(sums, shared.x[at.stage] + first_row * STEP, shared.weight[at.stage], false);
      commit_products();
      float factors[SCALE_RUNS][2];
#pragma unroll
      for (int i = 0; i < 2 * SCALE_RUNS; ++i) {
        const StepScales& scales = shared.scales[at.stage];
        factors[i / 2][i % 2] = BLOCK_SCALES ? scales.x[first_row + me.row + i % 2 * 8] * scales.weight[i / 2] : 1.f;
      }
      wait_for_products<0>();
      pin(sums);
      if (piece == PIECES - 1) release(shared.emptied[at.stage], me);
#pragma unroll
      for (int i = 0; i < TILE_N / 2; ++i)
        totals[piece][i] = fmaf(sums[i], factors[2 * i / SCALE_RUN][i / 2 % 2], totals[piece][i]);
      pin(totals[piece]);
    }
  }
}

inline void sum_in_tensor_cores(Sums& totals, Shared& shared, Cursor& at, int steps, const Consumer& me) {
  u32 last_stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, last_stage = at.stage, at.advance()) {
    shared.filled[at.stage].wait(at.parity);
    begin_products();
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      multiply_stage(totals[piece], shared.x[at.stage] + (me.first_row() + 64 * piece) * STEP, shared.weight[at.stage], step > 0);
    commit_products();
    wait_for_products<1>();
    if (step > 0) release(shared.emptied[last_stage], me);
  }
  wait_for_products<0>();
#pragma unroll
  for (auto& piece : totals) pin(piece);
  release(shared.emptied[last_stage], me);
}

inline void consume(Shared& shared, const Arguments& a, const Schedule& work, const Consumer& me) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Cursor at;
  u32 next_box = 0;
  for (u32 index = work.first; index < work.count; index += work.stride) {
    const Tile tile = work.tile(index);
    request_finish(shared.finish[me.warpgroup], a, tile, me);
    Sums totals = {};
    if constexpr (PROMOTES) sum_promoted(totals, shared, at, work.end_step - work.first_step, me);
    else sum_in_tensor_cores(totals, shared, at, work.end_step - work.first_step, me);
    wait_for_word_copies();
    sync_warpgroup(me.warpgroup);
    if constexpr (SPLITS > 1) return gather_and_store_tile(totals, shared, a, tile, me, work.rank);  // its only tile
    else store_tile(totals, shared, a, tile, me, next_box);
  }
  if (me.lane == 0) wait_for_box_stores<0>();
  if constexpr (IS_PAIRED) sync_cluster();  // a block's barriers have to outlive its neighbour's arrivals
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if SHARES_X || SHARES_WEIGHT || SPLITS > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Schedule work(a);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree

  if (threadIdx.x == 32) a.weight_map.prefetch(), a.x_map.prefetch(), a.out_map.prefetch();
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(BLOCK_SCALES ? 33 : 1);
    shared.emptied[threadIdx.x].init(CONSUMER_WARPS << IS_PAIRED);
    Barrier::publish_inits();
    publish_to_copy_engine();
  }
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();

  if (warp < CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) grow_registers<232>();
    consume(shared, a, work, Consumer(warp));
  } else {
    if constexpr (MOVES_REGISTERS) shrink_registers<40>();
    if (threadIdx.x == 32 * CONSUMER_WARPS) produce_operands(shared, a, work);
    if constexpr (BLOCK_SCALES) {
      if (warp == CONSUMER_WARPS + 1) produce_scales(shared, a, work);
    }
    __syncwarp();
    if constexpr (CLUSTER > 1) sync_cluster();
  }
}

// out [m, n] = (x [m, k] * x_scale) @ (weight [n, k] * scale).T + bias, with both operands in fp8, on sm90.
//
// Blocks are persistent. One thread feeds a ring of stages through the copy engine, and up to three warpgroups consume
// the stages with WGMMA. The tensor cores keep only about 14 bits of a sum, so after each stage their sums are
// promoted: added to float32 totals.
//
// Macros: DENSE, FP8               the types of the result and of the weight; x is e4m3
//         TILE_M, TILE_N           a block's tile: up to 256 rows in 64s, by up to 192 columns in 32s
//         SHARES_X, SHARES_WEIGHT  two blocks with neighbouring tiles each load half of that operand for both
//         SPLITS                   this many blocks share one tile, each summing a part of k
//         BLOCK_STEPS              the scales change along k after this many steps, or never if it is 0
//         RESIDENT                 how many blocks a multiprocessor holds
//         SHARED_BYTES             the block's shared memory
#include "gemm_output.cuh"
#include "gemm_scales.cuh"

// Wide tiles need the producers' registers, and only a whole warpgroup can hand them over.
constexpr bool MOVES_REGISTERS = CONSUMERS > 1 && CONSUMERS * (PIECES + 1) * TILE_N >= 512;
constexpr int THREADS = 32 * CONSUMER_WARPS + (MOVES_REGISTERS ? 128 : 32);

inline void produce(Shared& shared, const Arguments& a, const Schedule& work) {
  using WeightRows = Rows<TILE_N, SHARES_WEIGHT>;
  if (const Tile first = work.tile(work.first); first.row < Schedule::HEIGHT)
    WeightRows(a.weight, first.column, a.n, work.rank).prefetch_start(work.first_step, work.end_step);
  wait_for_previous_kernel();

  Cursor at;
  for (u32 index = work.first; index < work.count; index += work.stride) {
    const Tile tile = work.tile(index);
    const Rows<TILE_M, SHARES_X> x(a.x, tile.row, a.m, work.rank);
    const WeightRows weight(a.weight, tile.column, a.n, work.rank);
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, at.advance()) {
      Barrier& filled = shared.filled[at.stage];
      shared.emptied[at.stage].wait(at.parity ^ 1);
      filled.arrive_expecting(x.bytes + weight.bytes);
      weight.load(shared.weight[at.stage], step, filled, /* is_read_once */ a.m <= TILE_M);
      x.load(shared.x[at.stage], step, filled);
    }
  }
}

// Starts one piece's product for one stage.
inline void start_product(float (&sums)[TILE_N / 2], const Shared& shared, u32 stage, int piece, const Consumer& me) {
  begin_products();
#pragma unroll
  for (int offset = 0; offset < STEP; offset += 32) {
    u64 left = describe_operand(shared.x[0] + me.first_row() * STEP,
                                stage * (TILE_M * STEP / 16) + (64 * piece * STEP + offset) / 16);
    u64 right = describe_operand(shared.weight[0], stage * (TILE_N * STEP / 16) + offset / 16);
    int keeps = offset > 0;
    if constexpr (is_same<FP8, E5M2>) WGMMA_FP8(TILE_N, "e4m3.e5m2");
    else WGMMA_FP8(TILE_N, "e4m3.e4m3");
  }
  commit_products();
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

inline void promote(float (&totals)[TILE_N / 2], const float (&sums)[TILE_N / 2], const float* factors) {
#pragma unroll
  for (int i = 0; i < TILE_N / 2; ++i) {
    const float factor = BLOCK_SCALES ? factors[i / 2 % 2 * SCALE_RUNS + 2 * i / SCALE_RUN] : 1.f;
    totals[i] = fmaf(sums[i], factor, totals[i]);
  }
  pin(totals);
}

// A narrow tile's products are too short to cover each other's latency, but it has room for two sets of sums. That
// pays only if k is split. Otherwise narrow tiles are waiting for L2 anyway.
constexpr bool OVERLAPS = TILE_M <= 128 && TILE_N <= 64 && SPLITS > 1;

// Four steps, each started before the last is promoted. The compiler lets no such overlap cross the turn of a loop.
inline void sum_four_steps(Sums& totals, Shared& shared, const Arguments& a, const Schedule& work, BlockScales& scales,
                           int first, Cursor& at, const Consumer& me) {
  float sums[2][TILE_N / 2], factors[FACTORS];
  Cursor ended = at;
#pragma unroll
  for (int i = 0; i <= 4; ++i) {
    if (i < 4) {
      shared.filled[at.stage].wait(at.parity);
      start_product(sums[i % 2], shared, at.stage, 0, me);
      at.advance();
    }
    if (i == 0) continue;
    if constexpr (BLOCK_SCALES) scales.take(factors, a, work.first_step, first + i - 1, me);
    if (i < 4) wait_for_products<1>();
    else wait_for_products<0>();
    pin(sums[(i - 1) % 2]);
    release(shared.emptied[ended.stage], me), ended.advance();
    promote(totals[0], sums[(i - 1) % 2], factors);
  }
}

inline void sum_tile(Sums& totals, Shared& shared, const Arguments& a, const Schedule& work, BlockScales& scales,
                     Cursor& at, const Consumer& me) {
  const int steps = work.end_step - work.first_step;
  int step = 0;
  if constexpr (OVERLAPS) {
#pragma unroll 1
    for (; step + 4 <= steps; step += 4) sum_four_steps(totals, shared, a, work, scales, step, at, me);
  }
  bool is_filled = false;
#pragma unroll 1
  for (; step < steps; ++step) {
    const u32 stage = at.stage;
    if (!is_filled) shared.filled[stage].wait(at.parity);
    at.advance();
    float sums[TILE_N / 2], factors[FACTORS];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      start_product(sums, shared, stage, piece, me);
      // All chores wait for this moment. Between two products, they would leave the tensor cores idle.
      if (BLOCK_SCALES && piece == 0) scales.take(factors, a, work.first_step, step, me);
      if (piece == PIECES - 1) is_filled = shared.filled[at.stage].has_ended(at.parity);
      wait_for_products<0>();
      pin(sums);
      if (piece == PIECES - 1) release(shared.emptied[stage], me);
      promote(totals[piece], sums, factors + 2 * piece * SCALE_RUNS);
    }
  }
}

inline void consume(Shared& shared, const Arguments& a, const Schedule& work, const Consumer& me) {
  Tile next = work.tile(work.first);
  BlockScales scales;
  Cursor at;
  if constexpr (BLOCK_SCALES) prefetch_scales(a, next, work.first_step);
  wait_for_previous_kernel();
  let_next_kernel_start();
  scales.start_tile(a, next, work.first_step, me);
  for (u32 index = work.first; index < work.count; index += work.stride) {
    const Tile tile = next;
    request_finish(shared.finish[me.warpgroup], a, tile, me);
    Sums totals = {};
    sum_tile(totals, shared, a, work, scales, at, me);
    if (SPLITS == 1 && index + work.stride < work.count)  // its scales arrive while this tile is stored
      next = work.tile(index + work.stride), scales.start_tile(a, next, work.first_step, me);
    wait_for_copies<0>();
    sync_warpgroup(me.warpgroup);
    if constexpr (SPLITS > 1) {  // this is the block's only tile
      const int tray = me.warp % TRAYS;
      if (tile.row + 16 * me.warp >= a.m) return;
      if (!gather(totals[0], shared.outboxes[tray], shared.gathered[tray], me.warp / TRAYS, work.rank)) return;
    }
    store_tile(totals, shared, a, tile, me);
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

  if (threadIdx.x == 32) a.weight.prefetch(), a.x.prefetch(), a.out_map.prefetch();
  if (warp == 0) {
    if (threadIdx.x < STAGES) shared.filled[threadIdx.x].init(1);
    if (threadIdx.x < STAGES) shared.emptied[threadIdx.x].init(CONSUMER_WARPS << IS_PAIRED);
    if (SPLITS > 1 && threadIdx.x < TRAYS) shared.gathered[threadIdx.x].init(1);
    Barrier::publish_inits();
    publish_to_copy_engine();
  }
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();

  if (warp < CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) grow_registers<CONSUMERS == 2 ? 232 : 160>();
    consume(shared, a, work, Consumer(warp));
  } else {
    if constexpr (MOVES_REGISTERS) shrink_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp == CONSUMER_WARPS && is_elected()) produce(shared, a, work);
    __syncwarp();
    if constexpr (IS_PAIRED) sync_cluster();
  }
}

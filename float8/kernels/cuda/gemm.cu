// out [m, n] = (x [m, k] * x_scale) @ (weight [n, k] * scale).T + bias, with both operands in fp8, on sm90.
//
// Blocks are persistent. One thread feeds a ring of stages through the copy engine, and one or two warpgroups consume
// the stages with WGMMA. The tensor cores keep only about 14 bits of a sum, so after each stage their sums are
// promoted: added to float32 totals.
//
// Macros: DENSE, FP8               the types of the result and of the weight; x is e4m3
//         TILE_M, TILE_N           a block's tile: 64, 128 or 256 rows, by a multiple of 32 columns up to 192
//         SHARES_X, SHARES_WEIGHT  two blocks with neighbouring tiles each load half of that operand for both
//         SPLITS                   this many blocks share one tile, each summing a part of k
//         BLOCK_STEPS              the scales change along k after this many steps, or never if it is 0
//         RESIDENT                 how many blocks a multiprocessor holds
//         SHARED_BYTES             the block's shared memory
#include "gemm_output.cuh"

// Wide tiles need the producers' registers, and only a whole warpgroup can hand them over.
constexpr bool MOVES_REGISTERS = CONSUMERS == 2 && (PIECES + 1) * TILE_N / 2 >= 128;
constexpr int THREADS = 32 * CONSUMER_WARPS + (MOVES_REGISTERS ? 128 : 32);

// One tile's rows of an operand. Of a shared operand, each block loads half for both.
template <bool IS_SHARED, int ROWS>
struct Rows {
  const TensorMap* map;
  int first, offset, bytes;

  Rows(const Operand& operand, int tile_start, int size, u32 rank) {
    const bool is_short = !IS_SHARED && tile_start < size && size - tile_start < ROWS;
    map = is_short ? &operand.last : &operand.whole, bytes = (is_short ? size - tile_start : ROWS) * STEP;
    first = tile_start + IS_SHARED * rank * (ROWS / 2), offset = (first - tile_start) * STEP;
  }

  void load(u8* stage, int step, Barrier& filled) const {
    if constexpr (IS_SHARED) map->load_to_both_blocks(stage + offset, first, step * STEP, filled);
    else map->load(stage, first, step * STEP, filled);
  }
};

struct TileRows {
  Rows<SHARES_X, TILE_M> x;
  Rows<SHARES_WEIGHT, TILE_N> weight;

  TileRows(const Arguments& a, Tile tile, u32 rank)
      : x(a.x, tile.row, a.m, rank), weight(a.weight, tile.column, a.n, rank) {}

  void start_stage(Shared& shared, u32 stage, int step) const {
    shared.filled[stage].arrive_expecting(x.bytes + weight.bytes);
    weight.load(shared.weight[stage], step, shared.filled[stage]);
  }
};

inline void produce(Shared& shared, const Arguments& a, const Schedule& work) {
  int loaded_early = a.weight_is_final ? min(STAGES, work.end_step - work.first_step) : 0;
  const TileRows first_tile(a, work.tile(work.first), work.rank);
  first_tile.x.map->prefetch();
#pragma unroll 1
  for (int stage = 0; stage < loaded_early; ++stage) first_tile.start_stage(shared, stage, work.first_step + stage);
  wait_for_previous_kernel();

  Cursor at;
  for (u32 index = work.first; index < work.count; index += work.stride) {
    const TileRows tile(a, work.tile(index), work.rank);
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, at.advance()) {
      if (loaded_early > 0) {
        --loaded_early;
      } else {
        shared.emptied[at.stage].wait(at.parity ^ 1);
        tile.start_stage(shared, at.stage, step);
      }
      tile.x.load(shared.x[at.stage], step, shared.filled[at.stage]);
    }
  }
}

// Starts one piece's product for one stage.
inline void start_product(float (&sums)[TILE_N / 2], const u8* x, const u8* weight) {
  const u64 x_operand = describe_operand(x), weight_operand = describe_operand(weight);
  begin_products();
#pragma unroll
  for (int offset = 0; offset < STEP; offset += 32) {
    u64 left = x_operand + offset / 16, right = weight_operand + offset / 16;
    int keeps = offset > 0;
    if constexpr (is_same<FP8, E5M2>) WGMMA(TILE_N, "e4m3.e5m2");
    else WGMMA(TILE_N, "e4m3.e4m3");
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

constexpr int FACTORS = 2 * PIECES * SCALE_RUNS;

// The products of x's and the weight's block scales. The four lanes that hold the same rows each load them for one of
// every four steps, a round ahead. So nothing waits for memory, and the grids may have any layout.
struct BlockScales {
  // Narrow tiles have quick steps, and registers to spare.
  static constexpr int DEPTH = PIECES * TILE_N > 128 ? 1 : PIECES * TILE_N > 64 ? 2 : 4, ROUND = 4 * DEPTH;
  int first_row, block_rows[SCALE_RUNS];
  float next_x[DEPTH][2 * PIECES], next_weight[DEPTH][SCALE_RUNS], products[DEPTH][FACTORS];

  BlockScales(const Arguments& a, Tile tile, const Consumer& me) : first_row(tile.row + me.first_row() + me.row) {
#pragma unroll
    for (int run = 0; run < SCALE_RUNS; ++run)
      block_rows[run] = u32(min(tile.column + run * SCALE_RUN, a.n - 1)) / a.block_rows;
  }

  void request_round(const Arguments& a, int first_step, const Consumer& me) {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      const int block = block_of_step(a, first_step + 4 * d + me.lane % 4);
      const float* x_column = a.x_scale + i64(block) * a.x_scale_column_stride;
      const float* weight_column = a.scale + i64(block) * a.scale_column_stride;
#pragma unroll
      for (int r = 0; r < 2 * PIECES; ++r)
        next_x[d][r] = x_column[i64(min(first_row + r / 2 * 64 + r % 2 * 8, a.m - 1)) * a.x_scale_row_stride];
#pragma unroll
      for (int run = 0; run < SCALE_RUNS; ++run)
        next_weight[d][run] = weight_column[i64(block_rows[run]) * a.scale_row_stride];
    }
  }

  // A factor for each of the thread's rows and each run of columns. `step` counts up from 0.
  void take(float (&factors)[FACTORS], const Arguments& a, int first_step, int step, const Consumer& me) {
    if (step % 4 == 0) {
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
#pragma unroll
        for (int i = 0; i < FACTORS; ++i) {
          if (step % ROUND == 0) products[d][i] = next_x[d][i / SCALE_RUNS] * next_weight[d][i % SCALE_RUNS];
          else if (d + 1 < DEPTH) products[d][i] = products[d + 1][i];
        }
    }
#pragma unroll
    for (int i = 0; i < FACTORS; ++i) factors[i] = __shfl_sync(ALL_LANES, products[0][i], step, 4);
    if (step % ROUND == 0) request_round(a, first_step + step + ROUND, me);
  }
};

inline void sum_tile(Sums& totals, Shared& shared, const Arguments& a, const Schedule& work, Tile tile, Cursor& at,
                     const Consumer& me) {
  float sums[TILE_N / 2];
  BlockScales scales(a, tile, me);
  if constexpr (BLOCK_SCALES) scales.request_round(a, work.first_step, me);
  bool is_filled = false;
#pragma unroll 1
  for (int step = 0; step < work.end_step - work.first_step; ++step) {
    const u32 stage = at.stage;
    if (!is_filled) shared.filled[stage].wait(at.parity);
    at.advance();
    float factors[FACTORS];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      start_product(sums, shared.x[stage] + (me.first_row() + 64 * piece) * STEP, shared.weight[stage]);
      // All chores wait for this moment. Between two products, they would leave the tensor cores idle.
      if (BLOCK_SCALES && piece == 0) scales.take(factors, a, work.first_step, step, me);
      if (piece == PIECES - 1) is_filled = shared.filled[at.stage].has_ended(at.parity);
      wait_for_products();
      pin(sums);
      if (piece == PIECES - 1) release(shared.emptied[stage], me);
#pragma unroll
      for (int i = 0; i < TILE_N / 2; ++i) {
        const float factor = BLOCK_SCALES ? factors[(2 * piece + i / 2 % 2) * SCALE_RUNS + 2 * i / SCALE_RUN] : 1.f;
        totals[piece][i] = fmaf(sums[i], factor, totals[piece][i]);
      }
      pin(totals[piece]);
    }
  }
}

inline void consume(Shared& shared, const Arguments& a, const Schedule& work, const Consumer& me) {
  // The first tile's scales come from far away, and nothing else would hide that.
  if (BLOCK_SCALES && threadIdx.x < TILE_N) {
    const i64 block_row = u32(min(work.tile(work.first).column + int(threadIdx.x), a.n - 1)) / a.block_rows;
    const i64 block = block_of_step(a, work.first_step + threadIdx.x);
    prefetch_to_l2(a.scale + block_row * a.scale_row_stride + block * a.scale_column_stride);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  Cursor at;
  for (u32 index = work.first; index < work.count; index += work.stride) {
    const Tile tile = work.tile(index);
    request_finish(shared.finish[me.warpgroup], a, tile, me);
    Sums totals = {};
    sum_tile(totals, shared, a, work, tile, at, me);
    wait_for_copies<0>();
    sync_warpgroup(me.warpgroup);
    if constexpr (SPLITS > 1) return gather_and_store_tile(totals, shared, a, tile, me, work.rank);  // its only tile
    else store_tile(totals, shared, a, tile, me);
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

  if (threadIdx.x == 32) a.weight.whole.prefetch(), a.weight.last.prefetch(), a.out_map.prefetch();
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(1);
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
    if (threadIdx.x == 32 * CONSUMER_WARPS) produce(shared, a, work);
    __syncwarp();
    if constexpr (CLUSTER > 1) sync_cluster();
  }
}

// out [m, n] = (x [m, k] * x_scale) @ (weight [n, k] * scale).T + bias, for e4m3 x and an fp8 weight, on sm90.
//
// Blocks are persistent. One thread feeds a pipeline of stages through TMA, and up to three warpgroups consume
// the stages with WGMMA. The tensor cores keep only about 14 bits of a sum, so after each stage their sums are
// promoted: added to float32 totals.
//
// Macros, beside those of matmul.cuh:
//         TILE_M, TILE_N           a block's tile: up to 256 rows in 64s, by up to 192 columns in 32s
//         SHARES_X                 two blocks with neighbouring tiles each load half of x for both
//         SHORT_BLOCKS             scales that change along k may differ for each row of the weight
//         HELD_SCALES              how many of the weight's scales a thread has registers for
//         SPLITS                   this many blocks share one tile, each summing a part of k
#include "sm90_gemm_scales.cuh"
#include "sm90_gemm_store.cuh"
#include "wgmma.cuh"

// Wide tiles need the producers' registers, and only a whole warpgroup can hand them over.
constexpr bool MOVES_REGISTERS = (CONSUMERS > 1 || BLOCK_SCALES) && RESIDENT * CONSUMERS * (PIECES + 1) * TILE_N >= 512;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 1 ? 216 : CONSUMERS == 2 ? 232 : 160;
constexpr int THREADS = 32 * CONSUMER_WARPS + (MOVES_REGISTERS ? 128 : 32 + BLOCK_SCALES * SCALE_THREADS);

// The producer's whole warp stays together if it finds groups or copies scales.
constexpr bool PRODUCES_AS_WARP = GROUPED || SPAN > 1;

inline void produce(Shared& shared, const Arguments& a, Scheduler work) {
  using WeightRows = Rows<TILE_N, false>;
  if constexpr (!GROUPED)
    if (const Tile first = own_tile(work, work.first); first.row < TILE_M && (!PRODUCES_AS_WARP || is_elected()))
      WeightRows(a.weight, first.column, a.n, work.rank).prefetch_start(work.first_step, work.end_step);
  wait_for_previous_kernel();

  State at;
  Place place;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    const Tile tile = own_tile(work, index);
    const Rows<TILE_M, SHARES_X> x(a.x, tile.row, a.m, work.rank);
    const WeightRows weight(a.weight, tile.group * a.weight_group_rows + tile.column, a.n, work.rank);
    const auto load_step = [&](int step) {
      Barrier& filled = shared.pipeline.acquire(at, x.bytes + weight.bytes + tma_loads_x_scales(a) * sizeof(XScales));
      weight.load(shared.weight[at.stage], step, filled, /* is_read_once */ tile.has_all_rows);
      x.load(shared.x[at.stage], step, filled);
      if (tma_loads_x_scales(a)) load_x_scales(shared, a, tile, step, at.stage, work.rank);
    };
    if constexpr (SPAN == 1) {
      for_each_step(at, work.first_step, work.end_step, load_step);
    } else {
      for (int step = work.first_step; step < work.end_step; step += SPAN) {
        place.start_span();
        copy_span(shared, a, tile, step, at, place.span);
        for_each_step<PRODUCES_AS_WARP>(at, step, min(step + SPAN, work.end_step), load_step);
      }
    }
  }
  if constexpr (SPAN > 1) commit_copies(), wait_for_copies<0>();
}

// Where a consumer's operands start in a stage.
struct Positions {
  u32 x, weight;

  Positions(const Shared& shared, u32 stage, const Consumer& me)
      : x(position_of(shared.x[0] + me.first_row() * STEP) + stage * (TILE_M * STEP / 16)),
        weight(position_of(shared.weight[0]) + stage * (TILE_N * STEP / 16)) {
    // Or they would be worked out just before the product. Smaller tiles are faster without this.
    if constexpr (PIECES == 2) asm volatile("" : "+r"(x), "+r"(weight)::"memory");
  }
};

// Starts one piece's product for one stage.
inline void start_product(float (&sums)[TILE_N / 2], Positions positions, int piece) {
  wgmma_fence();
#pragma unroll
  for (int offset = 0; offset < STEP; offset += 32) {
    u64 left = describe_operand(positions.x + (64 * piece * STEP + offset) / 16);
    u64 right = describe_operand(positions.weight + offset / 16);
    int keeps = offset > 0;
    if constexpr (is_same<FP8, E5M2>) WGMMA_FP8(TILE_N, "e4m3.e5m2");
    else WGMMA_FP8(TILE_N, "e4m3.e4m3");
  }
  wgmma_commit();
}

inline void promote(Sums& totals, int piece, const float (&sums)[TILE_N / 2], const Factors& factors) {
#pragma unroll
  for (int i = 0; i < TILE_N / 2; ++i) totals[piece][i] = factors.add(totals[piece][i], sums[i], piece, i);
  pin(totals[piece]);
}

// A narrow tile's products are too short to cover each other's latency, but it has room for two sets of sums. That
// pays only if k is split. Otherwise narrow tiles are waiting for L2 anyway.
constexpr bool OVERLAPS = TILE_M <= 128 && TILE_N <= 64 && SPLITS > 1 && !SHORT_BLOCKS;
static_assert(!OVERLAPS || SPAN == 1);

// Four steps, each started before the last is promoted. The compiler lets no such overlap cross the turn of a loop.
inline void sum_four_steps(Sums& totals, Shared& shared, State& at, const Consumer& me) {
  float sums[2][TILE_N / 2];
  State ended = at;
#pragma unroll
  for (int i = 0; i <= 4; ++i) {
    if (i < 4) {
      shared.pipeline.wait(at);
      start_product(sums[i % 2], Positions(shared, at.stage, me), 0);
      at.advance();
    }
    if (i == 0) continue;
    const Factors factors(shared, ended.stage, Place{}, me);
    if (i < 4) wgmma_wait<1>();
    else wgmma_wait<0>();
    pin(sums[(i - 1) % 2]);
    shared.pipeline.release<SHARES_X>(ended.stage), ended.advance();
    promote(totals, 0, sums[(i - 1) % 2], factors);
  }
}

// Waiting for the next stage during a product delays this one's release, which only the widest tiles can afford.
constexpr bool WAITS_EARLY = PIECES * TILE_N >= 192;
constexpr bool RELOADS_SCALES = SHORT_BLOCKS && TILE_N / 4 > HELD_SCALES;  // so the stage outlasts the promotion
// The other tiles would spill, or gain nothing.
constexpr bool UNROLLS_RELOADS = RELOADS_SCALES && CONSUMERS == 2 && TILE_N % 64 == 0 && !GROUPED;
constexpr int UNROLLED_STEPS = UNROLLS_RELOADS ? 4 : BORROWS_STAGE ? 2 : 1;

// Between one product's end and the next one's start, the tensor cores have only the other warpgroups to keep them
// busy. So all chores, and the tile's `set_up`, come while a product runs. With BORROWS_STAGE, each step releases the
// stage before its own. For the first step that is the last tile's, if this one `follows_a_tile`.
template <class SetUp>
inline void sum_tile(Sums& totals, Shared& shared, int steps, State& at, Place& place, bool follows_a_tile,
                     const Consumer& me, SetUp set_up) {
  if (OVERLAPS || (SPLITS > 1 && steps == 0)) {
    set_up();
#pragma unroll 1
    for (; OVERLAPS && steps >= 4; steps -= 4) sum_four_steps(totals, shared, at, me);
    if (steps == 0) return;
  }
  bool is_filled = false;
  u32 previous_stage = at.previous_stage();
  Positions positions(shared, at.stage, me);
  const auto sum_step = [&](bool is_first) {
    const u32 stage = at.stage;
    float sums[TILE_N / 2];
    if (is_first || (!WAITS_EARLY && !is_filled)) shared.pipeline.wait(at);
    start_product(sums, positions, 0);
    if (is_first && !OVERLAPS) set_up();
    is_first ? place.start_span() : place.advance();
    const Factors factors(shared, stage, place, me);
    if (BORROWS_STAGE && !is_first) shared.pipeline.release<SHARES_X>(previous_stage);
    at.advance(), --steps;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (piece > 0) start_product(sums, positions, piece);
      if (piece == PIECES - 1) positions = Positions(shared, at.stage, me);
      if (piece == PIECES - 1 && BORROWS_STAGE && is_first && follows_a_tile) return_stage(shared, previous_stage, me);
      if (piece == PIECES - 1 && WAITS_EARLY && steps > 0) shared.pipeline.wait(at);
      if (piece == PIECES - 1 && !WAITS_EARLY) is_filled = shared.pipeline.is_full(at);
      wgmma_wait<0>();
      pin(sums);
      if (piece == PIECES - 1 && !RELOADS_SCALES && !BORROWS_STAGE) shared.pipeline.release<SHARES_X>(stage);
      promote(totals, piece, sums, factors);
    }
    if constexpr (RELOADS_SCALES) shared.pipeline.release<SHARES_X>(stage);
    previous_stage = stage;
  };
  sum_step(true);
#pragma unroll UNROLLED_STEPS
  for (int left = steps; left > 0; --left) sum_step(false);
}

// For a warpgroup whose rows all lie past its group's end. It leaves the tensor cores to the others.
inline void skip_tile(Shared& shared, const Scheduler& work, State& at) {
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step, at.advance())
    shared.pipeline.wait(at), shared.pipeline.release<SHARES_X>(at.stage);
}

inline void consume(Shared& shared, const Arguments& a, Scheduler work, const Consumer& me) {
  if constexpr (BLOCK_SCALES && !GROUPED) prefetch_scales(a, own_tile(work, work.first), work.first_step);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (GROUPED) zero_leftover_rows(a, 32 * CONSUMER_WARPS);
  State at;
  Place place;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    if constexpr (GROUPED)
      if (const Tile tile = own_tile(work, index); tile.row + me.first_row() >= tile.end_row) {
        skip_tile(shared, work, at);
        continue;
      }
    Tile tile;
    Sums totals = {};
    sum_tile(totals, shared, work.end_step - work.first_step, at, place, index != work.first, me, [&] {
      tile = own_tile(work, index);
      if (has_epilogue_inputs(a)) load_epilogue_inputs(shared.epilogue[me.warpgroup], a, tile, me);
    });
    if (has_epilogue_inputs(a)) wait_for_copies<0>();
    // A stage may be overwritten only once the whole warpgroup has multiplied it.
    if (has_epilogue_inputs(a) || BORROWS_STAGE) sync_warpgroup(me.warpgroup);
    if constexpr (SPLITS > 1) {  // this is the block's only tile
      const int buffer = me.warp % BUFFERS, owner = me.warp / BUFFERS;
      if (tile.row + 16 * me.warp >= a.m) return;
      if (!reduce_splits(totals[0], shared.staging[buffer], shared.reduced[buffer], owner, work.rank)) return;
    }
    store_tile(totals, shared, a, tile, at.previous_stage(), me);
  }
  if (me.lane == 0) wait_for_tma_stores<0>();
  if constexpr (SHARES_X) sync_cluster();  // a block's barriers have to outlive its neighbour's arrivals
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if SHARES_X || SPLITS > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
sm90_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Scheduler work(a);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree

  if (threadIdx.x == 32) a.weight.prefetch(), a.x.prefetch(), a.out_map.prefetch();
  if (threadIdx.x == 64 && tma_loads_x_scales(a)) a.x_scale_map.prefetch();
  if (warp == 0) {
    shared.pipeline.init(CONSUMER_WARPS << SHARES_X, count_copiers(a));
    if (SPLITS > 1 && threadIdx.x < BUFFERS) shared.reduced[threadIdx.x].init(1);
    Barrier::publish_inits();
    fence_for_tma();
  }
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();

  if (warp < CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
    consume(shared, a, work, Consumer(warp));
  } else {
    if constexpr (MOVES_REGISTERS) shrink_registers<CONSUMERS < 3 ? 40 : 32>();
    if (warp == CONSUMER_WARPS && is_producer<PRODUCES_AS_WARP>()) produce(shared, a, work);
    if (BLOCK_SCALES && warp >= (THREADS - SCALE_THREADS) / 32) copy_scales(shared, a, work);
    __syncwarp();
    if constexpr (SHARES_X) sync_cluster();
  }
}

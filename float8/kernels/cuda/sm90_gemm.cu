// out [m, n] = (x [m, k] * x_scale) @ (weight [n, k] * scale).T + bias, for e4m3 x and an fp8 weight, on sm90.
//
// Blocks are persistent. One thread feeds a pipeline of stages through TMA, and up to three warpgroups consume
// the stages with WGMMA. The tensor cores keep only about 14 bits of a sum, so after each stage their sums are
// promoted: added to float32 totals.
//
// Macros, beside those of matmul.cuh:
//         TILE_M, TILE_N           a block's tile: up to 256 rows in 64s, by up to 192 columns in 32s
//         SHARES_X, SHARES_WEIGHT  two blocks with neighbouring tiles each load half of that operand for both
//         SHORT_BLOCKS             scales that change along k may differ for each row of the weight
//         HELD_SCALES              how many of the weight's scales a thread has registers for
//         SPLITS                   this many blocks share one tile, each summing a part of k
#include "epilogue.cuh"
#include "split_k.cuh"
#include "staged_scales.cuh"
#include "wgmma.cuh"

struct Arguments : Matmul {
  const float* x_scale;
  int x_scale_row_stride, x_scale_column_stride;
  int weight_group_rows;  // from one expert to the next
  Operand x, weight;
  TensorMap out_map;
};

constexpr int CONSUMERS = TILE_M == 256 ? 2 : TILE_M / 64, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int CONSUMER_ROWS = TILE_M / CONSUMERS, PIECES = CONSUMER_ROWS / 64;  // a piece is one WGMMA's 64 rows
constexpr int OCTETS = TILE_N / 8;  // of each eight columns, a thread holds two columns of two rows
constexpr bool IS_PAIRED = SHARES_X || SHARES_WEIGHT;
constexpr int CLUSTER = IS_PAIRED ? 2 : SPLITS;
static_assert((SHARES_X || GROUPED) + SHARES_WEIGHT + (SPLITS > 1) <= 1);

// Tiles start at multiples of TILE_N, so runs of this many columns never straddle two blocks of scales.
constexpr int SCALE_RUN = SHORT_BLOCKS ? 1 : (TILE_N & -TILE_N) < 128 ? (TILE_N & -TILE_N) : 128;
constexpr int BOX_COLUMNS = TILE_N % 64 ? 32 : 64;  // a warp stores boxes of 16 rows
constexpr int BOX_SIZE = 16 * BOX_COLUMNS * 2;
// The largest tile fills each box several times, which leaves room for a fourth stage.
constexpr int BOXES = PIECES * TILE_N < 256 ? PIECES * TILE_N / BOX_COLUMNS : BLOCK_SCALES ? 1 : 2;
// So as not to wait for those stores, a warp borrows two more boxes: its own rows of x in the tile's last stage.
constexpr bool BORROWS_STAGE = PIECES * TILE_N == 256 && !GROUPED;

using Sums = float[PIECES][TILE_N / 2];

// What the epilogue needs for a consumer's rows of a tile.
struct alignas(8) EpilogueInputs {
  float x_scale[BLOCK_SCALES ? 2 : CONSUMER_ROWS], scale[BLOCK_SCALES ? 2 : TILE_N];
  u32 bias[TILE_N / 2];
};

struct BlockScales {
  using OfX = StagedScales<TILE_M, STEP, 1, STEP>;
  using OfWeight = StagedScales<TILE_N, STEP, SCALE_RUN, STEP>;
  OfX x;
  OfWeight weight;
};

using Staging = SplitBuffer<TILE_N / 2, BOXES * BOX_SIZE>;
constexpr int BUFFERS = count_buffers(CONSUMER_WARPS);
static_assert(SPLITS == 1 || PIECES == 1);

constexpr int STAGE_BYTES = (TILE_M + TILE_N) * STEP + BLOCK_SCALES * sizeof(BlockScales);
constexpr int OTHER_BYTES = BUFFERS * (sizeof(Staging) + sizeof(Barrier)) + CONSUMERS * sizeof(EpilogueInputs);
constexpr int STAGES = (SHARED_BYTES - OTHER_BYTES) / (STAGE_BYTES + 2 * sizeof(Barrier));
using State = PipelineState<STAGES>;

// Swizzled boxes come first, since they need to start at multiples of 1024 bytes.
struct Shared {
  u8 x[STAGES][TILE_M * STEP], weight[STAGES][TILE_N * STEP];
  Staging staging[BUFFERS];
#if BLOCK_COLUMNS
  BlockScales scales[STAGES];
#endif
  EpilogueInputs epilogue[CONSUMERS];
  Pipeline<STAGES> pipeline;
  Barrier reduced[BUFFERS];
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

// A consumer thread. Of each piece it holds the rows `row` and `row + 8`, counted from its warpgroup's first.
struct Consumer {
  int warp, warpgroup, lane, row;

  explicit Consumer(int warp)
      : warp(warp), warpgroup(warp / 4), lane(threadIdx.x % 32), row(warp % 4 * 16 + lane / 4) {}
  int first_row() const { return warpgroup * CONSUMER_ROWS; }
};

// Bands of this many rows make the tiles that run together cover about a square. Groups are seldom that tall.
constexpr int CLUSTER_ROWS = TILE_M << SHARES_WEIGHT, BAND_ROWS = GROUPED ? 0 : 2048;
using Order = OrderOfTiles<CLUSTER_ROWS, (TILE_N << SHARES_X), BAND_ROWS>;
using Scheduler = TileScheduler<Order, STEP, CLUSTER, (SPLITS > 1)>;

inline Tile own_tile(const Scheduler& work, u32 index) {
  Tile tile = work.tile(index);
  tile.row += SHARES_WEIGHT * work.rank * TILE_M, tile.column += SHARES_X * work.rank * TILE_N;
  return tile;
}

// The first tile's scales come from far away, and nothing else would hide that.
inline void prefetch_scales(const Arguments& a, Tile tile, int first_step) {
  const i64 block = block_of_step<STEP>(a, first_step + threadIdx.x);
  if (threadIdx.x < TILE_N)
    prefetch_to_l2(scales_of_row(a, tile.group, tile.column + threadIdx.x) + block * a.scale_column_stride);
}

// Rows past the end have the last row's.
inline const float* x_scales_of_row(const Arguments& a, int row) {
  return a.x_scale + i64(min(row, a.m - 1)) * a.x_scale_row_stride;
}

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

// Each warp fills its boxes, and TMA writes them out while the next tile is being multiplied.
inline void store_tile(const Sums& sums, Shared& shared, const Arguments& a, Tile tile, State at, const Consumer& me) {
  const EpilogueInputs& inputs = shared.epilogue[me.warpgroup];
  uint2 results[PIECES][OCTETS];  // all at once, since no read of `inputs` can overtake a store to a box
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet)
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      results[piece][octet] = epilogue_of_octet(sums[piece] + 4 * octet, inputs, piece, octet, me);

  u8* boxes = shared.staging[me.warp % BUFFERS].result;
  u8* rows_of_x = shared.x[(at.stage + STAGES - 1) % STAGES] + (me.first_row() + me.warp % 4 * 16) * STEP;
  const u32 row_start = me.lane % 16 * BOX_COLUMNS * 2, swizzle = row_start / 128 % (BOX_COLUMNS / 8);
  const u32 first_octet = kept(row_start + (me.lane / 16 ^ swizzle) * 16);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
    for (int column = 0; column < TILE_N; column += BOX_COLUMNS) {
      const int index = (piece * TILE_N + column) / BOX_COLUMNS;
      const bool is_borrowed = BORROWS_STAGE && (index == 1 || index == 2);
      u8* box = is_borrowed ? rows_of_x + (index - 1) * 64 * STEP : boxes + index % BOXES * BOX_SIZE;
      if (me.lane == 0 && !BORROWS_STAGE) wait_for_tma_stores<BOXES - 1>();
      if (me.lane == 0 && BORROWS_STAGE && index == 0) wait_for_tma_stores<0>();
      if (me.lane == 0 && BORROWS_STAGE && index == 3 && BOXES == 1) wait_for_tma_stores<2>();
      __syncwarp();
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

// One step into the next tile, the stores from the borrowed boxes have had time to end.
inline void return_borrowed_stage(Shared& shared, State at, const Consumer& me) {
  if (me.lane == 0) wait_for_tma_stores<1>();
  shared.pipeline.release<IS_PAIRED>((at.stage + STAGES - 2) % STAGES);
}

// Wide tiles need the producers' registers, and only a whole warpgroup can hand them over.
constexpr bool MOVES_REGISTERS = (CONSUMERS > 1 || BLOCK_SCALES) && RESIDENT * CONSUMERS * (PIECES + 1) * TILE_N >= 512;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 1 ? 216 : CONSUMERS == 2 ? 232 : 160;
constexpr int THREADS = 32 * CONSUMER_WARPS + (MOVES_REGISTERS ? 128 : 32 + BLOCK_SCALES * SCALE_THREADS);

// TMA disturbs the consumers less than the copiers do, but it needs a step's scales of x to lie in aligned fours.
inline bool tma_loads_x_scales(const Arguments& a) {
  const bool is_aligned = u64(a.x_scale) % 16 == 0 && (a.x_scale_column_stride | a.m) % 4 == 0;
  return BLOCK_SCALES && !GROUPED && a.x_scale_row_stride == 1 && is_aligned;
}

inline u32 count_copiers(const Arguments& a) {
  return BLOCK_SCALES * (tma_loads_x_scales(a) ? min(TILE_N / SCALE_RUN, SCALE_THREADS) : SCALE_THREADS);
}

inline void produce(Shared& shared, const Arguments& a, Scheduler work) {
  using WeightRows = Rows<TILE_N, SHARES_WEIGHT>;
  if constexpr (!GROUPED)
    if (const Tile first = own_tile(work, work.first); first.row < CLUSTER_ROWS)
      WeightRows(a.weight, first.column, a.n, work.rank).prefetch_start(work.first_step, work.end_step);
  wait_for_previous_kernel();

  State at;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    const Tile tile = own_tile(work, index);
    const Rows<TILE_M, SHARES_X> x(a.x, tile.row, a.m, work.rank);
    const WeightRows weight(a.weight, tile.group * a.weight_group_rows + tile.column, a.n, work.rank);
    const u32 scale_bytes = tma_loads_x_scales(a) ? x.bytes / BOX_BYTES * sizeof(float) : 0;
    for_each_step(at, work.first_step, work.end_step, [&](int step) {
      Barrier& filled = shared.pipeline.acquire(at, x.bytes + weight.bytes + scale_bytes);
      weight.load(shared.weight[at.stage], step, filled, /* is_read_once */ tile.has_all_rows);
      x.load(shared.x[at.stage], step, filled);
#if BLOCK_COLUMNS
      const float* scales = a.x_scale + tile.row + wide_product(block_of_step<STEP>(a, step), a.x_scale_column_stride);
      if (scale_bytes) load_bytes(&shared.scales[at.stage].x, scales, scale_bytes, filled);
#endif
    });
  }
}

// Starts one piece's product for one stage.
inline void start_product(float (&sums)[TILE_N / 2], const Shared& shared, u32 stage, int piece, const Consumer& me) {
  wgmma_fence();
#pragma unroll
  for (int offset = 0; offset < STEP; offset += 32) {
    u64 left = describe_operand(shared.x[0] + me.first_row() * STEP,
                                stage * (TILE_M * STEP / 16) + (64 * piece * STEP + offset) / 16);
    u64 right = describe_operand(shared.weight[0], stage * (TILE_N * STEP / 16) + offset / 16);
    int keeps = offset > 0;
    if constexpr (is_same<FP8, E5M2>) WGMMA_FP8(TILE_N, "e4m3.e5m2");
    else WGMMA_FP8(TILE_N, "e4m3.e4m3");
  }
  wgmma_commit();
}

#if BLOCK_COLUMNS
inline void copy_scales(Shared& shared, const Arguments& a, const Scheduler& work) {
  if (threadIdx.x % SCALE_THREADS >= count_copiers(a)) return;
  produce_scales(shared.pipeline, a, work, [&](const Scheduler& work, u32 index) {
    const Tile tile = own_tile(work, index);
    const auto x_scales_of = [&](int row) { return x_scales_of_row(a, tile.row + row); };
    const auto scales_of = [&](int row) { return scales_of_row(a, tile.group, tile.column + row); };
    const BlockScales::OfX::Copier x(a.x_scale, a.x_scale_column_stride, x_scales_of);
    const BlockScales::OfWeight::Copier weight(a.scale, a.scale_column_stride, scales_of);
    return [&, x, weight](u32 stage, int step) {
      if (!tma_loads_x_scales(a)) x.copy(shared.scales[stage].x, a, step * STEP);
      weight.copy(shared.scales[stage].weight, a, step * STEP);
    };
  });
}

// The block scales of a thread's sums in one step. A load from shared memory is slow while WGMMA runs, so they are
// asked for before the product ends, as far as there are registers.
struct Factors {
  static constexpr int RUNS = SHORT_BLOCKS ? TILE_N / 4 : TILE_N / SCALE_RUN;
  static constexpr int EARLY = RUNS < HELD_SCALES ? RUNS : HELD_SCALES;
  const BlockScales& staged;
  u32 first_column;
  float of_row[PIECES][2], of_run[EARLY];

  Factors(const Shared& shared, u32 stage, const Consumer& me)
      : staged(shared.scales[stage]), first_column(u32(me.lane) % 4 * 2) {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; ++i)
      of_row[i / 2][i % 2] = staged.x.of(me.first_row() + me.row + i / 2 * 64 + i % 2 * 8, 0);
#pragma unroll
    for (int run = 0; run < EARLY; ++run) of_run[run] = load(run);
  }

  float load(int run) const {
    return staged.weight.of(SHORT_BLOCKS ? run / 2 * 8 + first_column + run % 2 : run * SCALE_RUN, 0);
  }

  float add(float total, float sum, int piece, int i) const {
    const int run = SHORT_BLOCKS ? i / 4 * 2 + i % 2 : 2 * i / SCALE_RUN;
    const float x_scale = of_row[piece][i / 2 % 2], scale = run < EARLY ? of_run[run] : load(run);
    return SHORT_BLOCKS ? fmaf(sum * scale, x_scale, total) : fmaf(sum, x_scale * scale, total);
  }
};
#else
inline void copy_scales(Shared&, const Arguments&, const Scheduler&) {}

struct Factors {
  Factors(const Shared&, u32, const Consumer&) {}
  float add(float total, float sum, int, int) const { return fmaf(sum, 1.f, total); }
};
#endif

inline void promote(Sums& totals, int piece, const float (&sums)[TILE_N / 2], const Factors& factors) {
#pragma unroll
  for (int i = 0; i < TILE_N / 2; ++i) totals[piece][i] = factors.add(totals[piece][i], sums[i], piece, i);
  pin(totals[piece]);
}

// A narrow tile's products are too short to cover each other's latency, but it has room for two sets of sums. That
// pays only if k is split. Otherwise narrow tiles are waiting for L2 anyway.
constexpr bool OVERLAPS = TILE_M <= 128 && TILE_N <= 64 && SPLITS > 1 && !SHORT_BLOCKS;

// Four steps, each started before the last is promoted. The compiler lets no such overlap cross the turn of a loop.
inline void sum_four_steps(Sums& totals, Shared& shared, State& at, const Consumer& me) {
  float sums[2][TILE_N / 2];
  State ended = at;
#pragma unroll
  for (int i = 0; i <= 4; ++i) {
    if (i < 4) {
      shared.pipeline.wait(at);
      start_product(sums[i % 2], shared, at.stage, 0, me);
      at.advance();
    }
    if (i == 0) continue;
    const Factors factors(shared, ended.stage, me);
    if (i < 4) wgmma_wait<1>();
    else wgmma_wait<0>();
    pin(sums[(i - 1) % 2]);
    shared.pipeline.release<IS_PAIRED>(ended.stage), ended.advance();
    promote(totals, 0, sums[(i - 1) % 2], factors);
  }
}

// Waiting for the next stage during a product delays this one's release, which only the widest tiles can afford.
constexpr bool WAITS_EARLY = PIECES * TILE_N >= 192;
constexpr bool RELOADS_SCALES = SHORT_BLOCKS && TILE_N / 4 > HELD_SCALES;  // so the stage outlasts the promotion
// Only those loads gain from it, and the other tiles would spill.
constexpr int UNROLLED_STEPS = RELOADS_SCALES && CONSUMERS == 2 && TILE_N % 64 == 0 && !GROUPED ? 4 : 1;

// Between one product's end and the next one's start, the tensor cores have only the other warpgroups to keep them
// busy. So all chores, and the tile's `set_up`, come while a product runs.
template <class SetUp>
inline void sum_tile(Sums& totals, Shared& shared, int steps, State& at, bool follows_a_tile, const Consumer& me,
                     SetUp set_up) {
  if (OVERLAPS || (SPLITS > 1 && steps == 0)) {
    set_up();
#pragma unroll 1
    for (; OVERLAPS && steps >= 4; steps -= 4) sum_four_steps(totals, shared, at, me);
    if (steps == 0) return;
  }
  bool is_filled = false;
  const auto sum_step = [&](bool is_first) {
    const u32 stage = at.stage;
    float sums[TILE_N / 2];
    if (is_first || (!WAITS_EARLY && !is_filled)) shared.pipeline.wait(at);
    start_product(sums, shared, stage, 0, me);
    if (is_first && !OVERLAPS) set_up();
    const Factors factors(shared, stage, me);
    at.advance(), --steps;
    const bool releases = !BORROWS_STAGE || steps > 0;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (piece > 0) start_product(sums, shared, stage, piece, me);
      if (piece == PIECES - 1 && WAITS_EARLY && steps > 0) shared.pipeline.wait(at);
      if (piece == PIECES - 1 && !WAITS_EARLY) is_filled = shared.pipeline.is_full(at);
      wgmma_wait<0>();
      pin(sums);
      if (piece == PIECES - 1 && !RELOADS_SCALES && releases) shared.pipeline.release<IS_PAIRED>(stage);
      promote(totals, piece, sums, factors);
    }
    if (RELOADS_SCALES && releases) shared.pipeline.release<IS_PAIRED>(stage);
  };
  sum_step(true);
  if (BORROWS_STAGE && follows_a_tile) return_borrowed_stage(shared, at, me);
#pragma unroll UNROLLED_STEPS
  for (int left = steps; left > 0; --left) sum_step(false);
}

// For a warpgroup whose rows all lie past its group's end. It leaves the tensor cores to the others.
inline void skip_tile(Shared& shared, const Scheduler& work, State& at) {
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step, at.advance())
    shared.pipeline.wait(at), shared.pipeline.release<IS_PAIRED>(at.stage);
}

inline void consume(Shared& shared, const Arguments& a, Scheduler work, const Consumer& me) {
  if constexpr (BLOCK_SCALES && !GROUPED) prefetch_scales(a, own_tile(work, work.first), work.first_step);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (GROUPED) zero_leftover_rows(a, 32 * CONSUMER_WARPS);
  State at;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    if constexpr (GROUPED)
      if (const Tile tile = own_tile(work, index); tile.row + me.first_row() >= tile.end_row) {
        skip_tile(shared, work, at);
        continue;
      }
    Tile tile;
    Sums totals = {};
    sum_tile(totals, shared, work.end_step - work.first_step, at, index != work.first, me, [&] {
      tile = own_tile(work, index);
      load_epilogue_inputs(shared.epilogue[me.warpgroup], a, tile, me);
    });
    wait_for_copies<0>();
    sync_warpgroup(me.warpgroup);
    if constexpr (SPLITS > 1) {  // this is the block's only tile
      const int buffer = me.warp % BUFFERS, owner = me.warp / BUFFERS;
      if (tile.row + 16 * me.warp >= a.m) return;
      if (!reduce_splits(totals[0], shared.staging[buffer], shared.reduced[buffer], owner, work.rank)) return;
    }
    store_tile(totals, shared, a, tile, at, me);
  }
  if (me.lane == 0) wait_for_tma_stores<0>();
  if constexpr (IS_PAIRED) sync_cluster();  // a block's barriers have to outlive its neighbour's arrivals
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if SHARES_X || SHARES_WEIGHT || SPLITS > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
sm90_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Scheduler work(a);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree

  if (threadIdx.x == 32) a.weight.prefetch(), a.x.prefetch(), a.out_map.prefetch();
  if (warp == 0) {
    shared.pipeline.init(CONSUMER_WARPS << IS_PAIRED, count_copiers(a));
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
    if (warp == CONSUMER_WARPS && is_producer()) produce(shared, a, work);
    if (BLOCK_SCALES && warp >= (THREADS - SCALE_THREADS) / 32) copy_scales(shared, a, work);
    __syncwarp();
    if constexpr (IS_PAIRED) sync_cluster();
  }
}

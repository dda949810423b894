// out [m, n] = x [m, k] @ (weight [n, k] * scale).T + bias, for 16-bit x and an fp8 weight, on sm90.
//
// Blocks are persistent, and one thread feeds a pipeline of stages through TMA. widening.cuh multiplies them.
//
// Macros, beside those of matmul.cuh:
//         CONSUMERS     the warpgroups of a block
//         X_ROWS        a tile's rows of x: a multiple of 16
//         SHORT_BLOCKS  scales may differ for each row and every 32 columns, and so travel with the stages
//         SCALE_ORDER   one of the names in staged_scales.cuh
//         SPLITS        this many blocks share one tile, each summing a part of k
#include "epilogue.cuh"
#include "split_k.cuh"
#include "staged_scales.cuh"
#include "widening.cuh"

struct Arguments : Matmul {
  int weight_group_rows;  // from one expert to the next
  Operand x, weight;
};

constexpr int ROWS = 64 * CONSUMERS, CONSUMER_WARPS = 4 * CONSUMERS, BUFFERS = count_buffers(CONSUMER_WARPS);
constexpr int THREADS = 32 * CONSUMER_WARPS + 32 + SHORT_BLOCKS * SCALE_THREADS;

using ShortScales = StagedScales<ROWS, STEP, 1, BLOCK_COLUMNS % STEP ? 32 : STEP, ScaleOrder::SCALE_ORDER>;
using Staging = SplitBuffer<X_ROWS / 2, 16 * 16 * 2>;
constexpr int STAGES = (SHARED_BYTES - sizeof(Identity) - BUFFERS * (sizeof(Staging) + sizeof(Barrier))) /
                       ((2 * X_ROWS + ROWS) * BOX_BYTES + SHORT_BLOCKS * sizeof(ShortScales) + 2 * sizeof(Barrier));
using State = PipelineState<STAGES>;

// Swizzled boxes come first, since they need to start at multiples of 1024 bytes.
struct Shared {
  u8 x[STAGES][2][X_ROWS * BOX_BYTES], weight[STAGES][ROWS * BOX_BYTES];
  Identity identity;
  Staging staging[BUFFERS];
#if SHORT_BLOCKS
  ShortScales scales[STAGES];
#endif
  Pipeline<STAGES> pipeline;
  Barrier reduced[BUFFERS];
};
static_assert(STAGES >= 3 && STAGES <= 32 && sizeof(Shared) <= SHARED_BYTES);

using Scheduler = TileScheduler<OrderOfTiles<X_ROWS, ROWS>, STEP, SPLITS, (SPLITS > 1)>;

inline void produce(Shared& shared, const Arguments& a, Scheduler work) {
  if constexpr (!GROUPED)
    if (const Tile first = work.tile(work.first); first.row == 0)
      Rows<ROWS>(a.weight, first.column, a.n).prefetch_start(work.first_step, work.end_step);
  wait_for_previous_kernel();

  State at;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    const Tile tile = work.tile(index);
    const Rows<X_ROWS> x(a.x, tile.row, a.m);
    const Rows<ROWS> weight(a.weight, tile.group * a.weight_group_rows + tile.column, a.n);
    for_each_step(at, work.first_step, work.end_step, [&](int step) {
      Barrier& filled = shared.pipeline.acquire(at, 2 * x.bytes + weight.bytes);
      weight.load(shared.weight[at.stage], step, filled, /* is_read_once */ tile.has_all_rows);
      x.load(shared.x[at.stage][0], 2 * step, filled);
      x.load(shared.x[at.stage][1], 2 * step + 1, filled);
    });
  }
}

#if SHORT_BLOCKS
inline void copy_scales(Shared& shared, const Arguments& a, const Scheduler& work) {
  produce_scales(shared.pipeline, a, work, [&](const Scheduler& work, u32 index) {
    const Tile tile = work.tile(index);
    const auto scales_of = [&](int row) { return scales_of_row(a, tile.group, tile.column + row); };
    const ShortScales::Copier copier(a.scale, a.scale_column_stride, scales_of);
    return [&, copier](u32 stage, int step) { copier.copy(shared.scales[stage], a, step * STEP); };
  });
}

inline void sum_scaled_tile(Sums& sums, Shared& shared, const Arguments&, const Scheduler& work, Tile, State& at,
                            int warp) {
  const u32 row = 16 * warp + threadIdx.x % 32 / 4;
  sum_tile(sums, shared, work.end_step - work.first_step, at, warp, [&](int) {
    RunScales scales;
#pragma unroll
    for (int i = 0; i < 8; ++i) scales.of[i / 4][i % 4] = shared.scales[at.stage].of(row + i / 4 * 8, i % 4 * 32);
    return scales;
  });
}
#else
// A warp's rows lie in one row of blocks. Each lane loads its scale for one of every 32 steps, a round ahead.
struct BlockScales {
  const float* row;
  float current, next;

  BlockScales(const Arguments& a, const float* row, int first_step) : row(row) {
    if constexpr (BLOCK_SCALES) request_round(a, first_step);
  }

  void request_round(const Arguments& a, u32 first_step) {
    const u32 block = block_of_step<STEP>(a, first_step + threadIdx.x % 32);
    next = row[i64(block) * a.scale_column_stride];
  }

  // `step` counts up from 0.
  float take(const Arguments& a, int first_step, int step) {
    if constexpr (!BLOCK_SCALES) return 1.f;
    if (step % 32 == 0) current = next, request_round(a, first_step + step + 32);
    return __shfl_sync(ALL_LANES, current, step);
  }
};

inline void copy_scales(Shared&, const Arguments&, const Scheduler&) {}

inline void sum_scaled_tile(Sums& sums, Shared& shared, const Arguments& a, const Scheduler& work, Tile tile, State& at,
                            int warp) {
  BlockScales scales(a, scales_of_row(a, tile.group, tile.column + 16 * warp), work.first_step);
  sum_tile(sums, shared, work.end_step - work.first_step, at, warp,
           [&](int step) { return RunScales::all(scales.take(a, work.first_step, step)); });
}
#endif

// The sums are the result transposed. A warp turns 16 x 16 of them at a time, so that it can write whole sectors.
inline void store_tile(const Sums& sums, Epilogue upper, Epilogue lower, Staging& staging, const Arguments& a,
                       Tile tile, int weight_row) {
  const int lane = threadIdx.x % 32, row = tile.row + lane / 2, column = weight_row + lane % 2 * 8;
  uint4* vectors = reinterpret_cast<uint4*>(staging.result);
  const auto pair = [&](Epilogue epilogue, int i) {
    return DENSE::narrow_pair(epilogue.apply(sums[i]), epilogue.apply(sums[i + 1]));
  };
#pragma unroll
  for (int i = 0; i < X_ROWS / 2; i += 8) {
    store_transposed_matrices(vectors + lane, pair(upper, i), pair(upper, i + 4), pair(lower, i + 2),
                              pair(lower, i + 6));
    __syncwarp();
    const uint4 vector = vectors[lane % 2 * 16 + lane / 2];
    __syncwarp();
    if (row + 2 * i < tile.end_row && column < a.n)
      *reinterpret_cast<uint4*>(a.out + i64(row + 2 * i) * a.n + column) = vector;
  }
}

inline void consume(Shared& shared, const Arguments& a, Scheduler work, int warp) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (GROUPED) zero_leftover_rows(a, 32 * CONSUMER_WARPS);
  State at;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    const Tile tile = work.tile(index);
    const int weight_row = tile.column + 16 * warp, own_row = weight_row + threadIdx.x % 32 / 4;
    const int buffer = warp % BUFFERS;
    const Epilogue upper = Epilogue::load(a, tile.group, own_row), lower = Epilogue::load(a, tile.group, own_row + 8);
    Sums sums = {};
    if (work.end_step != work.first_step) sum_scaled_tile(sums, shared, a, work, tile, at, warp);
    if constexpr (SPLITS > 1)  // this is the block's only tile
      if (!reduce_splits(sums, shared.staging[buffer], shared.reduced[buffer], warp / BUFFERS, work.rank)) return;
    store_tile(sums, upper, lower, shared.staging[buffer], a, tile, weight_row);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if SPLITS > 1
__cluster_dims__(SPLITS, 1, 1)
#endif
sm90_mixed_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Scheduler work(a);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree

  if (threadIdx.x == 32) a.weight.prefetch(), a.x.prefetch();
  shared.pipeline.init(CONSUMER_WARPS, SHORT_BLOCKS * SCALE_THREADS);
  if (SPLITS > 1 && threadIdx.x < BUFFERS) shared.reduced[threadIdx.x].init(1);
  if (warp < 4) shared.identity.fill(threadIdx.x);
  publish_barriers<SPLITS>();

  if (warp < CONSUMER_WARPS) consume(shared, a, work, warp);
  else if (SHORT_BLOCKS && warp > CONSUMER_WARPS) copy_scales(shared, a, work);
  else if (is_producer()) produce(shared, a, work);
}

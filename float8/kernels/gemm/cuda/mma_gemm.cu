// out [m, n] = x [m, k] @ (weight [n, k] * scale).T + bias, with mma.sync and cp.async, so on any GPU from sm80 on.
//
// A block owns ROWS weight rows and X_ROWS rows of x, which pass through a pipeline of stages in shared memory. For
// 16-bit x the weight is widened to x's dtype, with its scale if that changes along k. For fp8 x the sums are promoted
// to float32 after every run. Warps that split k add in a fixed order.
//
// Macros, beside those of matmul.cuh:
//         X_IS_FP8                     x is e4m3 with scales of its own, which needs sm89
//         WIDE_STAGES                  the block widens the weight on its way into a stage, and no warp does so again
//         SCALE_ROWS                   this many weight rows have the same scales: 1, or a multiple of 16
//         TILES, X_TILES, RUN          in each step a warp multiplies TILES x 16 weight rows by X_TILES x 8 rows of x,
//                                      over RUN columns
//         ROW_WARPS, X_WARPS, K_WARPS  how those warps divide the weight rows, x, and each stage's columns
//         LOAD_WARPS                   further warps that only fill the stages, since issuing copies stalls a warp
//         HELD_TILES                   of x, whose product waits until the next step has begun
//         STAGES                       the depth of the pipeline
//         ONLY_MARKED                  tiles with no marked weight row keep the results that `out` already holds
#include "mma_multipliers.cuh"
#include "scheduler.cuh"

struct Arguments : Matmul {
  const u8* x;
  const u8* weight;
  const float* x_scale;
  i64 weight_stride, weight_group_stride;
  int x_scale_row_stride, x_scale_column_stride;
  const int* marks;  // [n]
};

constexpr int BAND_ROWS = 1024;                // of x, which then stay even in a small L2
constexpr int OWN_TILES = X_TILES / K_WARPS;  // of x. Warps that split k each finish some of them

struct Shared {
  union {
    u8 stages[STAGES][STAGE_BYTES];
    float4 partial_sums[K_WARPS][K_WARPS > 1 ? TILE_WARPS : 1][TILES][X_TILES][32];
  };
  Epilogue epilogues[ROWS];
  float x_scales[X_ROWS];  // those that the main loop has not applied
  Tile tile;               // a group's, which would take registers from the main loop
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2 && X_TILES % K_WARPS == 0);

// Warps that load and warps that multiply meet from different loops, which __syncthreads does not allow.
inline void sync_all_warps() { asm volatile("bar.sync 0, %0;" ::"n"(THREADS) : "memory"); }
inline void sync_mma_warps() { asm volatile("bar.sync 1, %0;" ::"n"(MMA_THREADS) : "memory"); }

// Each warp reads all of the tile's marks, so the whole block agrees.
inline bool has_marked_row(const Arguments& a, Tile tile) {
  int marks = 0;
  for (int i = threadIdx.x % 32; i < ROWS; i += 32) marks |= a.marks[min(tile.column + i, a.n - 1)];
  return __any_sync(ALL_LANES, marks);
}

// Afterwards a warp's first OWN_TILES hold the whole sums of its share of x.
inline void reduce_over_k(Sums& own, Shared& shared) {
  sync_mma_warps();  // everyone has left the stages
#pragma unroll
  for (int i = 0; i < TILES * X_TILES; ++i) {
    const int w = i / X_TILES, t = i % X_TILES;
    const auto& sums = own.sums[w][t];
    shared.partial_sums[own.k_warp][own.tile_warp][w][t][own.lane] = {sums[0], sums[1], sums[2], sums[3]};
  }
  sync_mma_warps();
#pragma unroll
  for (int i = 0; i < TILES * OWN_TILES; ++i) {
    const int w = i / OWN_TILES, t = i % OWN_TILES, own_t = own.k_warp * OWN_TILES + t;
    float4 total = shared.partial_sums[0][own.tile_warp][w][own_t][own.lane];
#pragma unroll
    for (int warp = 1; warp < K_WARPS; ++warp) {
      const float4 part = shared.partial_sums[warp][own.tile_warp][w][own_t][own.lane];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    auto& sums = own.sums[w][t];
    sums[0] = total.x, sums[1] = total.y, sums[2] = total.z, sums[3] = total.w;
  }
}

// Eight lanes write a whole sector.
inline void store(const Sums& own, const Shared& shared, const Arguments& a, Tile tile) {
  Epilogue epilogues[TILES][2];
#pragma unroll
  for (int r = 0; r < 2 * TILES; ++r) epilogues[r / 2][r % 2] = shared.epilogues[own.row + r / 2 * 16 + r % 2];
#pragma unroll
  for (int j = 0; j < 2 * OWN_TILES; ++j) {
    const int t = j / 2, i = j % 2, x_row = own.x_row_of_sum(own.k_warp * OWN_TILES + t, i);
    const int column = tile.column + own.row;
    const float x_scale = !X_IS_FP8 ? WIDENING_GAIN : BLOCK_SCALES ? 1.f : shared.x_scales[x_row];
    u16* out = a.out + i64(tile.row + x_row) * a.n + column;
#pragma unroll
    for (int w = 0; w < TILES; ++w) {
      const u32 pair = DENSE::narrow_pair(epilogues[w][0].apply(own.sums[w][t][i], x_scale),
                                          epilogues[w][1].apply(own.sums[w][t][2 + i], x_scale));
      if (tile.row + x_row < tile.end_row && column + 16 * w < a.n) *reinterpret_cast<u32*>(out + 16 * w) = pair;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  OrderOfTiles<X_ROWS, ROWS, BAND_ROWS> order(a.m, a.n);
  if constexpr (GROUPED) {
    wait_for_previous_kernel();
    zero_leftover_rows(a, THREADS);
    if (!order.reaches(a, blockIdx.x)) return;
  }
  const Tile tile = order.tile(blockIdx.x);
  if constexpr (ONLY_MARKED) {
    wait_for_previous_kernel();
    if (!has_marked_row(a, tile)) return;
  }
  const u32 x_stride = a.k * (X_PITCH / STEP), stages = kept(shared_address(memory));
  const Rows weight = {a.weight + tile.group * a.weight_group_stride + tile.column * a.weight_stride,
                       u32(a.weight_stride), a.n - tile.column};
  const Rows x = {a.x + wide_product(tile.row, x_stride), x_stride, tile.end_row - tile.row};
  const auto scales_of = [&](int row) { return scales_of_row(a, tile.group, tile.column + row); };
  const auto x_scales_of = [&](int row) {
    return a.x_scale + i64(min(tile.row + row, a.m - 1)) * a.x_scale_row_stride;
  };
  Loader loader(a, weight, x, scales_of, x_scales_of, a.x_scale_column_stride);
  Multiplier product{{}, loader};
  Stage stage = Stage::first(stages);

  // This gets the memory up to speed while the previous kernel ends.
  for (int i = threadIdx.x; !GROUPED && tile.row == 0 && i < 4 * ROWS; i += THREADS)
    if (i / 4 < weight.count && i % 4 * 128 < a.k) prefetch_to_l2(weight.first + i / 4 * a.weight_stride + i % 4 * 128);
  wait_for_previous_kernel();
  let_next_kernel_start();

#if LOAD_WARPS
  if (__shfl_sync(ALL_LANES, threadIdx.x / 32, 0) < LOAD_WARPS) {  // the shuffle shows that no warp diverges
    loader.start(stages);
#pragma unroll 1
    for (; stage.column < a.k; stage = stage.next(stages)) {
      wait_for_copies<STAGES - 2>();
      sync_all_warps();
      loader.fill(stage.spare, stage.spare_column());
    }
    return;
  }
#else
  loader.start(stages);
#endif
  const int thread = threadIdx.x - 32 * LOAD_WARPS;
  if (GROUPED && thread == 0) shared.tile = tile;
  for (int i = thread; i < ROWS; i += MMA_THREADS) shared.epilogues[i] = Epilogue::load(a, tile.group, tile.column + i);
  for (int i = thread; X_IS_FP8 && !BLOCK_SCALES && i < X_ROWS; i += MMA_THREADS) shared.x_scales[i] = *x_scales_of(i);
#if WIDE_STAGES
  loader.widen(stages, 0);
#endif

#pragma unroll 1
  for (; stage.column < a.k; stage = stage.next(stages)) {
    if constexpr (!LOAD_WARPS) wait_for_copies<STAGES - 2>();
    sync_all_warps();  // this stage is whole, and everyone has left the last one
    product.add(stage);
  }
  product.finish();
  if constexpr (WIDE_STAGES) wait_for_copies<0>();  // the zeros of a step past the end

  if constexpr (!X_IS_FP8 && WIDENING_LOSES_NAN) product.restore_nan(shared.epilogues), sync_mma_warps();
  if constexpr (K_WARPS > 1) reduce_over_k(product, shared);
  store(product, shared, a, GROUPED ? shared.tile : tile);
}

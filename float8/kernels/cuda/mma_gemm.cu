// out [m, n] = x [m, k] @ (weight [n, k] * scale).T + bias, with mma.sync and cp.async, so on any GPU from sm80 on.
//
// A block owns ROWS weight rows and X_ROWS rows of x, which pass through a pipeline of stages in shared memory. For
// 16-bit x the weight is widened in registers. For fp8 x the sums are promoted to float32 after every chunk, which is
// also when scales that change along k are applied. Warps that split k add in a fixed order.
//
// Macros, beside those of matmul.cuh:
//         X_IS_FP8                     x is e4m3 with scales of its own, which needs sm89
//         PAIRS_SHARE_SCALES           each even weight row has the scales of the next
//         TILES, X_TILES               a warp multiplies TILES x 16 weight rows by X_TILES x 8 rows of x
//         ROW_WARPS, X_WARPS, K_WARPS  how the block's warps divide the weight rows, x, and each stage's columns
//         STAGES                       the depth of the pipeline
#include "epilogue.cuh"
#include "mma.cuh"
#include "scale_stream.cuh"
#include "scheduler.cuh"

struct Arguments : Matmul {
  const u8* x;
  const u8* weight;
  const float* x_scale;
  i64 weight_stride, weight_group_stride;
  int x_scale_row_stride, x_scale_column_stride;
};

constexpr int STEP = K_WARPS * CHUNK, ROWS = ROW_WARPS * TILES * 16, X_ROWS = X_WARPS * X_TILES * 8;
constexpr int TILE_WARPS = ROW_WARPS * X_WARPS, THREADS = TILE_WARPS * K_WARPS * 32;
constexpr int X_BYTES = X_IS_FP8 ? 1 : 2;
constexpr int BAND_ROWS = 1024;  // of x, which then stay even in a small L2

// The offsets of a stage's parts, in bytes.
constexpr u32 X_OFFSET = ROWS * STEP, SCALE_OFFSET = X_OFFSET + X_ROWS * STEP * X_BYTES;
constexpr u32 X_SCALE_OFFSET = SCALE_OFFSET + BLOCK_SCALES * 4 * K_WARPS * ROWS;
constexpr u32 STAGE_BYTES = X_SCALE_OFFSET + BLOCK_SCALES * X_IS_FP8 * 4 * K_WARPS * X_ROWS;

// Eight lanes load at once, from two or eight rows. These swizzles send their vectors to different banks.
inline u32 weight_offset(u32 row, u32 vector) { return (row * STEP + 16 * vector) ^ (row / 2 % 2 * 64 + row / 4 % 4 * 16); }
inline u32 x_offset(u32 row, u32 vector) {
  return X_OFFSET + row * STEP * X_BYTES + 16 * (vector ^ (!X_IS_FP8 ? row % 2 : K_WARPS > 1 ? row % 8 : row / 2 % 4));
}

// A thread's share of copying one operand into the stages: the same vector of every PASS_ROWS-th row. Rows past the
// end stay unfilled, since they only reach sums that nobody stores. Columns past the end become zeros.
template <int TILE_ROWS, int VALUE_BYTES, u32 OFFSET(u32, u32), int SWIZZLED_ROWS>
struct Copier {
  static constexpr int ROW_BYTES = STEP * VALUE_BYTES, VECTORS = ROW_BYTES / 16, PASS_ROWS = THREADS / VECTORS;
  static_assert(PASS_ROWS % SWIZZLED_ROWS == 0);
  const u32 row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS, target = kept(OFFSET(row, vector));
  const u8* source;
  i64 stride;
  int rows_left;

  Copier(const u8* first_row, i64 stride, int rows)
      : source(kept(first_row + row * stride + 16 * vector)), stride(stride), rows_left(min(rows, TILE_ROWS) - int(row)) {}

  void fill_next(u32 stage, int columns_left) {
#pragma unroll
    for (int rows = 0; rows < TILE_ROWS; rows += PASS_ROWS)
      copy_sixteen_bytes_if(rows < rows_left, stage + target + rows * ROW_BYTES, source + rows * stride,
                            int(vector) * (16 / VALUE_BYTES) < columns_left);
    source += ROW_BYTES;
  }
};

using PartialSums = float4[TILES * X_TILES][32];

struct Shared {
  union {
    u8 stages[STAGES][STAGE_BYTES];
    PartialSums partial_sums[K_WARPS > 1 ? (K_WARPS - 1) * TILE_WARPS : 1];
  };
  Epilogue epilogues[ROWS];
  float x_scales[X_ROWS];  // those that the main loop has not applied
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2);

// A lane's share of the product. Of each 16 weight rows it reads two neighbours, so that it can store them as a pair.
struct Multiplier {
  const int lane = threadIdx.x % 32, tile_warp = threadIdx.x / 32 % TILE_WARPS, k_warp = threadIdx.x / 32 / TILE_WARPS;
  const int row = tile_warp % ROW_WARPS * TILES * 16 + lane / 4 * 2, first_x_row = tile_warp / ROW_WARPS * X_TILES * 8;
  float sums[TILES][X_TILES][4] = {};  // i / 2 says which of the two weight rows, and i % 2 which row of x
  uint4 codes[TILES][2];
  u32 nonfinite[TILES][2] = {};

  int x_row_of_sum(int t, int i) const { return first_x_row + 8 * t + lane % 4 * 2 + i % 2; }

  float scale_of(u32 scales, int scaled_row) const {
    return static_cast<float*>(__cvta_shared_to_generic(scales))[scaled_row * K_WARPS + k_warp];
  }

  // Two rows of a chunk for each tile, or for fp8 x the two halves of both.
  void load_weight(u32 stage) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 address = X_IS_FP8 ? weight_offset(row / 16 * 16 + lane % 8 * 2 + lane / 8 % 2, 4 * k_warp + 2 * i + lane / 16)
                                   : weight_offset(row + i, 4 * k_warp + lane % 4);
#pragma unroll
      for (int w = 0; w < TILES; ++w) codes[w][i] = (X_IS_FP8 ? load_matrices : load_shared)(stage + address + 16 * w * STEP);
    }
  }

  // The lane's part of a chunk of eight rows of x: a vector in fp8, or two in 16 bits.
  uint4 load_x(u32 stage, int t, int i) const {
    const u32 tile = stage + 8 * t * STEP * X_BYTES;
    if constexpr (X_IS_FP8) return load_matrices(tile + x_offset(first_x_row + lane % 8, 4 * k_warp + lane / 8));
    return load_shared(tile + x_offset(first_x_row + lane / 4, 8 * k_warp + lane % 4 * 2 + i));
  }

  void add(u32 stage) {
    float scales[TILES][2];
#pragma unroll
    for (int w = 0; w < TILES; ++w)
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        scales[w][r] = BLOCK_SCALES ? scale_of(stage + SCALE_OFFSET, row + 16 * w + r * !PAIRS_SHARE_SCALES) : 1.f;
        if constexpr (!X_IS_FP8) nonfinite[w][r] |= nonfinite_marks(codes[w][r]);
      }
#pragma unroll
    for (int t = 0; t < X_TILES; ++t) {
      const uint4 x = load_x(stage, t, 0), more_x = X_IS_FP8 ? x : load_x(stage, t, 1);
      float x_scales[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        x_scales[i] = BLOCK_SCALES && X_IS_FP8 ? scale_of(stage + X_SCALE_OFFSET, x_row_of_sum(t, i)) : 1.f;
#pragma unroll
      for (int w = 0; w < TILES; ++w) {
        float chunk[4] = {};
        if constexpr (X_IS_FP8) multiply_fp8(chunk, codes[w][0], x.x, x.y), multiply_fp8(chunk, codes[w][1], x.z, x.w);
        else multiply_chunk(BLOCK_SCALES ? chunk : sums[w][t], codes[w][0], codes[w][1], x, more_x);
        if constexpr (X_IS_FP8 || BLOCK_SCALES) {
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[w][t][i] = fmaf(chunk[i], x_scales[i % 2] * scales[w][i / 2], sums[w][t][i]);
        }
      }
    }
  }

  void restore_nan() {
#pragma unroll
    for (int w = 0; w < TILES; ++w)
#pragma unroll
      for (int r = 0; r < 2; ++r)
        if (row_is_nonfinite(nonfinite[w][r])) {
#pragma unroll
          for (auto& own : sums[w]) own[2 * r] = own[2 * r + 1] = not_a_number();
        }
  }

  // Whether this is one of the warps that have the whole sums afterwards.
  bool reduce_over_k(Shared& shared) {
    const auto partial = [&](int warp, int i) -> float4& {
      return shared.partial_sums[(warp - 1) * TILE_WARPS + tile_warp][i][lane];
    };
    __syncthreads();  // everyone has left the stages
#pragma unroll
    for (int i = 0; i < TILES * X_TILES; ++i) {
      const auto& own = sums[i / X_TILES][i % X_TILES];
      if (k_warp > 0) partial(k_warp, i) = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    if (k_warp > 0) return false;
#pragma unroll
    for (int i = 0; i < TILES * X_TILES; ++i)
#pragma unroll
      for (int warp = 1; warp < K_WARPS; ++warp) {
        auto& own = sums[i / X_TILES][i % X_TILES];
        const float4 other = partial(warp, i);
        own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
      }
    return true;
  }

  // Eight lanes write a whole sector.
  void store(const Shared& shared, const Arguments& a, Tile tile) const {
    Epilogue epilogues[TILES][2];
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) epilogues[r / 2][r % 2] = shared.epilogues[row + r / 2 * 16 + r % 2];
#pragma unroll
    for (int j = 0; j < 2 * X_TILES; ++j) {
      const int t = j / 2, i = j % 2, x_row = x_row_of_sum(t, i), column = tile.column + row;
      const float x_scale = !X_IS_FP8 ? WEIGHT_GAIN : BLOCK_SCALES ? 1.f : shared.x_scales[x_row];
      u16* out = a.out + i64(tile.row + x_row) * a.n + column;
#pragma unroll
      for (int w = 0; w < TILES; ++w) {
        const u32 pair = DENSE::narrow_pair(epilogues[w][0].apply(sums[w][t][i], x_scale),
                                            epilogues[w][1].apply(sums[w][t][2 + i], x_scale));
        if (tile.row + x_row < tile.end_row && column + 16 * w < a.n) *reinterpret_cast<u32*>(out + 16 * w) = pair;
      }
    }
  }
};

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
  const u8* weight = a.weight + tile.group * a.weight_group_stride + tile.column * a.weight_stride;
  const auto x_scales_of = [&](int row) { return a.x_scale + i64(min(tile.row + row, a.m - 1)) * a.x_scale_row_stride; };
  Copier<ROWS, 1, weight_offset, 16> weights(weight, a.weight_stride, a.n - tile.column);
  Copier<X_ROWS, X_BYTES, x_offset, X_IS_FP8 ? 8 : 2> xs(a.x + i64(tile.row) * a.k * X_BYTES, i64(a.k) * X_BYTES,
                                                         tile.end_row - tile.row);
  ScaleStream<THREADS, ROWS, K_WARPS> scales([&](int row) { return scales_of_row(a, tile.group, tile.column + row); });
  ScaleStream<THREADS, X_ROWS, K_WARPS> x_scales(x_scales_of);
  const u32 first_stage = kept(shared_address(memory)), end_stage = first_stage + sizeof(shared.stages);
  const auto fill = [&](u32 stage, int columns_left) {
    if (columns_left > 0) {
      weights.fill_next(stage, columns_left), xs.fill_next(stage, columns_left);
      scales.fill_next(stage + SCALE_OFFSET, a, a.scale_column_stride);
      if constexpr (X_IS_FP8) x_scales.fill_next(stage + X_SCALE_OFFSET, a, a.x_scale_column_stride);
    }
    commit_copies();
  };

  // This gets the memory up to speed while the previous kernel ends.
  for (u32 i = threadIdx.x; !GROUPED && tile.row == 0 && i < 4 * ROWS; i += THREADS)
    if (tile.column + i / 4 < a.n && i % 4 * 128 < a.k) prefetch_to_l2(weight + i / 4 * a.weight_stride + i % 4 * 128);
  wait_for_previous_kernel();
  let_next_kernel_start();

#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fill(first_stage + stage * STAGE_BYTES, a.k - stage * STEP);
  for (int i = threadIdx.x; i < ROWS; i += THREADS) shared.epilogues[i] = Epilogue::load(a, tile.group, tile.column + i);
  for (int i = threadIdx.x; X_IS_FP8 && !BLOCK_SCALES && i < X_ROWS; i += THREADS) shared.x_scales[i] = *x_scales_of(i);

  Multiplier product;
  u32 stage = first_stage, spare = end_stage - STAGE_BYTES;
#pragma unroll 1
  for (int left = a.k; left > 0; left -= STEP) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this stage is whole, and everyone has left the last one
    product.load_weight(stage);
    fill(spare, left - (STAGES - 1) * STEP);
    product.add(stage);
    spare = stage, stage = stage + STAGE_BYTES == end_stage ? first_stage : stage + STAGE_BYTES;
  }

  if constexpr (!X_IS_FP8) product.restore_nan();
  if constexpr (K_WARPS > 1)
    if (!product.reduce_over_k(shared)) return;
  product.store(shared, a, tile);
}

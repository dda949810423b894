// out [m, n] = x [m, k] @ (weight [n, k] * scale).T + bias, for a few rows of 16-bit x. Its speed is that of reading
// the weight, which goes from global memory straight to registers in its stored layout.
//
// The weight is the 16-row operand of mma.m16n8k16, and x the 8-row one. A block owns TILES x 16 weight rows. Its
// warps take turns along k, and their sums are added in a fixed order through shared memory.
//
// Macros: DENSE, FP8       the types of x and of the weight
//         X_TILES          x has at most X_TILES x 8 rows
//         TILES, WARPS     the block's shape
//         DEPTH            how many steps each warp loads ahead
//         BLOCK_SCALES     the scale changes along k, at multiples of STEP
//         ALIGNED          every row of x and of the weight starts and ends on a 16-byte boundary
#include "vectors.cuh"

struct Arguments {
  const u16* x;
  const u8* weight;
  const float* scale;
  const u16* bias;
  u16* out;
  i64 weight_stride;
  int m, n, k;
  int block_rows, block_columns;
  int scale_row_stride, scale_column_stride;
};

constexpr int CHUNK = 64;  // four lanes with 16 weights each
constexpr int STEP = CHUNKS * CHUNK;
constexpr int ROWS = TILES * 16, X_ROWS = X_TILES * 8;
constexpr int THREADS = WARPS * 32;
constexpr bool IS_BF16 = is_same<DENSE, BF16>;

// A lane's share of one step. It holds weight rows `lane / 4 + 8 * r`, and rows `lane / 4 + 8 * t` of x.
struct Fragments {
  uint4 weight[2 * TILES][CHUNKS];
  DenseEight<DENSE> x[X_TILES][CHUNKS][2];
  float scale[2 * TILES];
};

struct Sums {
  float tile[TILES][X_TILES][4];
};

// The operand for the tensor cores. In fp16 it is too small by WEIGHT_GAIN, which the last step makes up for.
constexpr float WEIGHT_GAIN = IS_BF16 ? 1.f : power_of_two(15 - FP8::BIAS);

template <int PAIR>
inline u32 weight_pair(u32 quad) {
  u32 pair = spread_pair<FP8, IS_BF16 ? 7 : 10, PAIR>(quad);
  if constexpr (IS_BF16) {
    constexpr u32 REBIAS = ((254 - FP8::BIAS) << 7) * 0x10001u, MINUS_ZERO = 0x80008000u;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(REBIAS), "r"(MINUS_ZERO));
  }
  return pair;
}

// Multiplies four consecutive k of two weight rows by the same four of x. The instruction expects a lane's k to be
// {2i, 2i + 1, 2i + 8, 2i + 9}, but any order gives the same sum as long as both operands follow it.
inline void multiply_quads(float (&sums)[4], u32 upper_quad, u32 lower_quad, u32 x_first, u32 x_second) {
#define MMA(TYPE)                                                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "   \
      "{%0, %1, %2, %3};"                                                                                           \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                  \
      : "r"(weight_pair<0>(upper_quad)), "r"(weight_pair<0>(lower_quad)), "r"(weight_pair<1>(upper_quad)),          \
        "r"(weight_pair<1>(lower_quad)), "r"(x_first), "r"(x_second))
  if constexpr (IS_BF16) MMA("bf16");
  else MMA("f16");
}

inline u32 quad_at(const uint4& codes, int i) { return i == 0 ? codes.x : i == 1 ? codes.y : i == 2 ? codes.z : codes.w; }

// Where one lane reads. Rows past the weight's end read its last row, and are never written.
struct Reader {
  const u8* weight_rows[2 * TILES];
  const float* scale_rows[2 * TILES];
  const u16* x_rows[X_TILES];
  int x_lengths[X_TILES];

  Reader(const Arguments& a, int first_row, int first_x_row, int lane) {
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
      const int row = min(first_row + lane / 4 + 8 * r, a.n - 1);
      weight_rows[r] = a.weight + row * a.weight_stride;
      scale_rows[r] = a.scale + i64(row / a.block_rows) * a.scale_row_stride;
    }
#pragma unroll
    for (int t = 0; t < X_TILES; ++t) {
      const int row = first_x_row + lane / 4 + 8 * t;
      x_rows[t] = a.x + i64(row) * a.k;
      x_lengths[t] = row < a.m ? a.k : 0;
    }
  }

  static uint4 load_sixteen(const u8* source, int count) {
    if constexpr (ALIGNED) return count > 0 ? load_streaming(source) : uint4{0, 0, 0, 0};
    const uint2 first = load_codes<false>(source, count), second = load_codes<false>(source + 8, count - 8);
    return {first.x, first.y, second.x, second.y};
  }

  void load(Fragments& f, const Arguments& a, int step_start, int lane) const {
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r)
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c) {
        const int column = step_start + c * CHUNK + lane % 4 * 16;
        f.weight[r][c] = load_sixteen(weight_rows[r] + column, a.k - column);
      }
#pragma unroll
    for (int t = 0; t < X_TILES; ++t)
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int column = step_start + c * CHUNK + lane % 4 * 16 + half * 8;
          f.x[t][c][half] = DenseEight<DENSE>::load<ALIGNED>(x_rows[t] + column, x_lengths[t] - column);
        }
    if constexpr (BLOCK_SCALES) {
      const i64 offset = i64(u32(min(step_start, a.k - 1)) / u32(a.block_columns)) * a.scale_column_stride;
#pragma unroll
      for (int r = 0; r < 2 * TILES; ++r) f.scale[r] = scale_rows[r][offset];
    }
  }
};

inline void accumulate(Sums& sums, u32 (&marks)[2 * TILES], const Fragments& f) {
#pragma unroll
  for (int w = 0; w < TILES; ++w) {
    float unscaled[X_TILES][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i) {
      const u32 upper = quad_at(f.weight[2 * w][i / 4], i % 4), lower = quad_at(f.weight[2 * w + 1][i / 4], i % 4);
      marks[2 * w] |= FP8::nonfinite_marks(upper);
      marks[2 * w + 1] |= FP8::nonfinite_marks(lower);
#pragma unroll
      for (int t = 0; t < X_TILES; ++t) {
        const u32* x = f.x[t][i / 4][i / 2 % 2].words + i % 2 * 2;
        multiply_quads(BLOCK_SCALES ? unscaled[t] : sums.tile[w][t], upper, lower, x[0], x[1]);
      }
    }
    if constexpr (BLOCK_SCALES) {
#pragma unroll
      for (int t = 0; t < X_TILES; ++t)
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.tile[w][t][i] = fmaf(unscaled[t][i], f.scale[2 * w + i / 2], sums.tile[w][t][i]);
    }
  }
}

// Padded so that neither the writes nor the reads collide in a bank.
using WarpSums = float[X_ROWS][ROWS + 4];

inline void share(WarpSums& shared, const Sums& sums, u32 (&marks)[2 * TILES], int lane) {
#pragma unroll
  for (u32& mark : marks) {  // four lanes read each weight row
    mark |= __shfl_xor_sync(ALL_LANES, mark, 1);
    mark |= __shfl_xor_sync(ALL_LANES, mark, 2);
  }
#pragma unroll
  for (int w = 0; w < TILES; ++w)
#pragma unroll
    for (int t = 0; t < X_TILES; ++t)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = 2 * w + i / 2;
        shared[8 * t + lane % 4 * 2 + i % 2][8 * r + lane / 4] = marks[r] & SIGN_BITS ? not_a_number() : sums.tile[w][t][i];
      }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) decode(const Arguments a) {
  extern __shared__ WarpSums warp_sums[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // Neighbouring blocks take the same weight rows, so that L2 serves all but one of them.
  const u32 x_groups = (a.m + X_ROWS - 1) / X_ROWS;
  const int first_row = blockIdx.x / x_groups * ROWS, first_x_row = blockIdx.x % x_groups * X_ROWS;
  const Reader reader(a, first_row, first_x_row, lane);

  if (EARLY) let_next_kernel_start();
  if constexpr (ALIGNED && PREFETCH) {
    if (threadIdx.x < ROWS && first_row + threadIdx.x < a.n && blockIdx.x < PREFETCH_BLOCKS)
      prefetch_to_l2(a.weight + (first_row + threadIdx.x) * a.weight_stride, min(a.k, PREFETCH));
  }
  wait_for_previous_kernel();
  if (!EARLY) let_next_kernel_start();

  constexpr int ROUND = WARPS * STEP;
  Fragments ahead[DEPTH];
#pragma unroll
  for (int d = 0; d < DEPTH; ++d) reader.load(ahead[d], a, warp * STEP + d * ROUND, lane);

  // Each thread finishes one column of the output. Its scale and bias load now, behind the weight.
  const int column = first_row + threadIdx.x % ROWS;
  const int clamped = min(column, a.n - 1);
  const float scale = BLOCK_SCALES ? 1.f : a.scale[i64(clamped / a.block_rows) * a.scale_row_stride];
  const u16 bias = a.bias ? a.bias[clamped] : 0;

  Sums sums = {};
  u32 marks[2 * TILES] = {};
#pragma unroll 1
  for (int start = warp * STEP; start < a.k; start += DEPTH * ROUND) {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      if (d == 0 || start + d * ROUND < a.k) accumulate(sums, marks, ahead[d]);
      if (start + (d + DEPTH) * ROUND < a.k) reader.load(ahead[d], a, start + (d + DEPTH) * ROUND, lane);
    }
  }

  share(warp_sums[warp], sums, marks, lane);
  __syncthreads();
  if (column >= a.n || threadIdx.x >= THREADS / ROWS * ROWS) return;
  for (int row = threadIdx.x / ROWS; row < min(X_ROWS, a.m - first_x_row); row += THREADS / ROWS) {
    float total = 0.f;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) total += warp_sums[w][row][threadIdx.x % ROWS];
    a.out[i64(first_x_row + row) * a.n + column] = DENSE::narrow(fmaf(total * WEIGHT_GAIN, scale, DENSE::widen(bias)));
  }
}

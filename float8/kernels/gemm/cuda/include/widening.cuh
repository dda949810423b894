// The main loop of sm90's products of 16-bit x and an fp8 weight.
//
// Each warpgroup takes 64 rows of the weight as WGMMA's left operand, so that a tile can have few rows of x. The tensor
// cores also widen the weight: its fp8 product with an identity matrix is exact, keeps NaN, and is laid out as the next
// product wants it. Scales that change along k are applied then, which rounds the weight as `dequantize` would.
//
// A kernel's `Shared` has an `identity`, a `pipeline`, and its stages as swizzled boxes: `x[stage][half]` and
// `weight[stage]`.
//
// Macros: X_ROWS   a tile's rows of x: a multiple of 16
#pragma once
#include "matmul.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int HALF = STEP / 2;  // of k: one box of x
using Sums = float[X_ROWS / 2];  // the result transposed

// 32 x 32 in e4m3, as WGMMA reads it without a swizzle: in patches of 8 rows by 16 bytes.
struct Identity {
  u64 words[4][2][8][2];

  void fill(int thread) {
    const int row = thread / 4, column = thread % 4 * 8;
    words[row / 8][column / 16][row % 8][column / 8 % 2] = row / 8 == column / 8 ? 0x38ull << row % 8 * 8 : 0;
  }

  u64 describe() const {
    return u64(sizeof(words[0]) / 16) << 32 | sizeof(words[0][0]) / 16 << 16 | position_of(this);
  }
};

// A thread's scales in one step, for its two rows and each run of 32 columns. Copies take no register.
struct RunScales {
  float of[2][STEP / 32];

  static RunScales all(float scale) { return {{{scale, scale, scale, scale}, {scale, scale, scale, scale}}}; }
};

// A thread's share of half a stage of the weight: first in float32, and then in x's type.
using Widened = float[HALF / 32][16];
using Narrowed = u64[HALF / 8];

template <class Shared>
inline void start_widening(Widened& widened, const Shared& shared, u32 stage, int half, int warp) {
  const u8* rows = shared.weight[0] + warp / 4 * 64 * BOX_BYTES;
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < HALF / 32; ++i) {
    auto& sums = widened[i];
    u64 left = describe_operand(rows, stage * u32(sizeof(shared.weight[0]) / 16) + (half * HALF + 32 * i) / 16);
    u64 right = shared.identity.describe();
    int keeps = 0;
    if constexpr (is_same<FP8, E5M2>) WGMMA_FP8(32, "e5m2.e4m3");
    else WGMMA_FP8(32, "e4m3.e4m3");
  }
  wgmma_commit();
}

inline void narrow(Narrowed& narrowed, Widened& widened, const RunScales& scales, int half) {
  pin(widened[0]), pin(widened[1]);
#pragma unroll
  for (int i = 0; i < HALF / 8; ++i) {
    const float* v = &widened[i / 4][i % 4 * 4];
    const float upper = scales.of[0][2 * half + i / 4], lower = scales.of[1][2 * half + i / 4];
    narrowed[i] = DENSE::narrow_pair(v[0] * upper, v[1] * upper) |
                  u64(DENSE::narrow_pair(v[2] * lower, v[3] * lower)) << 32;
  }
  pin(narrowed);
}

template <class Shared>
inline void start_product(Sums& sums, const Narrowed& weight, const Shared& shared, u32 stage, int half) {
#pragma unroll
  for (int i = 0; i < HALF / 16; ++i) {
    u64 first = weight[2 * i], second = weight[2 * i + 1];
    u64 right = describe_operand(shared.x[0][half], stage * u32(sizeof(shared.x[0]) / 16) + 2 * i);
    if constexpr (is_same<DENSE, BF16>) WGMMA_DENSE(X_ROWS, "bf16.bf16");
    else WGMMA_DENSE(X_ROWS, "f16.f16");
  }
  wgmma_commit();
}

// While the tensor cores multiply one half of a stage, the threads narrow the next. `scales_of(step)` is asked once for
// each step, in order, when `at` has reached it, and once past the end.
template <class Shared, class State, class ScalesOf>
inline void sum_tile(Sums& sums, Shared& shared, int steps, State& at, int warp, ScalesOf scales_of) {
  Widened widened;
  Narrowed first_half, second_half;
  shared.pipeline.wait(at);
  start_widening(widened, shared, at.stage, 0, warp);
  wgmma_wait<0>();
  RunScales scales = scales_of(0);
  narrow(first_half, widened, scales, 0);
  u32 stage, last_stage;
#pragma unroll 1
  for (int step = 1; step <= steps; ++step, last_stage = stage) {
    stage = at.stage, at.advance();
    start_widening(widened, shared, stage, 1, warp);
    start_product(sums, first_half, shared, stage, 0);
    wgmma_wait<1>();
    if (step > 1) shared.pipeline.release(last_stage);
    narrow(second_half, widened, scales, 1);

    // The last step widens its own stage again, since the compiler would not overlap a conditional WGMMA.
    if (step < steps) shared.pipeline.wait(at);
    start_widening(widened, shared, step < steps ? at.stage : stage, 0, warp);
    start_product(sums, second_half, shared, stage, 1);
    scales = scales_of(step);
    wgmma_wait<1>();
    narrow(first_half, widened, scales, 0);
  }
  wgmma_wait<0>();
  pin(sums);
  shared.pipeline.release(stage);
}

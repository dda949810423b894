// The four ways in which a warp of mma_gemm.cu multiplies a stage. That file lists the macros.
//
// `add` also refills the spare stage, unless other warps do. It may hold some operands back, so that the tensor cores
// have work while the next stage's are on their way; `finish` multiplies those.
#pragma once
#include "mma_stages.cuh"

// A lane's share of the result. Of each 16 weight rows it has two neighbours, so that it can store them as a pair.
struct Sums {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32 - LOAD_WARPS;
  const u32 tile_warp = warp % TILE_WARPS, k_warp = K_WARPS > 1 ? warp / TILE_WARPS : 0;
  const u32 first_row = tile_warp % ROW_WARPS * TILES * 16, first_x_row = tile_warp / ROW_WARPS * X_TILES * 8;
  const u32 row = first_row + lane / 4 * 2;
  float sums[TILES][X_TILES][4] = {};  // i / 2 says which of the two weight rows, and i % 2 which row of x

  int x_row_of_sum(int t, int i) const { return first_x_row + 8 * t + lane % 4 * 2 + i % 2; }

  // What this lane gives to `load_matrices` for 32 bytes of the first 16 weight rows.
  u32 weight_matrices(u32 vector) const {
    return weight_offset(first_row + lane % 8 * 2 + lane / 8 % 2, vector + lane / 16);
  }

  // Both halves of the run that starts at these `weight_matrices`, as `multiply_fp8` takes them.
  static void load_fp8_weights(u32 stage, u32 weights, uint4 (&codes)[2][TILES]) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int w = 0; w < TILES; ++w)
        codes[half][w] = load_matrices(stage + (weights ^ 32 * half) + 16 * w * WEIGHT_PITCH);
  }

  float scale_at(u32 scales, u32 index) const {
    return static_cast<float*>(__cvta_shared_to_generic(scales))[index * K_WARPS + k_warp];
  }

  void load_scales(u32 stage, float (&scales)[TILES][2]) const {
    const u32 first = SCALE_ROWS > 1 ? first_row / SCALE_ROWS : row;
#pragma unroll
    for (int w = 0; w < TILES; ++w)
#pragma unroll
      for (int r = 0; r < 2; ++r)
        scales[w][r] = BLOCK_SCALES ? scale_at(stage + SCALE_OFFSET, first + (16 * w + r) / SCALE_ROWS) : 1.f;
  }
};

#if X_IS_FP8 && BLOCK_COLUMNS == 32
// Each half of a run has its own scales, so each instruction's sums are promoted. The tensor cores apply the weight's
// scales if they can, which halves that work. Any other scales are multiplied in float32, which gives the same bits.
struct Multiplier : Sums {
  static_assert(RUN == 64 && !LOAD_WARPS);
  Loader& loader;

  // The bits of the scales of both halves.
  uint2 scales_at(u32 scales, u32 index) const { return load_shared_pair(scales + 8 * (index * K_WARPS + k_warp)); }

  uint2 weight_scales(Stage stage, int w, u32 r) const {
    return scales_at(stage.address + SCALE_OFFSET, (row + 16 * w + r) / SCALE_ROWS);
  }

  // Beyond 2^-95 and 2^96, a scaled sum might vanish or overflow before x's scale brings it back.
  static bool is_moderate_power_of_two(u32 bits) {
    const bool has_no_mantissa = (bits & 0x7fffff) == 0, is_moderate = bits - (32 << 23) < (192 << 23);
    return has_no_mantissa & is_moderate;
  }

  // `scales[w][r]` are those of the lane's two rows, or if IN_TENSOR_CORES both are those that the lane has to give.
  template <bool IN_TENSOR_CORES>
  void multiply(Stage stage, const uint4 (&codes)[2][TILES], const uint2 (&scales)[TILES][2]) {
    const u32 xs = stage.address + x_offset(first_x_row + lane % 8, 4 * k_warp + lane / 8);
    const auto of_half = [](uint2 pair, int half) { return half ? pair.y : pair.x; };
#pragma unroll
    for (int t = 0; t < X_TILES; ++t) {
      const uint4 x = load_matrices(xs + 8 * t * X_PITCH);
      const uint2 x_scales[2] = {scales_at(stage.address + X_SCALE_OFFSET, x_row_of_sum(t, 0)),
                                 scales_at(stage.address + X_SCALE_OFFSET, x_row_of_sum(t, 1))};
#pragma unroll
      for (int j = 0; j < 2 * TILES; ++j) {
        const int half = j / TILES, w = j % TILES;
        const u32 x_first = half ? x.z : x.x, x_second = half ? x.w : x.y;
        float part[4] = {};
        if constexpr (IN_TENSOR_CORES)
          multiply_scaled_fp8(part, codes[half][w], of_half(scales[w][0], half) >> 23, x_first, x_second);
        else multiply_fp8(part, codes[half][w], x_first, x_second);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float factor = __uint_as_float(of_half(x_scales[i % 2], half));
          if constexpr (!IN_TENSOR_CORES) factor *= __uint_as_float(of_half(scales[w][i / 2], half));
          sums[w][t][i] = fmaf(part[i], factor, sums[w][t][i]);
        }
      }
    }
  }

  void add(Stage stage) {
    uint4 codes[2][TILES];
    load_fp8_weights(stage.address, weight_matrices(4 * k_warp), codes);
    loader.fill(stage.spare, stage.spare_column());
    uint2 scales[TILES][2];
    if constexpr (HAS_SCALED_MMA) {
      bool are_powers_of_two = true;
#pragma unroll
      for (int w = 0; w < TILES; ++w) {
        scales[w][0] = scales[w][1] = weight_scales(stage, w, lane % 2);
        are_powers_of_two &= is_moderate_power_of_two(scales[w][0].x) & is_moderate_power_of_two(scales[w][0].y);
      }
      if (__all_sync(ALL_LANES, are_powers_of_two)) return multiply<HAS_SCALED_MMA>(stage, codes, scales);
    }
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) scales[i / 2][i % 2] = weight_scales(stage, i / 2, i % 2);
    multiply<false>(stage, codes, scales);
  }

  void finish() {}
  void restore_nan(Epilogue*) const {}
};

#elif X_IS_FP8
// The sums of each run are promoted to float32, which is also when scales that change along k are applied.
struct Multiplier : Sums {
  static_assert(RUN == 64 && !LOAD_WARPS);
  Loader& loader;

  float2 x_scales_of_sums(u32 stage, int t) const {
    const u32 scales = stage + X_SCALE_OFFSET;
    if constexpr (!BLOCK_SCALES) return {1.f, 1.f};
    else if constexpr (K_WARPS > 1) return {scale_at(scales, x_row_of_sum(t, 0)), scale_at(scales, x_row_of_sum(t, 1))};
    else {
      const uint2 pair = load_shared_pair(scales + 4 * x_row_of_sum(t, 0));
      return {__uint_as_float(pair.x), __uint_as_float(pair.y)};
    }
  }

  void add(Stage stage) {
    const u32 weights = weight_matrices(4 * k_warp), xs = x_offset(first_x_row + lane % 8, 4 * k_warp + lane / 8);
    uint4 codes[2][TILES];
    load_fp8_weights(stage.address, weights, codes);
    loader.fill(stage.spare, stage.spare_column());
    float scales[TILES][2];
    load_scales(stage.address, scales);
#pragma unroll
    for (int t = 0; t < X_TILES; ++t) {
      const uint4 x = load_matrices(stage.address + xs + 8 * t * X_PITCH);
      float run[TILES][4] = {};
#pragma unroll
      for (int w = 0; w < TILES; ++w) multiply_fp8(run[w], codes[0][w], x.x, x.y);
#pragma unroll
      for (int w = 0; w < TILES; ++w) multiply_fp8(run[w], codes[1][w], x.z, x.w);
      const float2 x_scales = x_scales_of_sums(stage.address, t);
#pragma unroll
      for (int w = 0; w < TILES; ++w)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[w][t][i] = fmaf(run[w][i], (i % 2 ? x_scales.y : x_scales.x) * scales[w][i / 2], sums[w][t][i]);
    }
  }

  void finish() {}
  void restore_nan(Epilogue*) const {}
};

#elif WIDE_STAGES
// The block has widened the weight, once for all of its warps. A stage is four slices of 16 columns.
struct Multiplier : Sums {
  static_assert(X_TILES == 2 * TILES);
  struct Slice {
    uint4 weight[TILES], x[X_TILES / 2];
  };
  Loader& loader;
  const u32 weights = kept(weight_matrices(0));
  const u32 xs = kept(x_offset(first_x_row + lane % 8 + lane / 16 * 8, lane / 8 % 2));
  Slice held = {};

  // Loads a slice while it multiplies the one before.
  void advance(Stage stage, int slice) {
    Slice next;
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      next.weight[i] = load_matrices(stage.address + (weights ^ 32 * slice) + 16 * i * WEIGHT_PITCH);
      next.x[i] = load_matrices(stage.address + (xs ^ 32 * slice) + 16 * i * X_PITCH);
    }
    finish();
    held = next;
  }

  // The compiler keeps accesses to shared memory in this order, which spreads them over the step.
  void add(Stage stage) {
    advance(stage, 0);
    loader.copy_x(stage.spare, stage.spare_column());
    advance(stage, 1);
    loader.widen(stage.spare, stage.spare_column());
    advance(stage, 2);
    advance(stage, 3);
  }

  void finish() {
#pragma unroll
    for (int t = 0; t < X_TILES; ++t)
#pragma unroll
      for (int w = 0; w < TILES; ++w) {
        const uint4 x = held.x[t / 2];
        multiply_widened(sums[w][t], held.weight[w], t % 2 ? x.z : x.x, t % 2 ? x.w : x.y);
      }
  }

  void restore_nan(Epilogue* epilogues) const { spoil_nonfinite_rows(epilogues + loader.row, loader.nonfinite); }
};

#else
// Each warp widens its own weights in registers, in slices of 32 columns. A lane takes neighbouring columns of both
// operands, which is not the instruction's order but gives the same sum.
struct Multiplier : Sums {
  static constexpr int SLICES = RUN / 32, FIRST_HELD = X_TILES - HELD_TILES;
  static_assert(SLICES == 1 || SLICES == 2);
  Loader& loader;
  const u32 column = RUN * k_warp + RUN / 4 * (lane % 4);
  const u32 weights = kept(weight_offset(row, column / 16) + column % 16);
  const u32 xs = kept(x_offset(first_x_row + lane / 4, column / 8));
  uint4 widened[TILES][2] = {}, held_x[HELD_TILES ? HELD_TILES : 1] = {};
  u32 nonfinite[TILES][2] = {};

  // Two quads for each slice.
  uint4 load_codes(u32 stage, int w, int r) const {
    // With rows of 64 bytes, the swizzle may have swapped the lane's two.
    const u32 address = stage + (WEIGHT_PITCH == 64 ? weights ^ 64 * r : weights + WEIGHT_PITCH * r);
    if constexpr (SLICES == 2) return load_shared(address + 16 * w * WEIGHT_PITCH);
    const uint2 quads = load_shared_pair(address + 16 * w * WEIGHT_PITCH);
    return {quads.x, quads.y, 0, 0};
  }

  static uint4 operand(u32 upper_quad, u32 lower_quad, const float (&scales)[2]) {
    const uint2 upper = widen_quad(upper_quad, scales[0]), lower = widen_quad(lower_quad, scales[1]);
    return {upper.x, lower.x, upper.y, lower.y};
  }

  void multiply(int t, uint4 x) {
#pragma unroll
    for (int w = 0; w < TILES; ++w) multiply_widened(sums[w][t], widened[w][0], x.x, x.y);
#pragma unroll
    for (int w = 0; w < TILES; ++w) multiply_widened(sums[w][t], widened[w][1], x.z, x.w);
  }

  void add(Stage stage) {
    uint4 codes[TILES][2];
    float scales[TILES][2];
#pragma unroll
    for (int w = 0; w < TILES; ++w)
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        codes[w][r] = load_codes(stage.address, w, r);
        nonfinite[w][r] |= nonfinite_marks(codes[w][r]);
      }
    load_scales(stage.address, scales);
    if constexpr (!LOAD_WARPS) loader.fill(stage.spare, stage.spare_column());
    finish();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
#pragma unroll
      for (int w = 0; w < TILES; ++w) {
        const uint4 upper = codes[w][0], lower = codes[w][1];
        widened[w][0] = slice ? operand(upper.z, lower.z, scales[w]) : operand(upper.x, lower.x, scales[w]);
        widened[w][1] = slice ? operand(upper.w, lower.w, scales[w]) : operand(upper.y, lower.y, scales[w]);
      }
#pragma unroll
      for (int t = 0; t < X_TILES; ++t) {
        const uint4 x = load_shared(stage.address + (xs ^ 16 * slice) + 8 * t * X_PITCH);
        if (slice == SLICES - 1 && t >= FIRST_HELD) held_x[t - FIRST_HELD] = x;
        else multiply(t, x);
      }
    }
  }

  void finish() {
#pragma unroll
    for (int t = FIRST_HELD; t < X_TILES; ++t) multiply(t, held_x[t - FIRST_HELD]);
  }

  void restore_nan(Epilogue* epilogues) const {
#pragma unroll
    for (int w = 0; w < TILES; ++w) spoil_nonfinite_rows(epilogues + row + 16 * w, nonfinite[w]);
  }
};
#endif

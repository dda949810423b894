// mma.sync with 16 rows of an fp8 weight as its left operand, and 8 rows of x as its right one.
#pragma once
#include "formats.cuh"

constexpr int CHUNK = 64;  // the columns that a warp multiplies at a time: four lanes with 16 weights each
constexpr bool IS_BF16 = is_same<DENSE, BF16>;

#define MMA(SHAPE, TYPES, A0, A1, A2, A3, B0, B1)                                                          \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                  \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                         \
      : "r"(A0), "r"(A1), "r"(A2), "r"(A3), "r"(B0), "r"(B1))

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
  const u32 a0 = weight_pair<0>(upper_quad), a1 = weight_pair<0>(lower_quad);
  const u32 a2 = weight_pair<1>(upper_quad), a3 = weight_pair<1>(lower_quad);
  if constexpr (IS_BF16) MMA("m16n8k16", "bf16.bf16", a0, a1, a2, a3, x_first, x_second);
  else MMA("m16n8k16", "f16.f16", a0, a1, a2, a3, x_first, x_second);
}

// A lane's 16 columns of a chunk, which in 16 bits are two vectors of x. Each may have sums of its own.
inline void multiply_chunk(float (&first_sums)[4], float (&second_sums)[4], uint4 upper, uint4 lower, uint4 x_first,
                           uint4 x_second) {
  multiply_quads(first_sums, upper.x, lower.x, x_first.x, x_first.y);
  multiply_quads(first_sums, upper.y, lower.y, x_first.z, x_first.w);
  multiply_quads(second_sums, upper.z, lower.z, x_second.x, x_second.y);
  multiply_quads(second_sums, upper.w, lower.w, x_second.z, x_second.w);
}

inline void multiply_chunk(float (&sums)[4], uint4 upper, uint4 lower, uint4 x_first, uint4 x_second) {
  multiply_chunk(sums, sums, upper, lower, x_first, x_second);
}

constexpr bool HAS_SCALED_MMA = __CUDA_ARCH__ / 100 == 12;
constexpr u32 EXPONENT_OF_ONE = 127;  // in e8m0, as in float32

// Each pair of zeros selects the first byte of a scale's register, and the first lanes of each four.
#define SCALED_MMA(TYPES)                                                                                    \
  asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32." TYPES ".f32.ue8m0 "  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"            \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                           \
      : "r"(weight.x), "r"(weight.y), "r"(weight.z), "r"(weight.w), "r"(x_first), "r"(x_second), "r"(exponent), \
        "r"(EXPONENT_OF_ONE))

// As `multiply_fp8`, with each weight row times a power of two. A lane gives the exponent for the upper of its two rows
// if it is even, and for the lower one if it is odd.
inline void multiply_scaled_fp8(float (&sums)[4], uint4 weight, u32 exponent, u32 x_first, u32 x_second) {
  if constexpr (is_same<FP8, E5M2>) SCALED_MMA("e5m2.e4m3");
  else SCALED_MMA("e4m3.e4m3");
}

// Half a chunk of x in e4m3, from sm89 on, with operands as `load_matrices` gives them. The sums keep about 14 bits.
inline void multiply_fp8(float (&sums)[4], uint4 weight, u32 x_first, u32 x_second) {
  // A GeForce runs the plain instruction at half the rate of the scaled one.
  if constexpr (HAS_SCALED_MMA) multiply_scaled_fp8(sums, weight, EXPONENT_OF_ONE, x_first, x_second);
  else if constexpr (is_same<FP8, E5M2>)
    MMA("m16n8k32", "e5m2.e4m3", weight.x, weight.y, weight.z, weight.w, x_first, x_second);
  else MMA("m16n8k32", "e4m3.e4m3", weight.x, weight.y, weight.z, weight.w, x_first, x_second);
}

// Four matrices of eight vectors, whose addresses the lanes give in turn. Each lane gets a word of each matrix.
inline uint4 load_matrices(u32 address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Widening loses the NaN code, so the lanes gather these marks.
inline u32 nonfinite_marks(uint4 codes) {
  return FP8::nonfinite_marks(codes.x) | FP8::nonfinite_marks(codes.y) | FP8::nonfinite_marks(codes.z) |
         FP8::nonfinite_marks(codes.w);
}

// Four lanes read each weight row.
inline bool row_is_nonfinite(u32 marks) {
  return __ballot_sync(ALL_LANES, marks & SIGN_BITS) >> threadIdx.x % 32 / 4 * 4 & 0xf;
}

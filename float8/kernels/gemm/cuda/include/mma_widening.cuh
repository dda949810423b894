// fp8 codes as the 16-bit left operand of mma.sync, with the scale folded in if it changes along k.
#pragma once
#include "epilogue.cuh"
#include "mma.cuh"

// Without the GPU's own cast, an operand needs the nonfinite_marks and perhaps the WEIGHT_GAIN of mma.cuh.
constexpr bool WIDENING_LOSES_NAN = !has_hardware_cast<FP8>;
constexpr float WIDENING_GAIN = has_hardware_cast<FP8> || BLOCK_SCALES ? 1.f : WEIGHT_GAIN;

// Codes 0 and 1 of a quad, or 2 and 3. With block scales they are rounded as `dequantize` rounds them.
template <int PAIR>
inline u32 widen_codes(u32 quad, float scale) {
  if constexpr (has_hardware_cast<FP8>) {
    u16 codes[2];  // unlike a shift, this costs no instruction
    u32 halves;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(codes[0]), "=h"(codes[1]) : "r"(quad));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes[PAIR]));
    const float2 pair = FP16::widen_pair(halves);
    if constexpr (BLOCK_SCALES) return DENSE::narrow_pair(pair.x * scale, pair.y * scale);
    else return IS_BF16 ? pick_bytes<0x7632>(__float_as_uint(pair.x), __float_as_uint(pair.y)) : halves;
  } else if constexpr (BLOCK_SCALES) {
    constexpr float REBIAS = power_of_two(15 - FP8::BIAS);
    const float2 pair = FP16::widen_pair(spread_pair<FP8, 10, PAIR>(quad));
    return DENSE::narrow_pair(pair.x * (REBIAS * scale), pair.y * (REBIAS * scale));
  } else {
    return weight_pair<PAIR>(quad);
  }
}

inline uint2 widen_quad(u32 quad, float scale) { return {widen_codes<0>(quad, scale), widen_codes<1>(quad, scale)}; }

// Makes NaN of the results of two neighbouring weight rows, if the lane has met a NaN or inf in them.
inline void spoil_nonfinite_rows(Epilogue* epilogues, const u32 (&marks)[2]) {
#pragma unroll
  for (int r = 0; r < 2; ++r)
    if (marks[r] & SIGN_BITS) epilogues[r].scale = not_a_number();
}

// 16 columns of 16 weight rows by 8 rows of x.
inline void multiply_widened(float (&sums)[4], uint4 weight, u32 x_first, u32 x_second) {
  if constexpr (IS_BF16) MMA("m16n8k16", "bf16.bf16", weight.x, weight.y, weight.z, weight.w, x_first, x_second);
  else MMA("m16n8k16", "f16.f16", weight.x, weight.y, weight.z, weight.w, x_first, x_second);
}

// The dense and fp8 number formats, and conversions between them.
#pragma once
#include "ptx.cuh"

// A "pair" is two 16-bit values in one word, the first in its low half.
struct BF16 {
  using Bits = u16;
  static float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  static float2 widen_pair(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }
  static u32 narrow_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
  static u16 narrow(float value) { return narrow_pair(value, 0.f); }
};

struct FP16 {
  using Bits = u16;
  static float widen(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static float2 widen_pair(u32 pair) { return {widen(pair), widen(pair >> 16)}; }
  static u32 narrow_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
  static u16 narrow(float value) { return narrow_pair(value, 0.f); }
};

struct FP32 {
  using Bits = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

// A "quad" is four fp8 codes in one word. nonfinite_marks(quad) & SIGN_BITS is nonzero when any is NaN or inf.
constexpr u32 SIGN_BITS = 0x80808080u;

struct E4M3 {
  static constexpr int MANTISSA_BITS = 3, BIAS = 7;
  static constexpr float LARGEST = 448.f;
  static constexpr u32 NAN_CODE = 0x7f;
  static bool is_nan(u32 code) { return (code & 0x7f) == 0x7f; }
  static u32 nonfinite_marks(u32 quad) { return (quad + 0x01010101u) ^ quad; }
};

struct E5M2 {
  static constexpr int MANTISSA_BITS = 2, BIAS = 15;
  static constexpr float LARGEST = 57344.f;
  static constexpr u32 NAN_CODE = 0x7f;
  static bool is_nan(u32 code) { return (code & 0x7f) > 0x7c; }
  static u32 nonfinite_marks(u32 quad) { return (quad + 0x04040404u) ^ quad; }
};

struct E4M3FNUZ {
  static constexpr int MANTISSA_BITS = 3, BIAS = 8;
  static constexpr float LARGEST = 240.f;
  static constexpr u32 NAN_CODE = 0x80;
  static bool is_nan(u32 code) { return code == 0x80; }
  static u32 nonfinite_marks(u32 quad) { return quad & ~((quad & ~SIGN_BITS) + ~SIGN_BITS); }
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <class Fp8> constexpr bool has_hardware_cast = __CUDA_ARCH__ >= 890 && is_same<Fp8, E4M3>;

// Two codes of a quad (0 and 1, or 2 and 3) moved into the sign, exponent and mantissa fields of a pair of 16-bit
// floats. The exponent keeps fp8's bias, and an e4m3 NaN comes out finite.
template <class Fp8, int HALF_MANTISSA_BITS, int PAIR>
inline u32 spread_pair(u32 quad) {
  constexpr int SHIFT = HALF_MANTISSA_BITS - Fp8::MANTISSA_BITS;
  if constexpr (SHIFT == 8) return pick_bytes<PAIR ? 0x3424 : 0x1404>(quad);
  constexpr u32 FIELDS = 0x8000u | 0x7fu << SHIFT;
  return pick_bytes<PAIR ? 0xb3a2 : 0x9180>(quad) << SHIFT & FIELDS * 0x10001u;
}

template <class Fp8, int PAIR>
inline float2 decode_pair(u32 quad) {
  u16 halves_of_quad[2];  // unlike a shift, this costs no instruction
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves_of_quad[0]), "=h"(halves_of_quad[1]) : "r"(quad));
  const u16 codes = halves_of_quad[PAIR];
  if constexpr (has_hardware_cast<Fp8>) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
    return FP16::widen_pair(halves);
  } else if constexpr (is_same<Fp8, E5M2>) {  // the upper byte of a float16
    return FP16::widen_pair(spread_pair<Fp8, 10, PAIR>(quad));
  } else {
    constexpr float REBIAS = power_of_two(15 - Fp8::BIAS);
    const float2 pair = FP16::widen_pair(spread_pair<Fp8, 10, PAIR>(quad));
    return {Fp8::is_nan(codes & 0xff) ? not_a_number() : pair.x * REBIAS,
            Fp8::is_nan(codes >> 8) ? not_a_number() : pair.y * REBIAS};
  }
}

template <class Fp8>
inline void decode_eight(uint2 codes, float (&values)[8]) {
  const float2 pairs[4] = {decode_pair<Fp8, 0>(codes.x), decode_pair<Fp8, 1>(codes.x),
                           decode_pair<Fp8, 0>(codes.y), decode_pair<Fp8, 1>(codes.y)};
#pragma unroll
  for (int i = 0; i < 4; ++i) values[2 * i] = pairs[i].x, values[2 * i + 1] = pairs[i].y;
}

template <class Fp8>
inline u32 with_sign_or_nan(u32 code, float value) {
  const u32 sign = is_same<Fp8, E4M3FNUZ> && code == 0 ? 0 : __float_as_uint(value) >> 24 & 0x80;
  return value != value ? Fp8::NAN_CODE : code | sign;
}

// Rounds to nearest even and saturates.
template <class Fp8>
inline u32 encode_nearest(float value) {
  constexpr int DROPPED = 23 - Fp8::MANTISSA_BITS;
  constexpr float SMALLEST_NORMAL = power_of_two(1 - Fp8::BIAS);
  const float magnitude = fminf(fabsf(value), Fp8::LARGEST);
  // The sum with a power of two whose float32 ulp is the value's fp8 ulp makes the adder do the rounding.
  const u32 binade = __float_as_uint(fmaxf(magnitude, SMALLEST_NORMAL)) & 0x7f800000u;
  const u32 anchor = binade + (DROPPED << 23);
  const u32 steps = __float_as_uint(magnitude + __uint_as_float(anchor)) - anchor;
  return with_sign_or_nan<Fp8>(((binade - __float_as_uint(SMALLEST_NORMAL)) >> DROPPED) + steps, value);
}

template <class Fp8>
inline uint2 encode_eight_nearest(const float (&values)[8]) {
  u16 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (has_hardware_cast<Fp8>)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    else
      pairs[i] = encode_nearest<Fp8>(values[2 * i]) | encode_nearest<Fp8>(values[2 * i + 1]) << 8;
  }
  return {pick_bytes<0x5410>(pairs[0], pairs[1]), pick_bytes<0x5410>(pairs[2], pairs[3])};
}

inline float amax_of(const float (&values)[8]) {
  float amax = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < 8; ++i) amax = max_keeping_nan(amax, fabsf(values[i]));
  return amax;
}

constexpr float SMALLEST_SCALE = power_of_two(-126);

// reference.scale_for
template <class Fp8>
inline float scale_for(float amax, float amax_min, float amax_max) {
  const float scale = fmaxf(fminf(fmaxf(amax, amax_min), amax_max) / Fp8::LARGEST, SMALLEST_SCALE);
  return is_finite(amax) ? scale : not_a_number();
}

// Out of line, since it is rare and long.
__noinline__ inline float divide_carefully(float value, float scale) {
  return is_finite(value) ? value / scale : not_a_number();
}

// Divides values no larger than amax by one scale, rounding as IEEE division does. A non-finite value gives NaN.
struct Divisor {
  float scale, reciprocal;
  bool is_moderate;  // nothing can overflow or vanish, so one correction of value * reciprocal is exact

  // Padding and masked tokens are zeros. Their own scale is a slow one, and every positive one gives the same codes.
  Divisor(float given, float amax)
      : scale(amax == 0.f && given > 0.f ? 1.f : given),
        reciprocal(1.f / scale),
        is_moderate(scale > 1e-18f && scale < 1e18f && amax < 1e18f) {}

  void divide(float (&values)[8]) const {
    if (is_moderate) {
#pragma unroll
      for (float& value : values) {
        const float estimate = value * reciprocal;
        value = fmaf(fmaf(estimate, scale, -value), -reciprocal, estimate);  // in this order, -0 keeps its sign
      }
    } else {
#pragma unroll
      for (float& value : values) value = divide_carefully(value, scale);
    }
  }
};

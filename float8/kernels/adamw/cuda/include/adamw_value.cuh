// AdamW's step on one value, bit for bit as in reference/adamw.py, which describes the state.
#pragma once
#include "formats.cuh"

struct Coefficients {
  float is_taken, beta1, gradient_share, beta2, square_share, eps, step_size, decay;
};

constexpr int REMAINDER_BITS = 6, REMAINDER_MASK = 63, HALF_GAP = 32;
constexpr float SMALLEST_NORMAL = power_of_two(-126), LARGEST_RATIO = 128.f;

// A format of magnitudes. With float32's bias in place of its own, its subnormals are float32's too.
template <int MANTISSA_BITS, int BIAS, u32 LARGEST>
struct Minifloat {
  static constexpr u32 LARGEST_CODE = LARGEST;
  static constexpr int DROPPED = 23 - MANTISSA_BITS;
  static constexpr float WIDENING = power_of_two(127 - BIAS), NARROWING = power_of_two(BIAS - 127);
  using WithRemainder = Minifloat<MANTISSA_BITS + REMAINDER_BITS, BIAS, (LARGEST << REMAINDER_BITS) + HALF_GAP - 1>;

  static float widen(u32 code) { return __uint_as_float(code << DROPPED) * WIDENING; }

  // `noise` is a fraction of 2^32.
  static u32 round(float magnitude, u32 noise) {
    return min((__float_as_uint(magnitude * NARROWING) + (noise >> (32 - DROPPED))) >> DROPPED, LARGEST_CODE);
  }
};

using SecondMoment = Minifloat<3, 127, 0x7f7>;
using FirstMoment = Minifloat<2, 7, 0x3f>;

template <class Type> struct WeightFormat;
template <> struct WeightFormat<E4M3> : Minifloat<3, 7, 0x7e> { static constexpr int BYTES = 1; };
template <> struct WeightFormat<E5M2> : Minifloat<2, 15, 0x7b> { static constexpr int BYTES = 1; };
template <> struct WeightFormat<E4M3FNUZ> : Minifloat<3, 8, 0x7f> { static constexpr int BYTES = 1; };
template <> struct WeightFormat<BF16> : Minifloat<7, 127, 0x7f7f> { static constexpr int BYTES = 2; };
template <> struct WeightFormat<FP16> : Minifloat<10, 15, 0x7bff> { static constexpr int BYTES = 2; };
template <> struct WeightFormat<FP32> { static constexpr int BYTES = 4; };

// The exponent field of the first moment's unit, which is the power of two at or under the second moment's root.
inline u32 unit_exponent(u32 second_code) { return (second_code + (127 << 3)) >> 4; }

// Replaces the codes of both moments, and returns the first over the second one's root.
inline float step_moments(u32& codes, float grad, const Coefficients& c, u32 noise) {
  float first = copysignf(FirstMoment::widen(codes & 0x3f), __uint_as_float(codes << 25));
  first = first * __uint_as_float(unit_exponent(codes >> 7) << 23) * c.beta1 + grad * c.gradient_share;
  const float second = fmaxf(SecondMoment::widen(codes >> 7) * c.beta2 + grad * grad * c.square_share, SMALLEST_NORMAL);

  const u32 second_code = SecondMoment::round(second, noise);
  const float in_units = fabsf(first) * __uint_as_float((254 - unit_exponent(second_code)) << 23);
  codes = second_code << 7 | u32(first < 0.f) << 6 | FirstMoment::round(in_units, noise);
  return fminf(fmaxf(first / (sqrtf(second) + c.eps), -LARGEST_RATIO), LARGEST_RATIO);
}

// Replaces a weight's bits and its remainder. `shrinkage` and `update` are in units of the new scale.
template <class Type>
inline void step_weight(u32& bits, u32& remainder, float shrinkage, float update, float decay, u32 noise) {
  const auto moved = [&](float value) { return value - (update + value * decay); };
  if constexpr (is_same<Type, FP32>) {
    if (is_finite(__uint_as_float(bits))) bits = __float_as_uint(moved(__uint_as_float(bits)));
    remainder = 0;
  } else {
    using Fine = typename WeightFormat<Type>::WithRemainder;
    constexpr u32 SIGN = 1u << (8 * WeightFormat<Type>::BYTES - 1);
    const int code = bits & (SIGN - 1);
    const bool is_number = is_same<Type, E4M3FNUZ> ? bits != SIGN : code <= WeightFormat<Type>::LARGEST_CODE;
    const int old_position = (bits & SIGN ? -code : code) * (1 << REMAINDER_BITS) + int(remainder) - HALF_GAP;
    const float value = moved(copysignf(Fine::widen(abs(old_position)), __int_as_float(old_position)) * shrinkage);

    const int magnitude = Fine::round(fabsf(value), noise);
    const int position = (value < 0.f ? -magnitude : magnitude) + HALF_GAP;
    const int signed_code = position >> REMAINDER_BITS;
    bits = is_number ? abs(signed_code) | (signed_code < 0 ? SIGN : 0) : bits;
    remainder = is_number ? position & REMAINDER_MASK : 0;
  }
}

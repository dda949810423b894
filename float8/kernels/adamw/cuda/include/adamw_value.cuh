// AdamW's step on one value, bit for bit as in reference/adamw.py, which describes the state.
#pragma once
#include "formats.cuh"

struct Coefficients {
  float is_taken, beta1, gradient_share, beta2, square_share, eps, step_size, decay;
};

constexpr int REMAINDER_BITS = 6, REMAINDER_MASK = 63, HALF_GAP = 32;
constexpr float SMALLEST_NORMAL = power_of_two(-126), LARGEST_RATIO = 128.f;
constexpr u32 EXPONENT_FIELD = 0x7f800000u;

// Shifts the highest COUNT bits of `more` into `bits`.
template <int COUNT>
inline u32 append(u32 bits, u32 more) { return __funnelshift_l(more, bits, COUNT); }

// A format of magnitudes. With float32's bias in place of its own, its subnormals are float32's too.
template <int MANTISSA_BITS, int BIAS, u32 LARGEST>
struct Minifloat {
  static constexpr u32 LARGEST_CODE = LARGEST;
  static constexpr int DROPPED = 23 - MANTISSA_BITS;
  static constexpr float WIDENING = power_of_two(127 - BIAS), NARROWING = power_of_two(BIAS - 127);
  using WithRemainder = Minifloat<MANTISSA_BITS + REMAINDER_BITS, BIAS, (LARGEST << REMAINDER_BITS) + HALF_GAP - 1>;

  static float widen(u32 code) { return __uint_as_float(code << DROPPED) * WIDENING; }

  // The code lies above the result's lowest DROPPED bits. `noise` is a fraction of 2^32.
  static u32 round_in_place(float magnitude, u32 noise) {
    return min(__float_as_uint(magnitude * NARROWING) + (noise >> (32 - DROPPED)), LARGEST_CODE << DROPPED);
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
template <> struct WeightFormat<FP32> { static constexpr u32 BYTES = 4, LARGEST_CODE = 0x7f7fffff; };

// The first moment's unit is the power of two at or under the second moment's root. This has it in its exponent field.
inline u32 root_bits(u32 second_bits) { return (second_bits >> 1) + (127 << 22); }

// The moments of one value. Fields stay where a float has them for as long as they can, since shifts set the pace.
struct Moments {
  float first, second;

  Moments() = default;

  // Takes a step from the state in the low 24 bits of `word`.
  Moments(u32 word, float grad, const Coefficients& c) {
    const u32 old_second = word << 7 & 0x7ff00000u, old_first = word << 19 & 0x80000000u | word << 15 & 0x07e00000u;
    const float unit = __uint_as_float(root_bits(old_second) & EXPONENT_FIELD);
    first = __uint_as_float(old_first) * FirstMoment::WIDENING * unit * c.beta1 + grad * c.gradient_share;
    second = fmaxf(__uint_as_float(old_second) * c.beta2 + grad * grad * c.square_share, SMALLEST_NORMAL);
  }

  u32 codes(u32 noise) const {
    const u32 second_bits = SecondMoment::round_in_place(second, noise);
    const float per_unit = __uint_as_float(((255 << 23) - 1 - root_bits(second_bits)) & EXPONENT_FIELD);
    const u32 first_bits = FirstMoment::round_in_place(fabsf(first) * per_unit, noise);
    const u32 with_sign = append<1>(second_bits >> SecondMoment::DROPPED, __float_as_uint(first + 0.f));  // -0 has none
    return append<6>(with_sign, first_bits << 5);
  }
};

// Out of line, since it is long. Mostly it serves values that have never had a gradient.
__noinline__ inline float careful_ratio(float first, float second, float eps) { return first / (sqrtf(second) + eps); }

// The same bits without branches, provided that nothing overflows or vanishes.
inline float quick_ratio(float first, float second, float eps) {
  float inverse_root, inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse_root) : "f"(second));
  const float root = second * inverse_root;
  const float divisor = fmaf(fmaf(-root, root, second), .5f * inverse_root, root) + eps;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
  inverse = fmaf(inverse, fmaf(-divisor, inverse, 1.f), inverse);
  const float estimate = first * inverse;
  return fmaf(fmaf(estimate, divisor, -first), -inverse, estimate);  // in this order, -0 keeps its sign
}

// Gives each first moment over the second one's root.
inline void find_ratios(const Moments (&moments)[8], float eps, float (&ratios)[8]) {
  u32 lowest = ~0u, highest = __float_as_uint(eps);
#pragma unroll
  for (const Moments& each : moments) {
    const u32 second = __float_as_uint(each.second), first_unless_zero = __float_as_uint(fabsf(each.first)) - 1;
    lowest = min(lowest, min(second, first_unless_zero)), highest = max(highest, second);
  }
  if (lowest >= __float_as_uint(power_of_two(-96)) && highest <= __float_as_uint(power_of_two(24))) {
#pragma unroll
    for (int i = 0; i < 8; ++i) ratios[i] = quick_ratio(moments[i].first, moments[i].second, eps);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) ratios[i] = careful_ratio(moments[i].first, moments[i].second, eps);
  }
#pragma unroll
  for (float& ratio : ratios) ratio = fminf(fmaxf(ratio, -LARGEST_RATIO), LARGEST_RATIO);
}

template <class Type>
inline bool is_number(u32 bits) {
  constexpr u32 SIGN = 1u << (8 * WeightFormat<Type>::BYTES - 1);
  return is_same<Type, E4M3FNUZ> ? bits != SIGN : (bits & (SIGN - 1)) <= WeightFormat<Type>::LARGEST_CODE;
}

// Replaces a finite weight's bits and its remainder. `shrinkage` and `update` are in units of the new scale.
template <class Type>
inline void step_weight(u32& bits, u32& remainder, float shrinkage, float update, float decay, u32 noise) {
  const auto moved = [&](float value) { return value - (update + value * decay); };
  if constexpr (is_same<Type, FP32>) {
    bits = __float_as_uint(moved(__uint_as_float(bits))), remainder = 0;
  } else {
    using Fine = typename WeightFormat<Type>::WithRemainder;
    constexpr u32 SIGN = 1u << (8 * WeightFormat<Type>::BYTES - 1);
    const int signed_code = bits & SIGN ? SIGN - bits : bits;
    const int old_position = signed_code * (1 << REMAINDER_BITS) + int(remainder) - HALF_GAP;
    const float value = moved(copysignf(Fine::widen(abs(old_position)), __int_as_float(old_position)) * shrinkage);

    const int magnitude = Fine::round_in_place(fabsf(value), noise) >> Fine::DROPPED;
    const int position = (value < 0.f ? -magnitude : magnitude) + HALF_GAP, code = position >> REMAINDER_BITS;
    bits = code < 0 ? SIGN - code : code, remainder = position & REMAINDER_MASK;
  }
}

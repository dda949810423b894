// Stochastic rounding, bit for bit as in stochastic.py.
#pragma once
#include "formats.cuh"

// Philox4x32-10.
inline uint4 philox(u64 counter, u64 seed) {
  uint4 c = {u32(counter), u32(counter >> 32), 0, 0};
  u32 key0 = seed, key1 = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 p0 = wide_product(c.x, 0xD2511F53u), p1 = wide_product(c.z, 0xCD9E8D57u);
    c = {u32(p1 >> 32) ^ c.y ^ key0, u32(p1), u32(p0 >> 32) ^ c.w ^ key1, u32(p0)};
    key0 += 0x9E3779B9u, key1 += 0xBB67AE85u;
  }
  return c;
}

// 16 bits each for the eight elements from `index` on. WHOLE_COUNTER promises that `index` is a multiple of eight.
template <bool WHOLE_COUNTER>
inline uint4 random_for_eight(u64 index, u64 seed) {
  uint4 r = philox(index / 8, seed);
  if constexpr (!WHOLE_COUNTER) {
    uint4 next = philox(index / 8 + 1, seed);
    if (index & 4) r = {r.z, r.w, next.x, next.y}, next = {next.z, next.w, 0, 0};
    if (index & 2) r = {r.y, r.z, r.w, next.x}, next.x = next.y;
    if (index & 1)
      r = {__funnelshift_r(r.x, r.y, 16), __funnelshift_r(r.y, r.z, 16), __funnelshift_r(r.z, r.w, 16),
           __funnelshift_r(r.w, next.x, 16)};
  }
  return r;
}

// A word whose top byte is the code of |value|, with the byte's top bit set only for NaN. `noise` has 24 bits.
template <class Fp8, bool IN_RANGE>
inline u32 round_magnitude(float value, u32 noise) {
  // The product has fp8's exponent bias, so fp8's subnormals are float32's and need no case of their own.
  constexpr float REBIAS = power_of_two(Fp8::BIAS - 127);
  constexpr u32 SHIFT = Fp8::MANTISSA_BITS + 1, NAN_MARK = 0x80000000u >> SHIFT;
  if constexpr (IN_RANGE) return __float_as_uint(fabsf(value) * REBIAS) * (1 << SHIFT) + noise;
  const u32 bits = __float_as_uint(min_keeping_nan(fabsf(value), Fp8::LARGEST) * REBIAS);
  return min(bits, NAN_MARK) * (1 << SHIFT) + noise;
}

template <class Fp8, bool IN_RANGE>
inline u32 encode_four_stochastic(const float* values, u32 random_first, u32 random_second) {
  constexpr u32 HALF_STEP = 0x80;
  const u32 rounded[4] = {round_magnitude<Fp8, IN_RANGE>(values[0], pick_bytes<0x5104>(random_first, HALF_STEP)),
                          round_magnitude<Fp8, IN_RANGE>(values[1], pick_bytes<0x5324>(random_first, HALF_STEP)),
                          round_magnitude<Fp8, IN_RANGE>(values[2], pick_bytes<0x5104>(random_second, HALF_STEP)),
                          round_magnitude<Fp8, IN_RANGE>(values[3], pick_bytes<0x5324>(random_second, HALF_STEP))};
  const auto top_bytes = [](u32 a, u32 b, u32 c, u32 d) {
    return pick_bytes<0x5410>(pick_bytes<0x73>(a, b), pick_bytes<0x73>(c, d));
  };
  const u32 magnitudes = top_bytes(rounded[0], rounded[1], rounded[2], rounded[3]);
  u32 signs = SIGN_BITS & top_bytes(__float_as_uint(values[0]), __float_as_uint(values[1]),
                                    __float_as_uint(values[2]), __float_as_uint(values[3]));
  if constexpr (is_same<Fp8, E4M3FNUZ>) signs &= (magnitudes & ~SIGN_BITS) + ~SIGN_BITS;  // it has no negative zero
  const u32 nan_bytes = IN_RANGE ? 0 : pick_bytes<0xba98>(magnitudes);
  return (magnitudes | signs) & ~nan_bytes | Fp8::NAN_CODE * 0x01010101u & nan_bytes;
}

// IN_RANGE promises that no value is NaN, or more than a few float32 ulps above the largest.
template <class Fp8, bool IN_RANGE = false>
inline uint2 encode_eight_stochastic(const float (&values)[8], uint4 random) {
  return {encode_four_stochastic<Fp8, IN_RANGE>(values, random.x, random.y),
          encode_four_stochastic<Fp8, IN_RANGE>(values + 4, random.z, random.w)};
}

// The vectors that kernels compute with. Only this file knows the instruction set.
//
// Kernels advance by STEP elements, which fill one register as 16-bit values and two as float32.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int LANES = VECTOR_BYTES / 4, STEP = 2 * LANES;

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef u32 Words __attribute__((vector_size(VECTOR_BYTES)));
typedef u16 Shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t Codes __attribute__((vector_size(STEP)));

template <class Vector>
struct Pair {
  Vector low, high;
};
using Values = Pair<Floats>;

constexpr int32_t MAGNITUDE_BITS = 0x7FFFFFFF, INF_BITS = 0x7F800000;

template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

INLINE i64 count_blocks(i64 size, i64 block) { return (size + block - 1) / block; }

constexpr float power_of_two(int exponent) {
  return exponent == 0 ? 1 : exponent > 0 ? 2 * power_of_two(exponent - 1) : power_of_two(exponent + 1) / 2;
}

INLINE Floats broadcast(float value) { return value - Floats{}; }  // adding zero would lose the sign of -0

INLINE Ints magnitude_bits(Floats values) { return (Ints)values & MAGNITUDE_BITS; }

// A step's first `count` elements, and zeros after them.
template <class Step>
INLINE Step load(const void* from, int count = STEP) {
  Step whole;
  if (__builtin_expect(count == STEP, 1)) return memcpy(&whole, from, sizeof whole), whole;
  Step part = {};
  return memcpy(&part, from, count * (sizeof part / STEP)), part;
}

template <class Step>
INLINE void store(void* to, Step step, int count = STEP) {
  if (__builtin_expect(count == STEP, 1)) return void(memcpy(to, &step, sizeof step));
  const Step part = step;  // so that `step` itself stays in registers
  memcpy(to, &part, count * (sizeof part / STEP));
}

// Calls visit(start, count) for each step of a row.
template <class Visit>
INLINE void for_each_step(i64 begin, i64 end, Visit visit) {
  for (; begin + STEP <= end; begin += STEP) visit(begin, STEP);
  if (begin < end) visit(begin, int(end - begin));
}

// The code nearest to a magnitude, ties to even, in a format with fewer bits. The caller deals with overflow and NaN.
template <int MANTISSA_BITS, int BIAS>
INLINE Ints round_magnitude(Ints bits) {
  constexpr int DROPPED = 23 - MANTISSA_BITS, REBIAS = (127 - BIAS) << 23;
  const Ints normal = (bits - REBIAS + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  // The last bit of this number is worth the format's smallest subnormal, so the addition does the rounding.
  const Floats anchor = broadcast(power_of_two(DROPPED + 1 - BIAS));
  const Ints subnormal = (Ints)((Floats)bits + anchor) - (Ints)anchor;
  return bits < REBIAS + (1 << 23) ? subnormal : normal;
}

// `widen` extends codes by their sign and shorts by zeros. `narrow` takes only values that fit, unsigned.

#if defined(AVX512)
#include <immintrin.h>

INLINE Shorts widen(Codes codes) { return (Shorts)_mm512_cvtepi8_epi16((__m256i)codes); }
INLINE Codes narrow(Shorts shorts) { return (Codes)_mm512_cvtepi16_epi8((__m512i)shorts); }

INLINE __m256i low_half(Shorts shorts) { return _mm512_castsi512_si256((__m512i)shorts); }
INLINE __m256i high_half(Shorts shorts) { return _mm512_extracti64x4_epi64((__m512i)shorts, 1); }
INLINE Shorts join(__m256i low, __m256i high) {
  return (Shorts)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE Pair<Ints> widen(Shorts shorts) {
  return {(Ints)_mm512_cvtepu16_epi32(low_half(shorts)), (Ints)_mm512_cvtepu16_epi32(high_half(shorts))};
}
INLINE Shorts narrow(Ints low, Ints high) {
  return join(_mm512_cvtepi32_epi16((__m512i)low), _mm512_cvtepi32_epi16((__m512i)high));
}

INLINE Values from_float16(Shorts bits) { return {_mm512_cvtph_ps(low_half(bits)), _mm512_cvtph_ps(high_half(bits))}; }
INLINE Shorts to_float16(Values values) {
  constexpr int NEAREST = _MM_FROUND_TO_NEAREST_INT;
  return join(_mm512_cvtps_ph(values.low, NEAREST), _mm512_cvtps_ph(values.high, NEAREST));
}

#elif defined(AVX2)
#include <immintrin.h>

INLINE __m128i low_half(Shorts shorts) { return _mm256_castsi256_si128((__m256i)shorts); }
INLINE __m128i high_half(Shorts shorts) { return _mm256_extracti128_si256((__m256i)shorts, 1); }

INLINE Shorts widen(Codes codes) { return (Shorts)_mm256_cvtepi8_epi16((__m128i)codes); }
INLINE Codes narrow(Shorts shorts) { return (Codes)_mm_packus_epi16(low_half(shorts), high_half(shorts)); }

INLINE Pair<Ints> widen(Shorts shorts) {
  return {(Ints)_mm256_cvtepu16_epi32(low_half(shorts)), (Ints)_mm256_cvtepu16_epi32(high_half(shorts))};
}
INLINE Shorts narrow(Ints low, Ints high) {
  return (Shorts)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)low, (__m256i)high), 0b11'01'10'00);
}

INLINE Values from_float16(Shorts bits) {
  // The high half goes through memory, since extracting it would queue for the one port that also converts.
  union { Shorts whole; __m128i halves[2]; } stored = {bits};
  asm("" : "+m"(stored));
  return {_mm256_cvtph_ps(low_half(bits)), _mm256_cvtph_ps(stored.halves[1])};
}
INLINE Shorts to_float16(Values values) {
  constexpr int NEAREST = _MM_FROUND_TO_NEAREST_INT;
  return (Shorts)_mm256_set_m128i(_mm256_cvtps_ph(values.high, NEAREST), _mm256_cvtps_ph(values.low, NEAREST));
}

#else
typedef int32_t WideInts __attribute__((vector_size(2 * VECTOR_BYTES)));

INLINE Codes narrow(Shorts shorts) { return __builtin_convertvector(shorts, Codes); }

INLINE Pair<Ints> widen(Shorts shorts) {
  const WideInts wide = __builtin_convertvector(shorts, WideInts);
  return load<Pair<Ints>>(&wide);
}
INLINE Shorts narrow(Ints low, Ints high) {
  WideInts wide;
  store(&wide, Pair<Ints>{low, high});
  return __builtin_convertvector(wide, Shorts);
}

#if defined(__aarch64__)
#include <arm_neon.h>

INLINE Shorts widen(Codes codes) { return (Shorts)vmovl_s8((int8x8_t)codes); }

INLINE Values from_float16(Shorts bits) {
  return {(Floats)vcvt_f32_f16(vget_low_f16((float16x8_t)bits)), (Floats)vcvt_high_f32_f16((float16x8_t)bits)};
}
INLINE Shorts to_float16(Values values) {
  return (Shorts)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)values.low), (float32x4_t)values.high);
}

#else
INLINE Shorts widen(Codes codes) { return __builtin_convertvector(codes, Shorts); }

INLINE Floats from_float16(Ints bits) {
  // No float32 subnormal comes up, since those are slow on some processors and flushed on request.
  constexpr int REBIAS = (127 - 15) << 23;
  const Ints magnitude = bits & 0x7FFF, normal = (magnitude << 13) + REBIAS;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * power_of_two(-24));
  const Ints wide = (magnitude < 0x400 ? subnormal : normal) + ((magnitude >= 0x7C00) & REBIAS);
  return (Floats)((Words)wide | (Words)(bits ^ magnitude) << 16);
}
INLINE Values from_float16(Shorts bits) {
  const Pair<Ints> wide = widen(bits);
  return {from_float16(wide.low), from_float16(wide.high)};
}

INLINE Ints to_float16(Floats values) {
  const Ints bits = magnitude_bits(values);
  const Ints rounded = smaller(round_magnitude<10, 15>(bits), Ints{} + 0x7C00);
  return rounded | ((bits > INF_BITS) & 0x200) | ((Ints)values >> 16 & 0x8000);
}
INLINE Shorts to_float16(Values values) { return narrow(to_float16(values.low), to_float16(values.high)); }
#endif
#endif

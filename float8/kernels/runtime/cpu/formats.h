// Loads and stores of the dense dtypes, and the fp8 formats. runtime.py holds the same numbers for them.
#pragma once
#include "vectors.h"

struct BF16 {
  using Element = u16;

  INLINE Values read(const Element* from, int count) {
    const Pair<Ints> bits = widen(load<Shorts>(from, count));
    return {(Floats)((Words)bits.low << 16), (Floats)((Words)bits.high << 16)};
  }
  INLINE Ints round(Floats values) {
    const Words bits = (Words)values;
    return values == values ? (Ints)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16) : Ints{} + 0xFFFF;
  }
  INLINE void write(Element* to, Values values, int count) {
    store(to, narrow(round(values.low), round(values.high)), count);
  }
};

struct FP16 {
  using Element = u16;

  INLINE Values read(const Element* from, int count) { return from_float16(load<Shorts>(from, count)); }
  INLINE void write(Element* to, Values values, int count) { store(to, to_float16(values), count); }
};

struct FP32 {
  using Element = float;

  // A whole step goes register by register: compilers copy a struct through the stack.
  INLINE Values read(const Element* from, int count) {
    return count == STEP ? Values{load<Floats>(from), load<Floats>(from + LANES)} : load<Values>(from, count);
  }
  INLINE void write(Element* to, Values values, int count) {
    if (count != STEP) return store(to, values, count);
    store(to, values.low), store(to + LANES, values.high);
  }
};

// `as_float16` moves a code's bits into float16's places, which leaves its value divided by 2^(15 - BIAS).

struct E4M3 {
  static constexpr int MANTISSA_BITS = 3, BIAS = 7, NAN_CODE = 0x7F;
  static constexpr float LARGEST = 448;

  INLINE Shorts as_float16(Shorts codes) {
    // The exponent's top bit holds a copy of the sign. Only the NaN code carries into it, and so leaves it set.
    const Shorts bits = codes << 7;
    return bits ^ ((bits + 0x80) & 0x4000);
  }
};

struct E5M2 {
  static constexpr int MANTISSA_BITS = 2, BIAS = 15, NAN_CODE = 0x7F;
  static constexpr float LARGEST = 57344;

  INLINE Shorts as_float16(Shorts codes) { return codes << 8; }
};

struct E4M3FNUZ {
  static constexpr int MANTISSA_BITS = 3, BIAS = 8, NAN_CODE = 0x80;
  static constexpr float LARGEST = 240;

  INLINE Shorts as_float16(Shorts codes) { return (codes << 7 & 0xBFFF) | (Shorts)(codes == 0xFF80); }
};

template <class Fp8>
constexpr float DECODED_UNIT = power_of_two(15 - Fp8::BIAS);

// The values of codes, in multiples of DECODED_UNIT.
template <class Fp8>
INLINE Values decode(const u8* codes, int count) {
  return from_float16(Fp8::as_float16(widen(load<Codes>(codes, count))));
}

// The bits of |values|, no larger than the format's largest value. Those of a NaN are capped too.
template <class Fp8>
INLINE Ints saturated_bits(Floats values) {
  return smaller(magnitude_bits(values), (Ints)broadcast(Fp8::LARGEST));
}

// The codes of values whose magnitudes round to `rounded`, with NaN wherever a value is NaN.
template <class Fp8>
INLINE Ints signed_codes(Floats values, Ints rounded) {
  Ints sign = (Ints)values >> 24 & 0x80;
  if constexpr (Fp8::NAN_CODE == 0x80) sign &= rounded != 0;  // it has no negative zero
  return (values == values ? rounded : Ints{} + Fp8::NAN_CODE) | sign;
}

// By torch's names, from which runtime.py learns their numbers.
enum DType : i64 { bfloat16, float16, float32, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz };

template <class Visit>
INLINE void with_dense(DType dtype, Visit visit) {
  dtype == bfloat16 ? visit(BF16{}) : dtype == float16 ? visit(FP16{}) : visit(FP32{});
}

template <class Visit>
INLINE void with_fp8(DType dtype, Visit visit) {
  dtype == float8_e4m3fn ? visit(E4M3{}) : dtype == float8_e5m2 ? visit(E5M2{}) : visit(E4M3FNUZ{});
}

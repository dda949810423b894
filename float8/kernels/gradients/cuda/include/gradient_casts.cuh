// What the kernels that quantize a gradient share.
//
// Macros: FP8      the type of the results
//         ALIGNED  every row of x and of the factors starts and ends on a whole vector of eight
#pragma once
#include "vectors.cuh"

inline void load_factors(const float* source, int count, float (&factors)[8]) {
  DenseEight<FP32>::load<ALIGNED>(source, count).widen(factors);
}

inline void multiply(float (&values)[8], const float (&factors)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= factors[i];
}

// A scale that fits its values.
struct Fit {
  float scale, amax;

  static Fit to(float amax) { return {scale_for<FP8>(amax, 0.f, __uint_as_float(0x7f800000u)), amax}; }

  Divisor divisor() const { return Divisor(scale, amax); }
};

inline uint2 encode(float (&values)[8], Divisor divisor) {
  divisor.divide(values);
  return encode_eight_nearest<FP8>(values);
}

// The activation between an expert's two products, as routing.py defines it.
//
// Macros: DENSE        the type of the input and of the result
//         ACTIVATION   one of the enum's names
//         GATED        a row holds its gates, and then as many values for them to multiply
#pragma once
#include "vectors.cuh"

enum class Activation { identity, silu, gelu, gelu_tanh, relu, relu2 };

inline float sigmoid_times(float value, float argument) { return __fdividef(value, 1.f + __expf(-argument)); }

inline float activation_of(float x) {
  switch (Activation::ACTIVATION) {
    case Activation::silu: return sigmoid_times(x, x);
    case Activation::gelu: return .5f * x * erfcf(-.70710678f * x);
    case Activation::gelu_tanh: return sigmoid_times(x, 1.59576912f * x * fmaf(.044715f * x, x, 1.f));
    case Activation::relu: return max_keeping_nan(x, 0.f);
    case Activation::relu2: return max_keeping_nan(x, 0.f) * max_keeping_nan(x, 0.f);
    default: return x;
  }
}

// Eight results, rounded once. `columns` counts a row's results.
template <bool WIDE>
inline DenseEight<DENSE> load_activated(const DENSE::Bits* source, i64 columns, i64 count) {
  DenseEight<DENSE> eight = DenseEight<DENSE>::load<WIDE>(source, count);
  if constexpr (GATED || Activation::ACTIVATION != Activation::identity) {
    float values[8], factors[8];
    eight.widen(values);
    if constexpr (GATED) DenseEight<DENSE>::load<WIDE>(source + columns, count).widen(factors);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = activation_of(values[i]) * (GATED ? factors[i] : 1.f);
    eight.narrow(values);
  }
  return eight;
}

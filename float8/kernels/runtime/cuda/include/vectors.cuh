// Loads and stores of eight consecutive elements, of which the first `count` exist. Missing ones read as zero.
// WIDE promises that the address suits one wide access and that `count` is 8 or more, or else 0 or less.
#pragma once
#include "formats.cuh"

// Eight dense values as they lie in memory, which for 16-bit types takes half the registers of floats.
template <class Dense>
struct DenseEight {
  using Bits = typename Dense::Bits;
  static constexpr int WORDS = 2 * sizeof(Bits);
  u32 words[WORDS];

  template <bool WIDE>
  static DenseEight load(const Bits* source, i64 count) {
    DenseEight eight = {};
    if constexpr (WIDE) {
      if (count > 0) {
#pragma unroll
        for (int i = 0; i < WORDS; i += 4) {
          const uint4 v = reinterpret_cast<const uint4*>(source)[i / 4];
          eight.words[i] = v.x, eight.words[i + 1] = v.y, eight.words[i + 2] = v.z, eight.words[i + 3] = v.w;
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i >= count) continue;
        if constexpr (WORDS == 8) eight.words[i] = __float_as_uint(source[i]);
        else eight.words[i / 2] |= u32(source[i]) << i % 2 * 16;
      }
    }
    return eight;
  }

  void widen(float (&values)[8]) const {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (WORDS == 8) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = Dense::widen_pair(words[i]);
        values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
      }
    }
  }

  void narrow(const float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (WORDS == 8) words[i] = __float_as_uint(values[i]);
      else words[i] = Dense::narrow_pair(values[2 * i], values[2 * i + 1]);
    }
  }
};

template <class Dense, bool WIDE>
inline void store_dense(typename Dense::Bits* target, i64 count, const float (&v)[8]) {
  if constexpr (!WIDE) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < count) target[i] = Dense::narrow(v[i]);
  } else if (count > 0) {
    if constexpr (is_same<Dense, FP32>) {
      reinterpret_cast<float4*>(target)[0] = {v[0], v[1], v[2], v[3]};
      reinterpret_cast<float4*>(target)[1] = {v[4], v[5], v[6], v[7]};
    } else {
      *reinterpret_cast<uint4*>(target) = {Dense::narrow_pair(v[0], v[1]), Dense::narrow_pair(v[2], v[3]),
                                           Dense::narrow_pair(v[4], v[5]), Dense::narrow_pair(v[6], v[7])};
    }
  }
}

template <bool WIDE>
inline uint2 load_codes(const u8* source, i64 count) {
  uint2 codes = {0, 0};
  if constexpr (WIDE) {
    if (count > 0) codes = *reinterpret_cast<const uint2*>(source);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < count) (i < 4 ? codes.x : codes.y) |= u32(source[i]) << i % 4 * 8;
  }
  return codes;
}

template <bool WIDE>
inline void store_codes(u8* target, i64 count, uint2 codes) {
  if constexpr (WIDE) {
    if (count > 0) *reinterpret_cast<uint2*>(target) = codes;
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < count) target[i] = (i < 4 ? codes.x : codes.y) >> i % 4 * 8;
  }
}

// Makes a product's operands ready for cuBLAS's MXFP8, as mxfp8.convert defines it. The first blocks quantize x, with
// four threads for each group of 32. In the others, each warp turns the scales of one weight row into exponents.
//
// Macros: DENSE   the type of x
#include "vectors.cuh"

struct Arguments {
  const u16* x;
  const float* scale;
  u8* codes;
  float* x_scale;
  u8* x_exponents;
  u8* exponents;
  int* marks;
  i64 scale_row_stride, scale_column_stride;
  u32 m, n, groups, padded_groups, x_blocks;
};

constexpr u32 THREADS = 256;
constexpr u32 EXPONENT_BITS = 0x7f800000u, MANTISSA_BITS = 0x7fffffu;

// Exponents lie in tiles of 128 rows and 4 groups, each stored as 32 x 4 x 4. Zeros fill the last tiles.
inline u64 place_of_exponent(const Arguments& a, u32 row, u32 group) {
  const u64 tile = wide_product(row / 128, a.padded_groups / 4) + group / 4;
  return 512 * tile + row % 32 * 16 + row / 32 % 4 * 4 + group % 4;
}

inline void quantize_x(const Arguments& a) {
  const u32 team = blockIdx.x * (THREADS / 4) + threadIdx.x / 4, member = threadIdx.x % 4;
  const u32 row = team / a.padded_groups, group = team % a.padded_groups;
  const bool exists = row < a.m && group < a.groups;
  const u64 index = wide_product(row, a.groups) + group, first = 32 * index + 8 * member;
  float values[8];
  DenseEight<DENSE>::load<true>(a.x + first, exists ? 8 : 0).widen(values);
  float amax = amax_of(values);
  amax = max_keeping_nan(amax, __shfl_xor_sync(ALL_LANES, amax, 1));
  amax = max_keeping_nan(amax, __shfl_xor_sync(ALL_LANES, amax, 2));

  // The scale is rounded up, so that no value saturates. NaN becomes inf, whose exponent is e8m0's NaN.
  const u32 fitting = min(__float_as_uint(scale_for<E4M3>(amax, 0.f, amax)), EXPONENT_BITS);
  const u32 bits = (fitting + MANTISSA_BITS) & EXPONENT_BITS;
  const float reciprocal = 1.f / __uint_as_float(bits);
#pragma unroll
  for (float& value : values) value *= reciprocal;
  store_codes<true>(a.codes + first, exists ? 8 : 0, encode_eight_nearest<E4M3>(values));
  if (member == 0) a.x_exponents[place_of_exponent(a, row, group)] = exists ? bits >> 23 : 0;
  if (member == 0 && exists) a.x_scale[index] = __uint_as_float(bits);
}

// Its smallest number, 2^-127, is subnormal in float32.
inline bool is_in_e8m0(u32 bits) {
  return bits == 1u << 22 || (bits > 0 && bits < EXPONENT_BITS && !(bits & MANTISSA_BITS));
}

inline void convert_scales(const Arguments& a) {
  const u32 row = (blockIdx.x - a.x_blocks) * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  bool is_marked = false;
#pragma unroll 4
  for (u32 group = lane; group < a.padded_groups; group += 32) {
    const bool exists = row < a.n && group < a.groups;
    const u32 bits = exists ? __float_as_uint(a.scale[row * a.scale_row_stride + group * a.scale_column_stride]) : 0;
    is_marked |= exists && !is_in_e8m0(bits);
    a.exponents[place_of_exponent(a, row, group)] = bits >> 23;
  }
  is_marked = __any_sync(ALL_LANES, is_marked);
  if (lane == 0 && row < a.n) a.marks[row] = is_marked;
}

extern "C" __global__ void __launch_bounds__(THREADS) mxfp8_operands(const Arguments a) {
  wait_for_previous_kernel();
  if (blockIdx.x < a.x_blocks) quantize_x(a);
  else convert_scales(a);
}

// Quantizes x [rows, columns] to nearest, in groups of `width` consecutive values of a row. A team of threads keeps
// a group in registers between finding its amax and encoding it, so x is read once.
//
// Macros: DENSE, FP8   the types of x and of its codes
//         TEAM         threads per group: a power of two
//         VECTORS      how many vectors of eight each thread holds; TEAM x VECTORS x 8 >= width
//         STORED_SCALE each row's scale is given
//         ROUND_TRIP   the result is x dequantized again, in its own type, and no scale is written
//         ALIGNED      every group starts and ends on a whole vector
//         and those of activation.cuh, which then gives the values to quantize
#include "activation.cuh"
#include "team.cuh"

struct Arguments {
  const DENSE::Bits* x;
  u8* out;
  float* scale;
  i64 x_stride, columns, scale_row_stride, scale_group_stride;
  u32 groups, groups_per_row, width;
  float amax_min, amax_max;
};

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const Arguments a) {
  // The last rows come first. L2 may still hold them from the last kernel, and then holds the first for the product.
  const u32 group = (gridDim.x - 1 - blockIdx.x) * (THREADS / TEAM) + threadIdx.x / TEAM;
  const int member = threadIdx.x % TEAM;
  const i64 row = group / a.groups_per_row, group_in_row = group % a.groups_per_row;
  const i64 first_column = group_in_row * a.width;
  // Spare teams stay, with nothing to read, since the reduction needs every thread.
  const int length = group < a.groups ? min(i64(a.width), a.columns - first_column) : 0;
  const DENSE::Bits* x = a.x + row * a.x_stride + first_column;
  let_next_kernel_start();  // this one is short, and the product that follows takes as long to get ready
  wait_for_previous_kernel();

  DenseEight<DENSE> held[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const int offset = (v * TEAM + member) * 8;
    held[v] = load_activated<ALIGNED>(x + offset, a.columns, length - offset);
  }

  float values[8], amax = 0.f;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    held[v].widen(values);
    amax = max_keeping_nan(amax, amax_of(values));
  }

  float scale;
  if constexpr (STORED_SCALE) {
    scale = length > 0 ? a.scale[row * a.scale_row_stride] : 1.f;
  } else {
    amax = team_max(amax);
    scale = scale_for<FP8>(amax, a.amax_min, a.amax_max);
    if (!ROUND_TRIP && member == 0 && length > 0)
      a.scale[row * a.scale_row_stride + group_in_row * a.scale_group_stride] = scale;
  }

  const Divisor divisor(scale, amax);
  const i64 first = row * a.columns + first_column;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const int offset = (v * TEAM + member) * 8;
    held[v].widen(values);
    divisor.divide(values);
    const uint2 codes = encode_eight_nearest<FP8>(values);
    if constexpr (ROUND_TRIP) {
      decode_eight<FP8>(codes, values);
#pragma unroll
      for (float& value : values) value *= scale;
      store_dense<DENSE, ALIGNED>(reinterpret_cast<DENSE::Bits*>(a.out) + first + offset, length - offset, values);
    } else {
      store_codes<ALIGNED>(a.out + first + offset, length - offset, codes);
    }
  }
}

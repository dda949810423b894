// The first pass of a merge: grows each scale that would not cover its block, bit for bit as reference.grown_scale.
//
// Only a value that is already near the largest can outgrow its scale. So a block of threads first bounds how far the
// adapters can move the values of its tile, and then computes the update of just the values within that reach.
#include "lora.cuh"

constexpr int THREADS = 128, COLUMNS = THREADS * 8, ROWS = 32, ROWS_AHEAD = 8;
constexpr float SLACK = 1.01f;  // covers the rounding of the bounds and of the sums

// By Cauchy-Schwarz, an update is at most the norm of its row of ups times the norm of its column of downs.
inline float norm_from(float squares) { return sqrtf(squares + 1e-30f); }  // the addend covers squares that underflowed

inline float largest_down_norm(const Arguments& a, u32 column) {
  float squares[8] = {}, values[8];
  for (u32 index = 0; index < a.adapter_count; ++index) {
    const Adapter& adapter = a.adapters[index];
    const DENSE::Bits* down = adapter.down + column;
#pragma unroll 8
    for (int rank = 0; rank < adapter.rank; ++rank, down += a.columns) {
      DenseEight<DENSE>::load<ALIGNED>(down, count_from(a, column)).widen(values);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares[i] = fmaf(values[i], values[i], squares[i]);
    }
  }
  return norm_from(amax_of(squares));
}

inline void find_up_norms(float (&norms)[ROWS], const Arguments& a, u32 first_row) {
  static_assert(THREADS == 4 * ROWS);
  const i64 row = min(first_row + threadIdx.x / 4, a.rows - 1);
  float squares = 0.f;
  for (u32 index = 0; index < a.adapter_count; ++index) {
    const Adapter& adapter = a.adapters[index];
#pragma unroll 4
    for (int rank = threadIdx.x % 4; rank < adapter.rank; rank += 4) {
      const float up = DENSE::widen(adapter.up[row * adapter.rank + rank]) * adapter.strength;
      squares = fmaf(up, up, squares);
    }
  }
  squares += __shfl_xor_sync(ALL_LANES, squares, 1);
  squares += __shfl_xor_sync(ALL_LANES, squares, 2);
  if (threadIdx.x % 4 == 0) norms[threadIdx.x / 4] = norm_from(squares);
  __syncthreads();
}

// Codes without their signs sort as their magnitudes do, so only the largest has to be decoded.
inline float largest_magnitude(uint2 codes) {
  if (is_same<FP8, E4M3FNUZ> && (FP8::nonfinite_marks(codes.x) | FP8::nonfinite_marks(codes.y)) & SIGN_BITS)
    return not_a_number();
  const u32 first = codes.x & ~SIGN_BITS, second = codes.y & ~SIGN_BITS;
  const u32 halves = __vmaxu2(__vmaxu2(first, first << 8), __vmaxu2(second, second << 8));
  return decode_pair<FP8, 1>(max(halves, halves << 16)).y;
}

inline bool covers(float scale, float magnitude) {
  return magnitude <= scale * FP8::LARGEST && scale >= SMALLEST_SCALE;
}

inline void grow_for_value(const Arguments& a, u32 row, u32 column, float reach) {
  const i64 block = block_of(a, row, column);
  const float scale = a.scale[block];
  float value = decode_pair<FP8, 0>(a.codes[i64(row) * a.columns + column]).x * scale;
  if (covers(scale, (fabsf(value) + reach) * SLACK)) return;
  for (u32 index = 0; index < a.adapter_count; ++index) {
    const Adapter& adapter = a.adapters[index];
    float update = 0.f;
#pragma unroll 8
    for (int rank = 0; rank < adapter.rank; ++rank)
      update = add_product(update, DENSE::widen(adapter.up[i64(row) * adapter.rank + rank]),
                           DENSE::widen(adapter.down[i64(rank) * a.columns + column]));
    value += update * adapter.strength;
  }
  // Scales sort as their bits do, NaN last.
  if (!covers(scale, fabsf(value)))
    atomicMax(reinterpret_cast<int*>(a.new_scale + block),
              __float_as_int(scale_for<FP8>(fabsf(value), 0.f, fabsf(value))));
}

extern "C" __global__ void __launch_bounds__(THREADS, 8) grow_scales(const __grid_constant__ Arguments a) {
  __shared__ float up_norms[ROWS];
  const u32 tiles_per_row = (a.columns + COLUMNS - 1) / COLUMNS;
  const u32 first_row = blockIdx.x / tiles_per_row * ROWS, first_column = blockIdx.x % tiles_per_row * COLUMNS;
  const u32 column = first_column + threadIdx.x * 8;
  const auto codes_at = [&](u32 row, u32 column) { return a.codes + u64(min(row, a.rows - 1)) * a.columns + column; };
  wait_for_previous_kernel();
  for (int line = threadIdx.x; line < ROWS * 8; line += THREADS)
    prefetch_to_l2(codes_at(first_row + line / 8, min(first_column + line % 8 * 128, a.columns - 1)));
  const float down_norm = column < a.columns ? largest_down_norm(a, column) : 0.f;
  find_up_norms(up_norms, a, first_row);

  u32 suspect_rows = 0;  // a bit for each row in which one of this thread's eight values may outgrow its scale
#pragma unroll 1
  for (int start = 0; start < ROWS && column < a.columns; start += ROWS_AHEAD) {
#pragma unroll
    for (int r = start; r < start + ROWS_AHEAD; ++r) {
      const float scale = a.scale[block_of(a, min(first_row + (BLOCK_ROWS % ROWS ? r : 0), a.rows - 1), column)];
      const float largest =
          largest_magnitude(load_codes<ALIGNED>(codes_at(first_row + r, column), count_from(a, column)));
      const bool has_one_scale = ALIGNED || column / BLOCK_COLUMNS == (column + 7) / BLOCK_COLUMNS;
      suspect_rows |= u32(!has_one_scale || !covers(scale, fmaf(largest, scale, up_norms[r] * down_norm) * SLACK)) << r;
    }
  }

  // Eight lanes share each suspect, so that the warp waits for memory only once for it.
  const int lane = threadIdx.x % 32;
  while (__any_sync(ALL_LANES, suspect_rows)) {
    const u32 suspects_in_eight = __ballot_sync(ALL_LANES, suspect_rows) >> lane / 8 * 8 & 0xff;
    const int owner = lane / 8 * 8 + __ffs(suspects_in_eight) - 1;
    const int r = __ffs(__shfl_sync(ALL_LANES, suspect_rows, owner)) - 1;
    const float reach = __shfl_sync(ALL_LANES, down_norm, owner) * up_norms[r & ROWS - 1];
    const u32 own_column = column + (owner - lane) * 8 + lane % 8;
    if (suspects_in_eight && first_row + r < a.rows && own_column < a.columns)
      grow_for_value(a, first_row + r, own_column, reach);
    if (suspects_in_eight && lane == owner) suspect_rows &= suspect_rows - 1;
  }
}

// Stores a row's new key and value, and rounds their block if they complete it. Each thread block takes one row.
//
// Macros: those of kv_store.cuh
#include "kv_store.cuh"

struct Arguments : Store {
  const u16 *key, *value;
};

constexpr int THREADS = 256;
constexpr int LANES = HEAD / 8;  // These take one token together.

inline u16 mean_of_block(const u16* column) {
  float sums[BLOCK];
#pragma unroll
  for (int i = 0; i < BLOCK; ++i) sums[i] = DENSE::widen(column[i * HEAD]);
#pragma unroll
  for (int half = BLOCK / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i)
      if (i < half) sums[i] += sums[i + half];
  }
  return DENSE::narrow(is_finite(sums[0]) ? sums[0] / BLOCK : 0.f);
}

// `means` is null for values, which keep theirs.
inline void round_block(const u16* dense, const float* means, u8* codes, u16* scales) {
  const int column = threadIdx.x % LANES * 8;
#pragma unroll
  for (int turn = 0; turn < BLOCK * LANES / THREADS; ++turn) {
    const int token = (turn * THREADS + threadIdx.x) / LANES;
    float values[8];
    DenseEight<DENSE>::load<true>(dense + token * HEAD + column, 8).widen(values);
    if (means) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] -= means[column + i];
    }
    const float amax = max_over_lanes<LANES>(amax_of(values));
    const u16 scale = BF16::narrow(scale_for<FP8>(amax, 0.f, amax));
    Divisor(BF16::widen(scale), amax).divide(values);
    store_codes<true>(codes + token * HEAD + column, 8, encode_eight_nearest<FP8>(values));
    if (column == 0) scales[token] = scale;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) cache_append(const Arguments a) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int row = blockIdx.x, position = *a.position;
  const i64 start = dense_block(a, row, position / BLOCK) * BLOCK * HEAD;
  if (threadIdx.x < 2 * LANES) {
    const bool is_key = threadIdx.x < LANES;
    const int column = threadIdx.x % LANES * 8;
    const u16* source = (is_key ? a.key : a.value) + i64(row) * HEAD + column;
    u16* target = (is_key ? a.keys : a.values) + start + position % BLOCK * HEAD + column;
    *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(source);
  }
  if (!ROUNDED || position % BLOCK != BLOCK - 1) return;

  __shared__ float means[HEAD];
  const i64 block = rounded_block(a, row, position / BLOCK);
  __syncthreads();
  if (threadIdx.x < HEAD) {
    const u16 mean = mean_of_block(a.keys + start + threadIdx.x);
    a.means[block * HEAD + threadIdx.x] = mean;
    means[threadIdx.x] = DENSE::widen(mean);
  }
  __syncthreads();
  round_block(a.keys + start, means, a.key_codes + block * BLOCK * HEAD, a.key_scales + block * BLOCK);
  round_block(a.values + start, nullptr, a.value_codes + block * BLOCK * HEAD, a.value_scales + block * BLOCK);
}

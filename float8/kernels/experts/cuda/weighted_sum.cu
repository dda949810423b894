// out [tokens, columns] = the sum of each token's TOP_K rows of x, each times its weight. It is summed in float32 and
// in the order of the token's choices.
//
// Macros: DENSE, WEIGHTS   the types of x and of the weights
//         TOP_K
#include "vectors.cuh"

struct Arguments {
  const u16* x;
  const WEIGHTS::Bits* weights;
  const int* positions;  // each choice's row of x, or null if they lie in order
  u16* out;
  int tokens, columns;  // a multiple of eight
};

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS, 1) weighted_sum(const Arguments a) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, token = index / (a.columns / 8);
  const int column = index % (a.columns / 8) * 8;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= a.tokens) return;

  int rows[TOP_K];  // all at once, or each row's load would wait for the last one's
#pragma unroll
  for (int i = 0; i < TOP_K; ++i) rows[i] = token * TOP_K + i;
  if (a.positions) {
#pragma unroll
    for (int& row : rows) row = a.positions[row];
  }
  DenseEight<DENSE> held[TOP_K];
  float weights[TOP_K];
#pragma unroll
  for (int i = 0; i < TOP_K; ++i) {
    held[i] = DenseEight<DENSE>::load<true>(a.x + i64(rows[i]) * a.columns + column, 8);
    weights[i] = WEIGHTS::widen(a.weights[token * TOP_K + i]);
  }
  asm volatile("" ::: "memory");

  float sums[8] = {}, values[8];
#pragma unroll
  for (int i = 0; i < TOP_K; ++i) {
    held[i].widen(values);
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[j] += values[j] * weights[i];
  }
  store_dense<DENSE, true>(a.out + 8 * index, 8, sums);
}

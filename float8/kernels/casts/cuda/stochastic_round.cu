// Rounds `count` contiguous values stochastically. Value i is element `first_index + i` of its tensor.
//
// Macros: DENSE, FP8   the types of x and of the result
//         ALIGNED      x starts on a whole vector of eight, and `count` and `first_index` are multiples of eight
#include "stochastic.cuh"
#include "vectors.cuh"

struct Arguments {
  const DENSE::Bits* x;
  u8* codes;
  const u64* seed;
  i64 count, first_index;
};

constexpr int THREADS = 256, VECTORS = 4;

extern "C" __global__ void __launch_bounds__(THREADS) stochastic_round(const Arguments a) {
  const i64 start = (i64(blockIdx.x) * VECTORS * THREADS + threadIdx.x) * 8;
  wait_for_previous_kernel();
  const u64 seed = *a.seed;

  DenseEight<DENSE> held[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const i64 i = start + v * THREADS * 8;
    held[v] = DenseEight<DENSE>::load<ALIGNED>(a.x + i, a.count - i);
  }
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const i64 i = start + v * THREADS * 8;
    float values[8];
    held[v].widen(values);
    const uint4 random = random_for_eight<ALIGNED>(a.first_index + i, seed);
    store_codes<ALIGNED>(a.codes + i, a.count - i, encode_eight_stochastic<FP8>(values, random));
  }
}

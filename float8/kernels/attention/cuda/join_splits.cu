// Joins the splits of decode_attention.cu, in their order. Each thread block takes one query head of one sequence.
//
// Macros: DENSE, HEAD
#include "formats.cuh"
#include "splits.cuh"

struct Arguments {
  const float* partials;
  const i64* position;
  const u16* sinks;  // [query_heads], or null
  u16* out;
  int query_heads, splits, window;
};

extern "C" __global__ void __launch_bounds__(HEAD, 1) join_splits(const Arguments a) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const float* partials = a.partials + i64(blockIdx.x) * a.splits * PARTIAL;
  const float sink = a.sinks ? DENSE::widen(a.sinks[blockIdx.x % a.query_heads]) * LOG2_E : LOWEST_SCORE;
  const int count = Splits(*a.position, a.window, a.splits).count();

  float highest = fmaxf(sink, LOWEST_SCORE);
  for (int split = threadIdx.x % 32; split < count; split += 32)
    highest = fmaxf(highest, partials[split * PARTIAL + HIGHEST]);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, distance));

  // Without sinks, the lowest score takes all of a row that sees nothing.
  float total = exp2f(sink - highest), sum = 0.f;
#pragma unroll 8
  for (int split = 0; split < count; ++split) {
    const float* partial = partials + split * PARTIAL;
    const float fading = exp2f(partial[HIGHEST] - highest);
    total = fmaf(partial[TOTAL], fading, total);
    sum = fmaf(partial[threadIdx.x], fading, sum);
  }
  a.out[i64(blockIdx.x) * HEAD + threadIdx.x] = DENSE::narrow(sum / total);
}

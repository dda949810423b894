// out [rows, columns] = the activation of x [rows, columns], or of x [rows, 2 * columns] if it is gated.
//
// Macros: those of activation.cuh. `columns` is a multiple of eight.
#include "activation.cuh"

struct Arguments {
  const u16* x;
  uint4* out;
  i64 vectors;  // of eight results
  int columns;
};

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS) activate(const Arguments a) {
  const i64 vector = i64(blockIdx.x) * THREADS + threadIdx.x, row = vector / (a.columns / 8);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (vector >= a.vectors) return;
  const auto eight = load_activated<true>(a.x + 8 * vector + GATED * row * a.columns, a.columns, 8);
  a.out[vector] = {eight.words[0], eight.words[1], eight.words[2], eight.words[3]};
}

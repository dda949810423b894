// Quantizes each row of x [rows, columns] times a vector of factors. A team of threads keeps the products in registers
// between finding their amax and encoding them, so x is read once.
//
// Macros: DENSE    the type of x
//         VECTORS  how many vectors of eight each thread holds
//         PIECES   how often a row fills the team's registers. All pieces but the last are read twice
//         GROUPED  each expert has factors of its own
//         and those of gradient_casts.cuh and team.cuh
#include "gradient_casts.cuh"
#include "team.cuh"

struct Arguments {
  const DENSE::Bits* x;
  const float* factors;
  const int* offsets;
  u8* codes;
  float* scale;
  int rows, columns, experts;
};

// Rows past the last offset count as the last expert's.
inline int expert_of(const Arguments& a, int row) {
  int low = 0, high = a.experts - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (a.offsets[middle] <= row) low = middle + 1;
    else high = middle;
  }
  return low;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_scaled_rows(const Arguments a) {
  const int row = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM, member = threadIdx.x % TEAM;
  // Spare teams stay, with nothing to read, since the reduction needs every thread.
  const int length = row < a.rows ? a.columns : 0;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const DENSE::Bits* x = a.x + i64(row) * a.columns;
  const float* factors = a.factors + (GROUPED ? i64(expert_of(a, row)) * a.columns : 0);

  float held[VECTORS][8];
  const auto column_of = [&](int piece, int v) { return ((piece * VECTORS + v) * TEAM + member) * 8; };
  const auto load = [&](int piece) {
    DenseEight<DENSE> loaded[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      loaded[v] = DenseEight<DENSE>::load<ALIGNED>(x + column_of(piece, v), length - column_of(piece, v));
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      float own_factors[8];
      load_factors(factors + column_of(piece, v), length - column_of(piece, v), own_factors);
      loaded[v].widen(held[v]);
      multiply(held[v], own_factors);
    }
  };

  float amax = 0.f;
#pragma unroll 1
  for (int piece = 0; piece < PIECES; ++piece) {
    load(piece);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) amax = max_keeping_nan(amax, amax_of(held[v]));
  }
  const Fit fit = Fit::to(team_max(amax));
  if (member == 0 && length > 0) a.scale[row] = fit.scale;

  const Divisor divisor = fit.divisor();
  u8* codes = a.codes + i64(row) * a.columns;
#pragma unroll 1
  for (int piece = PIECES - 1; piece >= 0; --piece) {
    if (piece < PIECES - 1) load(piece);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      store_codes<ALIGNED>(codes + column_of(piece, v), length - column_of(piece, v), encode(held[v], divisor));
  }
}

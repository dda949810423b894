// A few rows of x times an fp8 weight, which goes from memory to registers and is never stored in a wider form.
//
// Each lane sums its own columns in float32, in an order that depends on neither m nor the number of threads.
#include <stdlib.h>

#include "formats.h"
#include "parallel.h"
#include "scales.h"

struct Arguments {
  const void* x;
  const u8* qdata;
  const void* bias;
  void* out;
  Grid grid;  // a row has one block, or its blocks are a multiple of STEP wide
  i64 row_stride, m, n, k;
  DType x_type, dense, fp8;
};

// A panel is STEP rows of the weight, and gives a step of each row of the result. It meets GROUP rows of x at a time.
constexpr int GROUP = 4;
using Results = float[GROUP][STEP];

INLINE float sum_of_lanes(Floats lanes) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  store(parts, lanes);
  for (int i = 1; i < LANES / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// `x` holds the M rows of a group, interleaved step by step.
template <class Fp8, int M>
static void multiply_panel(const Arguments& a, const Values* x, i64 first_row, Results& results) {
  constexpr int ROWS = M <= 2 || LANES == 16 ? 4 : 2;  // as many as the registers have sums for
  for (i64 tile = 0; tile < STEP && first_row + tile < a.n; tile += ROWS) {
    const u8* codes[ROWS];
    const float* scales[ROWS];
    for (int r = 0; r < ROWS; ++r) {
      const i64 row = smaller(first_row + tile + r, a.n - 1);
      codes[r] = a.qdata + row * a.row_stride, scales[r] = a.grid.of_row(row);
    }
    // The processor's own prefetcher starts over at every row, and rows are short. A stray prefetch cannot fault.
    const u8* next_tile = codes[0] + ROWS * a.row_stride;
    const Values* step = x;
    Floats totals[ROWS][M] = {};
    for (i64 start = 0, block = 0; start < a.k; start += a.grid.block_columns, block += a.grid.column_stride) {
      Floats sums[ROWS][M] = {};
      const i64 end = smaller(start + a.grid.block_columns, a.k);
      for_each_step(start, end, [&](i64 column, int count) __attribute__((always_inline)) {
        for (int line = 0; line < ROWS * STEP; line += 64) __builtin_prefetch(next_tile + column * ROWS + line);
        for (int r = 0; r < ROWS; ++r) {
          const Values weights = decode<Fp8>(codes[r] + column, count);
          for (int i = 0; i < M; ++i) {
            sums[r][i] += weights.low * step[i].low;
            sums[r][i] += weights.high * step[i].high;
          }
        }
        step += M;
      });
      for (int r = 0; r < ROWS; ++r)
        for (int i = 0; i < M; ++i) totals[r][i] += sums[r][i] * (scales[r][block] * DECODED_UNIT<Fp8>);
    }
    for (int r = 0; r < ROWS; ++r)
      for (int i = 0; i < M; ++i) results[i][tile + r] = sum_of_lanes(totals[r][i]);
  }
}

template <class Dense>
static void interleave(const Arguments& a, Values* to) {
  const auto* x = static_cast<const typename Dense::Element*>(a.x);
  for (i64 first = 0; first < a.m; first += GROUP)
    for (i64 column = 0; column < a.k; column += STEP)
      for (i64 row = first; row < smaller(first + GROUP, a.m); ++row)
        *to++ = Dense::read(x + row * a.k + column, smaller<i64>(STEP, a.k - column));
}

template <class Dense>
static void write_step(const Arguments& a, const float* sums, i64 row, i64 column) {
  using Element = typename Dense::Element;
  const int count = smaller<i64>(STEP, a.n - column);
  Values values = FP32::read(sums, STEP);
  if (a.bias) {
    const Values bias = Dense::read(static_cast<const Element*>(a.bias) + column, count);
    values.low += bias.low, values.high += bias.high;
  }
  Dense::write(static_cast<Element*>(a.out) + row * a.n + column, values, count);
}

KERNEL run(Pool* pool, const Arguments& a) {
  const i64 steps = count_blocks(a.k, STEP);
  void* memory;
  if (posix_memalign(&memory, 64, a.m * steps * sizeof(Values))) return OUT_OF_MEMORY;
  Values* x = static_cast<Values*>(memory);
  with_dense(a.x_type, [&](auto dense) { interleave<decltype(dense)>(a, x); });

  void (*multiply[GROUP])(const Arguments&, const Values*, i64, Results&);
  with_fp8(a.fp8, [&](auto fp8) {
    using Fp8 = decltype(fp8);
    multiply[0] = multiply_panel<Fp8, 1>, multiply[1] = multiply_panel<Fp8, 2>;
    multiply[2] = multiply_panel<Fp8, 3>, multiply[3] = multiply_panel<Fp8, 4>;
  });
  void (*write)(const Arguments&, const float*, i64, i64);
  with_dense(a.dense, [&](auto dense) { write = write_step<decltype(dense)>; });

  const Status status = parallel(pool, count_blocks(a.n, STEP), STEP * a.k, [&](i64 begin, i64 end) {
    Results results = {};
    for (i64 panel = begin; panel < end; ++panel) {
      for (i64 first = 0; first < a.m; first += GROUP) {
        const i64 rows = smaller<i64>(GROUP, a.m - first);
        multiply[rows - 1](a, x + first * steps, panel * STEP, results);
        for (i64 i = 0; i < rows; ++i) write(a, results[i], first + i, panel * STEP);
      }
    }
  });
  free(memory);
  return status;
}

// The forms in which the bfloat16 products take x and the weight, and from which they write their result.
//
// They compute the result's transpose: a vector runs over LANES rows of x, and meets one row of the weight. So only x
// and the result are transposed, which are small where speed is hardest to get.
#pragma once
#include "formats.h"
#include "scales.h"

struct Arguments {
  const u16* x;
  const float* x_scales;  // one for each row, or null
  const u8* qdata;
  const u16* bias;
  u16* out;
  Grid grid;  // if the scale changes along k, blocks are a multiple of STEP long in the direction that is contiguous
  i64 row_stride, column_stride, m, n, k, threads;
  DType fp8;

  bool has_block_scales() const { return grid.block_columns < k; }
  bool is_transposed() const { return column_stride != 1; }
};

// The weight is widened CHUNK columns at a time. A strip is STEP of its rows.
constexpr int CHUNK = 512, CHUNK_STEPS = CHUNK / STEP;

using XTile = Words[LANES];                 // a step of LANES rows of x. Each vector holds one pair of columns
using XChunk = XTile[CHUNK_STEPS];          // a chunk of the same rows
using WidenedRow = Words[CHUNK_STEPS + 1];  // the spare vector spreads a column over the cache's sets
using Sums = Floats[STEP];                  // of a strip and LANES rows of x

template <class Vector>
INLINE void transpose(Vector (&rows)[LANES]) {
  const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + LANES / 2;
  const auto pick = [](Vector a, Words lanes, Vector b) {
    return (Vector)_mm512_permutex2var_epi32((__m512i)a, (__m512i)lanes, (__m512i)b);
  };
#pragma GCC unroll 4
  for (int shuffles = 0; shuffles < 4; ++shuffles) {  // each rotates the 8 bits of a word's index by one
    Vector next[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; ++i) {
      next[2 * i] = pick(rows[i], low, rows[i + LANES / 2]);
      next[2 * i + 1] = pick(rows[i], high, rows[i + LANES / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) rows[i] = next[i];
  }
}

// What lies past x's ends becomes zeros.
static void pack_x(const Arguments& a, i64 first_row, i64 start, XTile* to) {
  for_each_step(start, smaller(start + CHUNK, a.k), [&](i64 column, int count) __attribute__((always_inline)) {
    Words rows[LANES];
    for (int i = 0; i < LANES; ++i)
      rows[i] = first_row + i < a.m ? load<Words>(a.x + (first_row + i) * a.k + column, count) : Words{};
    transpose(rows);
    memcpy(to++, rows, sizeof rows);
  });
}

// Scales the sums of a strip, adds the bias and rounds. `sums` has those of each LANES rows of x in turn.
static void write_strip(const Arguments& a, const Sums* sums, i64 first_column) {
  const int count = smaller<i64>(STEP, a.n - first_column);
  float scales[STEP] = {}, biases[STEP] = {};
  for (int j = 0; j < count; ++j) scales[j] = a.has_block_scales() ? 1 : *a.grid.of_row(first_column + j);
  if (a.bias) FP32::write(biases, BF16::read(a.bias + first_column, count), STEP);
  for (i64 first_row = 0; first_row < a.m; first_row += LANES, ++sums) {
    const int rows = smaller<i64>(LANES, a.m - first_row);
    const Floats x_scales = a.x_scales ? FP32::read(a.x_scales + first_row, rows).low : broadcast(1);
    const auto rounded = [&](int j) { return (Words)BF16::round((*sums)[j] * x_scales * scales[j] + biases[j]); };
    Words pairs[LANES];
    for (int pair = 0; pair < LANES; ++pair) pairs[pair] = rounded(2 * pair) | rounded(2 * pair + 1) << 16;
    transpose(pairs);
    for (int i = 0; i < rows; ++i) store(a.out + (first_row + i) * a.n + first_column, pairs[i], count);
  }
}

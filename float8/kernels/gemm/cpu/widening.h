// Turns a piece of the fp8 weight into rows of bfloat16, whichever way it is stored.
#pragma once
#include "bf16_instructions.h"
#include "gemm_operands.h"
#include "prefetcher.h"

// The codes as bfloat16, which holds every one exactly.
template <class Fp8>
class ExactWidener {
 public:
  ExactWidener() {
    u8 magnitudes[STEP];
    for (int i = 0; i < STEP; ++i) magnitudes[i] = (i - EDGE) & 0x7F;
    const Values values = decode<Fp8>(magnitudes, STEP);
    addends = to_bfloat16({values.low * DECODED_UNIT<Fp8>, values.high * DECODED_UNIT<Fp8>}) -
              moved(widen(load<Codes>(magnitudes)));
  }

  __attribute__((always_inline)) Shorts operator()(const u8* from, int count, const float*) const {
    const Shorts codes = widen(load<Codes>(from, count));
    const __m512i index = _mm512_min_epu16((__m512i)((codes + EDGE) & 0x7F), _mm512_set1_epi16(2 * EDGE));
    const Shorts bits = moved(codes) + (Shorts)_mm512_permutexvar_epi16(index, (__m512i)addends);
    return Fp8::NAN_CODE == 0x80 ? bits | (Shorts)(codes == 0xFF80) : bits;
  }

 private:
  // With its bits moved into place, a normal code lacks only the difference of the exponents' biases. The EDGE largest
  // and smallest magnitudes, among which are NaN, inf and the subnormals, each have an addend of their own.
  static constexpr u16 EDGE = 8, SHIFT = 7 - Fp8::MANTISSA_BITS, KEPT = 0x8000 | 0x7F << SHIFT;
  INLINE Shorts moved(Shorts codes) { return codes << SHIFT & KEPT; }
  Shorts addends;
};

// The codes times their scale, rounded to bfloat16.
template <class Fp8>
struct ScalingWidener {
  __attribute__((always_inline)) Shorts operator()(const u8* from, int count, const float* scale) const {
    const Values values = decode<Fp8>(from, count);
    const float factor = *scale * DECODED_UNIT<Fp8>;
    return to_bfloat16({values.low * factor, values.high * factor});
  }
};

// Rows of the weight, and at most CHUNK of their columns.
struct Piece {
  i64 first_row, rows, start, columns;
};

// Where the scales are, for `count` positions that lie `spacing` apart and meet the start of each later block.
INLINE void find_scales(i64* offsets, i64 first, i64 count, i64 spacing, i64 block, i64 stride) {
  i64 offset = first / block * stride, within = first % block;
  for (i64 i = 0; i < count; ++i) {
    offsets[i] = offset;
    if ((within += spacing) >= block) offset += stride, within = 0;
  }
}

constexpr int MOST_PIECE_ROWS = 128;

// Both functions below tick this often for each step of a whole strip.
constexpr int WIDENING_TICKS = STEP / LANES;

template <class Widener>
static void widen_rows(const Arguments& a, Piece piece, WidenedRow* to, Prefetcher& shared) {
  const Widener widener;
  Prefetcher next = shared;  // a copy stays in registers
  i64 of_row[MOST_PIECE_ROWS], of_step[CHUNK_STEPS];
  find_scales(of_row, piece.first_row, piece.rows, 1, a.grid.block_rows, a.grid.row_stride);
  find_scales(of_step, piece.start, CHUNK_STEPS, STEP, a.grid.block_columns, a.grid.column_stride);
  for (i64 row = 0; row < piece.rows; ++row) {
    const u8* codes = a.qdata + (piece.first_row + row) * a.row_stride + piece.start;
    const float* scales = a.grid.scales + of_row[row];
    i64 step = 0;
    for_each_step(0, piece.columns, [&](i64 column, int count) __attribute__((always_inline)) {
      if (step % LANES == 0) next.tick();
      to[row][step] = (Words)widener(codes + column, count, scales + of_step[step]);
      ++step;
    });
  }
  shared = next;
}

template <class Widener>
static void widen_columns(const Arguments& a, Piece piece, WidenedRow* to, Prefetcher& shared) {
  const Widener widener;
  Prefetcher next = shared;
  i64 of_strip[MOST_PIECE_ROWS / STEP], of_column[CHUNK];
  find_scales(of_strip, piece.first_row, count_blocks(piece.rows, STEP), STEP, a.grid.block_rows, a.grid.row_stride);
  find_scales(of_column, piece.start, piece.columns, 1, a.grid.block_columns, a.grid.column_stride);
  const u8* corner = a.qdata + piece.start * a.column_stride + piece.first_row;
  for (i64 step = 0; step * STEP < piece.columns; ++step)
    for_each_step(0, piece.rows, [&](i64 row, int count) __attribute__((always_inline)) {
      const float* scales = a.grid.scales + of_strip[row / STEP];
      const auto read = [&](i64 column) __attribute__((always_inline)) {
        if (column >= piece.columns) return __m512i{};
        return (__m512i)widener(corner + column * a.column_stride + row, count, scales + of_column[column]);
      };
      Words pairs[2][LANES];
      for (int pair = 0; pair < LANES; ++pair) {
        const __m512i even = read(step * STEP + 2 * pair), odd = read(step * STEP + 2 * pair + 1);
        pairs[0][pair] = (Words)_mm512_unpacklo_epi16(even, odd);
        pairs[1][pair] = (Words)_mm512_unpackhi_epi16(even, odd);
      }
      for (int half = 0; half < 2; ++half) {  // each has four of every eight rows
        next.tick();
        transpose(pairs[half]);
        for (int i = 0; i < LANES; ++i) to[row + i / 4 * 8 + half * 4 + i % 4][step] = pairs[half][i];
      }
    });
  shared = next;
}

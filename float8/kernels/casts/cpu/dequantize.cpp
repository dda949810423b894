// Dequantizes a piece of a matrix, bit for bit as reference.py does.
#include "formats.h"
#include "parallel.h"
#include "scales.h"

struct Arguments {
  const u8* qdata;  // of the whole matrix
  void* out;        // the piece, contiguous
  Grid grid;
  i64 row_stride, first_row, first_column, rows, columns;
  DType dense, fp8;
};

template <class Dense, class Fp8>
static void dequantize_row(const Arguments& a, i64 row) {
  const u8* codes = a.qdata + (a.first_row + row) * a.row_stride + a.first_column;
  auto* out = static_cast<typename Dense::Element*>(a.out) + row * a.columns;
  ScalesOfRow scales(a.grid, a.first_row + row, a.first_column);
  for_each_step(0, a.columns, [&](i64 column, int count) __attribute__((always_inline)) {
    constexpr float UNIT = DECODED_UNIT<Fp8>;
    const Values values = decode<Fp8>(codes + column, count), scale = scales.next(count);
    Dense::write(out + column, {values.low * UNIT * scale.low, values.high * UNIT * scale.high}, count);
  });
}

KERNEL run(Pool* pool, const Arguments& a) {
  void (*convert)(const Arguments&, i64);
  with_dense(a.dense, [&](auto dense) {
    with_fp8(a.fp8, [&](auto fp8) { convert = dequantize_row<decltype(dense), decltype(fp8)>; });
  });
  return parallel(pool, a.rows, a.columns, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) convert(a, row);
  });
}

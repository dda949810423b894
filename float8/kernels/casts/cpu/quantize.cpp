// Quantizes a matrix, rounding to nearest, bit for bit as reference.py does.
#include "formats.h"
#include "parallel.h"
#include "scales.h"

struct Arguments {
  const void* x;
  u8* qdata;
  Grid grid;  // unless the scales are stored ones, it is contiguous and holds zeros
  i64 row_stride, rows, columns, has_stored_scales;
  DType dense, fp8;
  double amax_min, amax_max;
};

// Until a block has its scale, its place in the grid holds the bits of its amax. They order as integers, NaN on top.
typedef int32_t __attribute__((may_alias)) AmaxBits;

template <class Dense>
static void raise_amax(const Arguments& a, i64 row) {
  const auto* x = static_cast<const typename Dense::Element*>(a.x) + row * a.row_stride;
  AmaxBits* amax = reinterpret_cast<AmaxBits*>(a.grid.of_row(row));
  for (i64 start = 0; start < a.columns; start += a.grid.block_columns, ++amax) {
    Ints lanes = {};
    const i64 end = smaller(start + a.grid.block_columns, a.columns);
    for_each_step(start, end, [&](i64 column, int count) __attribute__((always_inline)) {
      const Values values = Dense::read(x + column, count);
      lanes = larger(lanes, larger(magnitude_bits(values.low), magnitude_bits(values.high)));
    });
    int32_t found = 0, known = __atomic_load_n(amax, __ATOMIC_RELAXED);
    for (int lane = 0; lane < LANES; ++lane) found = larger<int32_t>(found, lanes[lane]);
    while (found > known && !__atomic_compare_exchange_n(amax, &known, found, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      continue;  // another thread has a row of the same block
  }
}

static void turn_amax_into_scales(const Arguments& a, i64 row, float largest) {
  float* scale = a.grid.of_row(row);
  for (i64 start = 0; start < a.columns; start += a.grid.block_columns, ++scale) {
    const float bounded = smaller(larger(*scale, float(a.amax_min)), float(a.amax_max));
    *scale = __builtin_isfinite(*scale) ? larger(bounded / largest, power_of_two(-126)) : __builtin_nanf("");
  }
}

template <class Fp8>
INLINE Ints encode(Floats values, Floats scale) {
  const Floats scaled = magnitude_bits(values) == INF_BITS ? broadcast(__builtin_nanf("")) : values / scale;
  return signed_codes<Fp8>(scaled, round_magnitude<Fp8::MANTISSA_BITS, Fp8::BIAS>(saturated_bits<Fp8>(scaled)));
}

template <class Dense, class Fp8>
static void encode_row(const Arguments& a, i64 row) {
  const auto* x = static_cast<const typename Dense::Element*>(a.x) + row * a.row_stride;
  u8* codes = a.qdata + row * a.columns;
  ScalesOfRow scales(a.grid, row, 0);
  for_each_step(0, a.columns, [&](i64 column, int count) __attribute__((always_inline)) {
    const Values values = Dense::read(x + column, count), scale = scales.next(count);
    const Shorts encoded = narrow(encode<Fp8>(values.low, scale.low), encode<Fp8>(values.high, scale.high));
    store(codes + column, narrow(encoded), count);
  });
}

KERNEL run(Pool* pool, const Arguments& a) {
  void (*measure)(const Arguments&, i64), (*convert)(const Arguments&, i64);
  float largest;
  with_dense(a.dense, [&](auto dense) {
    measure = raise_amax<decltype(dense)>;
    with_fp8(a.fp8, [&](auto fp8) { convert = encode_row<decltype(dense), decltype(fp8)>, largest = fp8.LARGEST; });
  });

  // A block within a row is measured just before it is encoded, while it is in the cache. Taller ones take a pass.
  const bool fits_each_row = !a.has_stored_scales && a.grid.block_rows == 1;
  if (!a.has_stored_scales && !fits_each_row) {
    const Status status = parallel(pool, a.rows, a.columns, [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row) measure(a, row);
    });
    if (status != DONE) return status;
    for (i64 row = 0; row < a.rows; row += a.grid.block_rows) turn_amax_into_scales(a, row, largest);
  }
  return parallel(pool, a.rows, a.columns, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      if (fits_each_row) measure(a, row), turn_amax_into_scales(a, row, largest);
      convert(a, row);
    }
  });
}

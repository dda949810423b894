// The product of gemm.h, with the dot products of AVX512-BF16.
#include "gemm.h"

constexpr int ROW_VECTORS = sizeof(WidenedRow) / sizeof(Words);

// Kept out of line, since its caller's variables would push its addresses out of the registers.
template <int TILES>
__attribute__((noinline)) static void multiply_tiles(const Job& job, Prefetcher& prefetcher) {
  constexpr int SUMS = 16;  // enough to hide the instruction's latency
  constexpr int ROWS = SUMS / TILES, PASSES = STEP / ROWS;
  constexpr int ROW_PAIRS = ROW_VECTORS * LANES, TILE_PAIRS = CHUNK / 2;
  for (int first = 0; first < STEP; first += ROWS) {
    const auto kept = [&](int i) -> Floats& { return job.sums[i % TILES][first + i / TILES]; };
    Floats sums[SUMS];
#pragma GCC unroll 16
    for (int i = 0; i < SUMS; ++i) sums[i] = job.is_first ? Floats{} : kept(i);
    const u32* weights = reinterpret_cast<const u32*>(job.strip + first);
    const Words* x = reinterpret_cast<const Words*>(job.x);
    for (i64 step = 0; step < job.steps; ++step) {
      if (step % PASSES == 0) prefetcher.tick();
#pragma GCC unroll 2
      for (int pair = 0; pair < LANES; ++pair, ++weights, ++x)
#pragma GCC unroll 16
        for (int i = 0; i < SUMS; ++i)
          add_pair_products(sums[i], x[i % TILES * TILE_PAIRS], Words{} + weights[i / TILES * ROW_PAIRS]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < SUMS; ++i) kept(i) = sums[i];
  }
}

// Transposes both halves of STEP vectors that lie `stride` apart. A copy at each use would be slow to compile.
template <class Vector>
__attribute__((noinline)) static void transpose_halves(const Vector* from, i64 stride, Vector* to) {
  for (int half = 0; half < 2; ++half, to += LANES) {
    Vector rows[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i, from += stride) rows[i] = *from;
    transpose(rows);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) to[i] = rows[i];
  }
}

// A tile of at most ROWS rows would leave lanes idle, so here they run over the strip's rows. The sums are the same.
template <int ROWS>
__attribute__((noinline)) static void multiply_short_tile(const Job& job, Prefetcher& prefetcher) {
  if constexpr (ROWS > 1)
    if (job.x_rows < ROWS) return multiply_short_tile<ROWS - 1>(job, prefetcher);
  Floats kept[STEP] = {}, sums[2 * ROWS];
  if (!job.is_first) transpose_halves(*job.sums, 1, kept);
#pragma GCC unroll 32
  for (int i = 0; i < 2 * ROWS; ++i) sums[i] = kept[i % 2 * LANES + i / 2];
  for (i64 step = 0; step < job.steps; ++step) {
    prefetcher.tick();
    Words weights[STEP];
    transpose_halves(&job.strip[0][step], ROW_VECTORS, weights);
    const u32* x = reinterpret_cast<const u32*>(job.x[0][step]);
#pragma GCC unroll 1
    for (int pair = 0; pair < LANES; ++pair, x += LANES)
#pragma GCC unroll 32
      for (int i = 0; i < 2 * ROWS; ++i) add_pair_products(sums[i], Words{} + x[i / 2], weights[i % 2 * LANES + pair]);
  }
#pragma GCC unroll 32
  for (int i = 0; i < 2 * ROWS; ++i) kept[i % 2 * LANES + i / 2] = sums[i];
  transpose_halves(kept, 1, *job.sums);
}

struct DotProducts {
  void multiply(Job job, Prefetcher& prefetcher) {
    constexpr int MOST_SHORT_ROWS = 12;  // beyond this, transposing the strip costs more than the idle lanes
    if (job.x_rows > LANES + MOST_SHORT_ROWS) return multiply_tiles<2>(job, prefetcher);
    if (job.x_rows > MOST_SHORT_ROWS) {
      multiply_tiles<1>(job, prefetcher);
      ++job.x, ++job.sums, job.x_rows -= LANES;
    }
    if (job.x_rows > 0) multiply_short_tile<MOST_SHORT_ROWS>(job, prefetcher);
  }
};

KERNEL run(Pool* pool, const Arguments& a) { return gemm<DotProducts>(pool, a); }

// bfloat16 x times an fp8 weight, which is widened piece by piece into a core's own caches.
//
// A sum runs along k in float32, in an order that depends on neither m nor the number of threads.
#pragma once
#include <stdlib.h>

#include "gemm_operands.h"
#include "parallel.h"
#include "widening.h"

// A task multiplies a band of x's rows by a panel of the weight's. Its sums and a chunk of the band share the L2 cache.
constexpr int MOST_BAND_ROWS = 512, MOST_PANEL_ROWS = 256;
constexpr i64 CACHED_BAND_BYTES = 1 << 20;  // so small a band stays there whole, and gains nothing from a tall panel

struct Scratch {
  WidenedRow widened[MOST_PIECE_ROWS];
  Sums sums[MOST_PANEL_ROWS / STEP * MOST_BAND_ROWS / LANES];
};

// What an engine multiplies in one call: a chunk of a strip, by one or two tiles of x. It ticks once a step.
struct Job {
  const WidenedRow* strip;
  const XChunk* x;
  Sums* sums;
  i64 x_rows, steps;
  bool is_first;  // then the sums start from zero
};

template <class Engine>
class Band {
 public:
  Band(const Arguments& a, XChunk* packed)
      : a(a), packed(packed), tiles(count_blocks(a.m, LANES)), chunks(count_blocks(a.k, CHUNK)) {
    with_fp8(a.fp8, [&](auto fp8) {
      using Exact = ExactWidener<decltype(fp8)>;
      using Scaling = ScalingWidener<decltype(fp8)>;
      if (a.is_transposed())
        widen_piece = a.has_block_scales() ? widen_columns<Scaling> : widen_columns<Exact>;
      else
        widen_piece = a.has_block_scales() ? widen_rows<Scaling> : widen_rows<Exact>;
    });
    const bool is_cached = tiles * chunks * i64(sizeof(XChunk)) <= CACHED_BAND_BYTES;
    const i64 panels = count_blocks(a.n, MOST_PANEL_ROWS * a.threads) * a.threads;  // as many for each thread
    panel_rows = is_cached && !a.is_transposed() ? STEP : count_blocks(a.n, panels * STEP) * STEP;
    // One strip stays in the L1 cache. But that of a transposed weight would use only half of each line that it reads.
    piece_rows = smaller<i64>(panel_rows, a.is_transposed() ? MOST_PIECE_ROWS : STEP);
  }

  Status multiply(Pool* pool) const {
    const Status status = parallel(pool, chunks * tiles, LANES * CHUNK, [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; ++i) pack_x(a, i % tiles * LANES, i / tiles * CHUNK, packed[i]);
    });
    if (status != DONE) return status;
    return parallel(pool, count_blocks(a.n, panel_rows), panel_rows * a.k, [&](i64 begin, i64 end) {
      static thread_local Scratch scratch;  // too large for a stack, and fresh pages cost more than a small product
      Engine engine;
      for (i64 panel = begin; panel < end; ++panel) multiply_panel(engine, panel * panel_rows, scratch);
    });
  }

 private:
  void multiply_panel(Engine& engine, i64 first_row, Scratch& scratch) const {
    const i64 end_row = smaller(first_row + panel_rows, a.n);
    const auto sums_of = [&](i64 row) { return scratch.sums + (row - first_row) / STEP * tiles; };
    for (i64 start = 0; start < a.k; start += CHUNK)
      for (i64 row = first_row; row < end_row; row += piece_rows) {
        const Piece next = row + piece_rows < end_row ? piece_at(row + piece_rows, end_row, start)
                           : start + CHUNK < a.k      ? piece_at(first_row, end_row, start + CHUNK)
                                                      : piece_at(end_row, a.n, 0);
        multiply_piece(engine, piece_at(row, end_row, start), next, scratch.widened, sums_of(row));
      }
    for (i64 row = first_row; row < end_row; row += STEP) write_strip(a, sums_of(row), row);
  }

  void multiply_piece(Engine& engine, Piece piece, Piece next, WidenedRow* widened, Sums* sums) const {
    const i64 strips = count_blocks(piece.rows, STEP), steps = count_blocks(piece.columns, STEP);
    const XChunk* x = packed + piece.start / CHUNK * tiles;
    Prefetcher prefetcher = prefetcher_of(next, strips * steps * (WIDENING_TICKS + count_blocks(tiles, 2)));
    widen_piece(a, piece, widened, prefetcher);
    for (i64 tile = 0; tile < tiles; tile += 2)
      for (i64 strip = 0; strip < strips; ++strip) {
        const i64 x_rows = smaller<i64>(2 * LANES, a.m - tile * LANES);
        const Job job = {widened + strip * STEP, x + tile, sums + strip * tiles + tile, x_rows, steps, !piece.start};
        engine.multiply(job, prefetcher);
      }
  }

  Piece piece_at(i64 row, i64 end_row, i64 start) const {
    return {row, smaller(piece_rows, end_row - row), start, smaller<i64>(CHUNK, a.k - start)};
  }

  Prefetcher prefetcher_of(Piece piece, i64 ticks) const {
    const u8* corner = a.qdata + piece.first_row * a.row_stride + piece.start * a.column_stride;
    if (a.is_transposed()) return {corner, piece.columns, piece.rows, a.column_stride, ticks};
    return {corner, piece.rows, piece.columns, a.row_stride, ticks};
  }

  const Arguments& a;
  XChunk* packed;  // [chunks][tiles]
  i64 tiles, chunks, panel_rows, piece_rows;
  void (*widen_piece)(const Arguments&, Piece, WidenedRow*, Prefetcher&);
};

template <class Engine>
static Status gemm(Pool* pool, const Arguments& a) {
  const i64 band_rows = count_blocks(a.m, count_blocks(a.m, MOST_BAND_ROWS) * STEP) * STEP;
  void* packed;
  if (posix_memalign(&packed, 64, band_rows / LANES * count_blocks(a.k, CHUNK) * sizeof(XChunk))) return OUT_OF_MEMORY;
  Status status = DONE;
  for (i64 first = 0; first < a.m && status == DONE; first += band_rows) {
    Arguments band = a;
    band.x += first * a.k, band.out += first * a.n, band.m = smaller(band_rows, a.m - first);
    if (a.x_scales) band.x_scales += first;
    status = Band<Engine>(band, static_cast<XChunk*>(packed)).multiply(pool);
  }
  free(packed);
  return status;
}

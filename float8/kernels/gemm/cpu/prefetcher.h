// Brings a piece of a matrix into the L2 cache, evenly over the work that comes before its use.
//
// The processor's own prefetcher starts over at each row, and a burst of requests would stall the loads behind it.
#pragma once
#include "vectors.h"

class Prefetcher {
 public:
  // The requests are spread over `ticks` calls of `tick`. Further calls do nothing.
  Prefetcher(const void* corner, i64 rows, i64 row_bytes, i64 row_stride, i64 ticks)
      : row(static_cast<const u8*>(corner)),
        row_bytes(row_bytes),
        row_stride(row_stride),
        lines(rows * count_blocks(row_bytes, LINE_BYTES)),
        ticks(ticks),
        ticks_left(ticks) {}

  __attribute__((always_inline)) void tick() {
    if (--ticks_left < 0) return;
    for (credit += lines; credit >= ticks; credit -= ticks) {
      __builtin_prefetch(row + offset, 0, 2);
      if ((offset += LINE_BYTES) >= row_bytes) row += row_stride, offset = 0;
    }
  }

 private:
  static constexpr int LINE_BYTES = 64;
  const u8* row;
  i64 row_bytes, row_stride, lines, ticks, ticks_left, offset = 0, credit = 0;
};

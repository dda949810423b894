// How the copy engine feeds a ring of stages in shared memory. Both of Hopper's products work this way.
#pragma once
#include "hopper.cuh"

constexpr int STEP = 128;  // of k: what one stage holds
constexpr int BOX_BYTES = 128;  // of each row, in one copy

// The copy engine is slow to fill rows that do not exist, so an operand's last tile has a shorter box.
struct Operand {
  TensorMap whole, last;

  void prefetch() const { whole.prefetch(), last.prefetch(); }
};

// One tile's rows of an operand, as far as they exist. Of a shared operand, each block loads half for both.
template <int ROWS, bool IS_SHARED = false>
struct Rows {
  static constexpr int BOX_ROWS = ROWS >> IS_SHARED;
  const TensorMap* map;
  int first, offset, bytes;
  bool exists;

  Rows(const Operand& operand, int tile_start, int size, u32 rank = 0) {
    first = tile_start + IS_SHARED * rank * BOX_ROWS, offset = (first - tile_start) * BOX_BYTES;
    map = size - first < BOX_ROWS ? &operand.last : &operand.whole, exists = first < size;
    bytes = max(0, min(size - tile_start, ROWS)) * BOX_BYTES;
  }

  // Memory would idle while the previous kernel ends. Longer runs hold up the loads that queue behind them.
  void prefetch_start(int first_box, int end_box) const {
#pragma unroll 1
    for (int box = first_box; exists && box < min(end_box, first_box + 4); ++box)
      map->prefetch_box(first, box * BOX_BYTES);
  }

  void load(u8* stage, int box, Barrier& filled, bool is_read_once = false) const {
    if (!exists) return;
    if constexpr (IS_SHARED) map->load_to_both_blocks(stage + offset, first, box * BOX_BYTES, filled);
    else if (is_read_once) map->load_once(stage, first, box * BOX_BYTES, filled);
    else map->load(stage, first, box * BOX_BYTES, filled);
  }
};

// A place in the ring.
template <int STAGES>
struct RingCursor {
  u32 stage = 0, parity = 0;

  void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

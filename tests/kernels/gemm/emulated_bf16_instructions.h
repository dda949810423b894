// Stands in for bf16_instructions.h, so that any processor with AVX-512 can run the rest of the bfloat16 products.
#pragma once
#include "formats.h"

INLINE Floats flushed(Floats values) {
  return magnitude_bits(values) < 1 << 23 ? (Floats)((Ints)values & ~MAGNITUDE_BITS) : values;
}

INLINE Shorts to_bfloat16(Values values) {
  return narrow(BF16::round(flushed(values.low)) & 0xFFFF, BF16::round(flushed(values.high)) & 0xFFFF);
}

INLINE void add_pair_products(Floats& sums, Words a, Words b) {
  sums = flushed(sums + flushed((Floats)(a & 0xFFFF0000)) * flushed((Floats)(b & 0xFFFF0000)));
  sums = flushed(sums + flushed((Floats)(a << 16)) * flushed((Floats)(b << 16)));
}

static thread_local Words tile_registers[8][LANES];

INLINE void configure_tiles() {}
INLINE void release_tiles() {}

template <int TILE>
static void zero_tile() {
  memset(tile_registers[TILE], 0, sizeof tile_registers[TILE]);
}

template <int TILE>
static void load_tile(const void* from, i64 row_bytes = VECTOR_BYTES) {
  for (int r = 0; r < LANES; ++r) tile_registers[TILE][r] = load<Words>(static_cast<const u8*>(from) + r * row_bytes);
}

template <int TILE>
static void stream_tile(const void* from, i64 row_bytes = VECTOR_BYTES) {
  load_tile<TILE>(from, row_bytes);
}

template <int TILE>
static void store_tile(void* to) {
  memcpy(to, tile_registers[TILE], sizeof tile_registers[TILE]);
}

template <int SUMS, int A, int B>
static void add_tile_product() {
  for (int r = 0; r < LANES; ++r) {
    Floats sums = (Floats)tile_registers[SUMS][r];
    for (int p = 0; p < LANES; ++p) add_pair_products(sums, Words{} + tile_registers[A][r][p], tile_registers[B][p]);
    tile_registers[SUMS][r] = (Words)sums;
  }
}

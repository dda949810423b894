// The instructions of AVX512-BF16 and AMX. They are in assembly, so that the compiler need not know them.
//
// All of them take subnormal numbers for zero, and give zero in place of one.
#pragma once
#include "vectors.h"

INLINE Shorts to_bfloat16(Values values) {
  Shorts rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(values.low), "v"(values.high));
  return rounded;
}

// Each word of `a` and `b` holds a pair of bfloat16.
INLINE void add_pair_products(Floats& sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

// Gives each of the thread's eight tile registers LANES rows of one vector.
INLINE void configure_tiles() {
  alignas(64) static constexpr struct {
    u8 palette, reserved[15];
    u16 row_bytes[16];
    u8 rows[16];
  } shapes = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int TILE>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(TILE));
}

template <int TILE>
INLINE void load_tile(const void* from, i64 row_bytes = VECTOR_BYTES) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(row_bytes), "i"(TILE) : "memory");
}

// The same, for data that should not displace what is in the L1 cache.
template <int TILE>
INLINE void stream_tile(const void* from, i64 row_bytes = VECTOR_BYTES) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(row_bytes), "i"(TILE) : "memory");
}

template <int TILE>
INLINE void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(i64(VECTOR_BYTES)), "i"(TILE) : "memory");
}

// Row r of SUMS gains the pair products of word p of A's row r with B's row p, for every p.
template <int SUMS, int A, int B>
INLINE void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(A), "i"(B));
}

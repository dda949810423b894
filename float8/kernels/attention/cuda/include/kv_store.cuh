// The KVStore of reference/kv_store.py. A "row" is one head of one sequence.
//
// Macros: DENSE, FP8   the types of the dense tokens and of the rounded ones
//         HEAD         the size of a key and of a value
//         ROUNDED      whether the store rounds its older blocks
#pragma once
#include "splits.cuh"
#include "vectors.cuh"

struct Store {
  u16 *keys, *values;
  u8 *key_codes, *value_codes;
  u16 *key_scales, *value_scales;  // bfloat16
  u16* means;
  const i64* position;  // of the newest token
  int blocks;           // each row's capacity
};

constexpr int RECENT_BLOCKS = 3;

// These two count blocks from the start of the tensors, through all rows.
inline i64 rounded_block(const Store& a, int row, int block) { return i64(row) * a.blocks + block % a.blocks; }

inline i64 dense_block(const Store& a, int row, int block) {
  if constexpr (!ROUNDED) return rounded_block(a, row, block);
  return i64(row) * (1 + RECENT_BLOCKS) + (block ? 1 + block % RECENT_BLOCKS : 0);
}

// How the visible tokens are split among thread blocks. Only the device knows how many there are.
#pragma once
#include "ptx.cuh"

constexpr int BLOCK = 32;  // tokens
constexpr int WARPS = 4;   // Each takes one block of tokens at a time.
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST_SCORE = -1e38f;  // It is finite, so that the difference of two is no NaN.
// A split's result for one query head is its weighted sum of values, its highest score, and the sum of its weights.
constexpr int HIGHEST = HEAD, TOTAL = HEAD + 1, PARTIAL = HEAD + 2;

struct Splits {
  int oldest, newest;  // tokens
  int first_block, end_block, blocks_each;

  Splits(i64 position, int window, int splits)
      : oldest(max(0, int(position) - window + 1)), newest(position), first_block(oldest / BLOCK),
        end_block(newest / BLOCK + 1), blocks_each(max(WARPS, (end_block - first_block + splits - 1) / splits)) {}

  int count() const { return (end_block - first_block + blocks_each - 1) / blocks_each; }
};

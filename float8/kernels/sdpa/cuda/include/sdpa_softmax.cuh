// What both of attention's kernels do around their products. A warp has 16 queries, and each lane holds parts of two:
// of every eight keys or channels, two neighbours. That is the layout of sums in mma.sync and in WGMMA alike.
//
// Macros, beside those of sdpa_tile.cuh: IS_CAUSAL, HAS_MASK
#pragma once
#include "sdpa_tile.cuh"

struct Arguments {
  Tokens query, out;
  const Tile* tiles;  // [batch, key_heads, tiles]
  const float* value_scales;  // [batch, key_heads, HEAD]
  const u32* mask;  // from pack_mask.cu
  int queries, keys, key_heads, mask_batch, mask_rows;
  int heads_at_a_time;
  float scale;  // from the rotated scores to exponents of two
};

// The queries of one head that a thread block takes.
template <int QUERIES>
struct Work {
  int head, first_query;

  // As many heads run together as L2 holds. Their last queries start first, since under causality they take longest.
  Work(const Arguments& a) {
    const u32 bands = (a.queries + QUERIES - 1) / QUERIES;
    const u32 first_head = blockIdx.x / bands / a.heads_at_a_time * a.heads_at_a_time;
    const u32 heads = min(a.heads_at_a_time, gridDim.x / bands - first_head), place = blockIdx.x - first_head * bands;
    head = first_head + place % heads, first_query = (bands - 1 - place / heads) * QUERIES;
  }

  i64 key_head(const Arguments& a) const { return head / (a.query.heads / a.key_heads); }
  const Tile* tiles(const Arguments& a) const { return a.tiles + key_head(a) * count_tiles(a.keys); }

  // How many tiles the block's first `queries` see.
  int tile_count(const Arguments& a, int queries = QUERIES) const {
    return count_tiles(IS_CAUSAL ? min(a.keys, first_query + queries) : a.keys);
  }
};

inline int warp_row() { return threadIdx.x / 32 * 16; }
inline int own_row(int half) { return warp_row() + threadIdx.x % 32 / 4 + 8 * half; }

// Rounds the warp's queries into its rows of `codes` and `scales`.
template <int QUERIES>
inline void round_queries(const Arguments& a, Work<QUERIES> work, u8* codes, float* scales) {
  constexpr int AT_A_TIME = 32 / TOKEN_LANES, PASSES = 16 / AT_A_TIME;
  const int first_row = warp_row() + threadIdx.x % 32 / TOKEN_LANES;
  Channels loaded[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const int query = work.first_query + first_row + pass * AT_A_TIME;
    loaded[pass] = Channels::load(a.query.of_head(work.head) + query * a.query.token_stride, query < a.queries);
  }
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    float values[16];
    loaded[pass].widen(values);
    const Scaling scaling(max_over_lanes<TOKEN_LANES>(rotate(values)), 127.f);
    store_token(values, scaling.multiplier, codes, first_row + pass * AT_A_TIME);
    if (threadIdx.x % TOKEN_LANES == 0) scales[first_row + pass * AT_A_TIME] = scaling.scale * a.scale;
  }
}

// What turns the integer scores of a lane's two queries into exponents of two.
struct ScoreScales {
  float of_half[2];
  bool has_finer_keys;  // the same for the whole warp

  ScoreScales(const Tile& tile, const float* query_scales) {
    has_finer_keys = __any_sync(ALL_LANES, tile.has_finer_keys);
#pragma unroll
    for (int half = 0; half < 2; ++half) of_half[half] = tile.key_scales[threadIdx.x % 4] * query_scales[own_row(half)];
  }
};

// Which of a tile's keys a lane's two queries see. Asking before the scores' product hides the wait for a mask.
struct Visibility {
  int first_query, first_key, keys;
  u32 masks[2];

  template <int QUERIES>
  Visibility(const Arguments& a, Work<QUERIES> work, int tile)
      : first_query(work.first_query), first_key(tile * TILE), keys(a.keys) {
    if constexpr (HAS_MASK) {
      const i64 batch = min(work.head / a.query.heads, a.mask_batch - 1);
      const u32* rows = a.mask + (batch * count_tiles(keys) + tile) * a.mask_rows * 4 + threadIdx.x % 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) masks[half] = rows[4 * min(first_query + own_row(half), a.mask_rows - 1)];
    }
  }

  int end_for(int row) const { return (IS_CAUSAL ? min(keys, first_query + row + 1) : keys) - first_key; }

  // The answer is the same for the whole warp.
  bool hides_keys() const {
    return HAS_MASK ? __any_sync(ALL_LANES, ~(masks[0] & masks[1])) : end_for(warp_row()) < TILE;
  }

  // Bit i tells whether the query sees the lane's key i.
  u32 seen(int half) const {
    if constexpr (HAS_MASK) return masks[half];
    const int end = max(0, end_for(own_row(half))), lane = threadIdx.x % 4;
    return end >= TILE ? ~0u : (1u << (end / 8 * 2 + min(max(end % 8 - 2 * lane, 0), 2))) - 1;
  }
};

using Scores = u32[TILE / 2];  // int32 sums
using Probabilities = u32[VALUE_ROW_BYTES / 8];  // the left operands of the values' product, four words for each step
constexpr u32 ONES = IS_FP8 ? 0x38383838u : 0x3c003c00u;

inline float exp2_approximately(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

inline u32 saturated_halves(float first, float second) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// A lane's two queries, with an online softmax over the tiles so far.
//
// Sums are kept in units of the latest tile's own highest probability, which is rounded as 256. So every tile uses the
// whole range of its format, and changing the unit costs no more than the usual rescaling does.
struct Softmax {
  static constexpr float INFINITE = 1.f / 0.f, LOWEST = -3e38f;
  // A unit stays within this of the total, in log2. Lower tiles are negligible, and the sums could overflow.
  static constexpr float DEEPEST = 56.f;
  static constexpr float HEADROOM = 8.f;  // log2 of what a tile's highest probability is rounded as

  float sums[HEAD / 2] = {};
  float totals[2] = {}, units[2] = {LOWEST, LOWEST};  // the last in log2

  // Moves a query on to a tile whose highest score in this lane is `top`. Returns the factor for the old sums.
  float change_unit(int half, float top, float scale) {
    // Rounded to nearest, the unit of huge scores could lie so far above their top that every probability is zero.
    float own = __fmaf_rd(top, scale, -HEADROOM);
    own = fmaxf(own, __shfl_xor_sync(ALL_LANES, own, 1));
    own = fmaxf(own, __shfl_xor_sync(ALL_LANES, own, 2));
    // A float's bits, read as an integer, are nearly its logarithm.
    const float deepest_step = fmaf(__float_as_int(totals[half]), power_of_two(-23), -127.f - DEEPEST);
    const float old = units[half];
    units[half] = fmaxf(own, __fadd_ru(old, fminf(deepest_step, 0.f)));
    return exp2_approximately(old - units[half]);
  }

  // Where a query's score for the lane's key lies.
  static int place(int half, int key) { return key / 2 * 4 + 2 * half + key % 2; }

  // Brings all of the lane's scores to the scale of the finest codes that a key can have.
  static void align(const Tile& tile, Scores& products, ScoreScales& scales) {
    const u32* shifts = reinterpret_cast<const u32*>(tile.key_shifts[threadIdx.x % 4]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales.of_half[half] *= power_of_two(-MOST_FINER_BITS);
#pragma unroll
      for (int key = 0; key < TILE / 4; ++key) products[place(half, key)] <<= shifts[key / 4] >> key % 4 * 8 & 31;
    }
  }

  // Gives hidden keys the lowest integer. So that this is far below all others, a tiny scale is traded for a shift.
  static void hide(int half, u32 seen, Scores& products, float& scale) {
    const int shift = max(0, 127 - 24 - (__float_as_int(scale) >> 23 & 255));
    scale = seen ? __int_as_float(__float_as_int(scale) + (shift << 23)) : INFINITE;
#pragma unroll
    for (int key = 0; key < TILE / 4; ++key) {
      u32& product = products[place(half, key)];
      product = seen >> key & 1 ? int(product) >> min(shift, 31) : 1u << 31;
    }
  }

  // Moves on to a tile, and gives the factors that bring the old sums to its unit.
  void enter(const Tile& tile, Scores& products, ScoreScales& scales, const Visibility& visibility,
             float (&factors)[2]) {
    if (scales.has_finer_keys) align(tile, products, scales);
    if (visibility.hides_keys()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) hide(half, visibility.seen(half), products, scales.of_half[half]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int top = products[place(half, 0)];  // Among integers, a Hopper finds the highest of three at once.
#pragma unroll
      for (int key = 1; key < TILE / 4; ++key) top = max(top, int(products[place(half, key)]));
      factors[half] = change_unit(half, top, scales.of_half[half]);
    }
  }

  // Turns the scores of the tile that was entered into probabilities.
  void weigh(const Scores& products, ScoreScales scales, Probabilities& probabilities) const {
    const auto of = [&](int i) {
      return exp2_approximately(fmaf(int(products[i]), scales.of_half[i / 2 % 2], -units[i / 2 % 2]));
    };
#pragma unroll
    for (int word = 0; word < VALUE_ROW_BYTES / 8; ++word) {
      const int i = IS_FP8 ? word / 2 * 8 + word % 2 * 2 : 2 * word;
      if constexpr (IS_FP8) probabilities[word] = encode_quad(of(i), of(i + 1), of(i + 4), of(i + 5));
      else probabilities[word] = saturated_halves(of(i), of(i + 1));
    }
  }

  // The tensor cores add up a tile's probabilities too, as their product with eight channels of ONES.
  void promote_totals(const float* product, const float (&factors)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) totals[half] = fmaf(totals[half], factors[half], product[2 * half]);
  }

  bool has_seen_a_key() const { return totals[0] + totals[1] != 0.f; }

  // Adds one tile's product to the float32 sums, from `first` on.
  template <int COUNT>
  void promote(int first, const float* product, const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[first + i] = fmaf(sums[first + i], factors[i / 2 % 2], product[i]);
  }

  template <int QUERIES>
  void store(const Arguments& a, Work<QUERIES> work) const {
    const int first_channel = threadIdx.x % 4 * 8;
    const float* value_scales = a.value_scales + work.key_head(a) * HEAD + first_channel;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Rounding down has kept a score finite that overflowed.
      const float share = is_finite(__fadd_ru(units[half], 1.f)) ? 1.f / totals[half] : not_a_number();
      const int query = work.first_query + own_row(half);
      u16* target = a.out.of_head(work.head) + query * a.out.token_stride + first_channel;
#pragma unroll
      for (int channel = 0; channel < HEAD; channel += 32) {
        float results[8];
        DenseEight<FP32>::load<true>(value_scales + channel, 8).widen(results);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          // The sums' own error must not take a mean beyond the largest value, where it could overflow.
          const float mean = sums[channel / 2 + i / 2 * 4 + 2 * half + i % 2] * share;
          const float bounded = min_keeping_nan(max_keeping_nan(mean, -E4M3::LARGEST), E4M3::LARGEST);
          results[i] = totals[half] == 0.f ? 0.f : bounded * results[i];
        }
        store_dense<DENSE, true>(target + channel, query < a.queries, results);
      }
    }
  }
};

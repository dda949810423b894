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
  float scale;  // from the rotated scores to exponents of two
};

// The queries of one head that a thread block takes.
template <int QUERIES>
struct Work {
  int head, first_query;

  // A head's last queries start first, since under causality they take longest.
  Work(const Arguments& a) {
    const int bands = (a.queries + QUERIES - 1) / QUERIES;
    head = blockIdx.x / bands, first_query = (bands - 1 - blockIdx.x % bands) * QUERIES;
  }

  i64 key_head(const Arguments& a) const { return head / (a.query.heads / a.key_heads); }
  const Tile* tiles(const Arguments& a) const { return a.tiles + key_head(a) * count_tiles(a.keys); }

  // How many tiles the block's first `queries` see.
  int tile_count(const Arguments& a, int queries = QUERIES) const {
    return count_tiles(IS_CAUSAL ? min(a.keys, first_query + queries) : a.keys);
  }
};

using Scores = u32[TILE / 2];  // int32 sums
using Probabilities = u32[VALUE_ROW_BYTES / 8];  // the left operands of the values' product, four words for each step

inline float exp2_approximately(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// A lane's two queries, with an online softmax over the tiles so far.
//
// Sums are kept in units of the latest tile's own highest probability, which is rounded as 256. So every tile uses the
// whole range of its format, and changing the unit costs no more than the usual rescaling does.
template <int QUERIES>
struct Queries {
  static constexpr float HIDDEN = -1.f / 0.f, LOWEST = -3e38f;
  // A tile that lies further below the highest is negligible, and in its unit the sums could overflow.
  static constexpr float DEEPEST = 40.f;
  static constexpr float HEADROOM = 8.f;  // log2 of what a tile's highest probability is rounded as
  static constexpr float HUGE_SCORE = power_of_two(14);

  float sums[HEAD / 2] = {};
  float scales[2], totals[2] = {}, highest[2] = {LOWEST, LOWEST}, units[2] = {LOWEST, LOWEST};  // the last two in log2

  static int warp_row() { return threadIdx.x / 32 * 16; }
  static int own_row(int half) { return warp_row() + threadIdx.x % 32 / 4 + 8 * half; }

  // Rounds the warp's queries into its rows of `codes`.
  Queries(const Arguments& a, Work<QUERIES> work, u8* codes) {
    constexpr int AT_A_TIME = 32 / TOKEN_LANES, PASSES = 16 / AT_A_TIME;
    const int lane = threadIdx.x % 32, first_row = warp_row() + lane / TOKEN_LANES;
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
      const float scale = round_token(values, codes, first_row + pass * AT_A_TIME) * a.scale;
      const float of_own_row = __shfl_sync(ALL_LANES, scale, lane / 4 % AT_A_TIME * TOKEN_LANES);
      if (pass % (PASSES / 2) == 0 || lane / 4 / AT_A_TIME == pass % (PASSES / 2))
        scales[pass / (PASSES / 2)] = max_keeping_nan(of_own_row, SMALLEST_SCALE);
    }
  }

  // Bit i tells whether the query sees the lane's key i of the tile.
  static u32 seen_keys(const Arguments& a, Work<QUERIES> work, int tile, int half) {
    const int query = work.first_query + own_row(half), lane = threadIdx.x % 4;
    if constexpr (HAS_MASK) {
      const i64 batch = min(work.head / a.query.heads, a.mask_batch - 1);
      return a.mask[((batch * count_tiles(a.keys) + tile) * a.mask_rows + min(query, a.mask_rows - 1)) * 4 + lane];
    }
    const int end = max(0, (IS_CAUSAL ? min(a.keys, query + 1) : a.keys) - tile * TILE);
    return end >= TILE ? ~0u : (1u << (end / 8 * 2 + min(max(end % 8 - 2 * lane, 0), 2))) - 1;
  }

  // Turns a tile's scores into probabilities, and gives the factors that bring the old sums to their unit.
  void softmax(const Scores& products, const float* key_scales, const u32 (&seen)[2], bool hides_keys,
               Probabilities& probabilities, float (&factors)[2]) {
    float scores[TILE / 2];
#pragma unroll
    for (int i = 0; i < TILE / 2; i += 8) {
      const float4 four = reinterpret_cast<const float4*>(key_scales)[i / 2 + threadIdx.x % 4];
      const float of_key[8] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 8; ++j) scores[i + j] = float(int(products[i + j])) * of_key[j];
    }
    if (hides_keys) {
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i)
        if (!(seen[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1)) scores[i] = HIDDEN;
    }

    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float tops[2] = {scores[2 * half], scores[2 * half + 1]};
#pragma unroll
      for (int i = 2; i < TILE / 4; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2 * 4 + 2 * half + i % 2]);
      float top = fmaxf(tops[0], tops[1]);
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
      const float scaled_top = top * scales[half];
      highest[half] = fmaxf(highest[half], scaled_top);
      const float unit = fmaxf(scaled_top, highest[half] - DEEPEST);
      factors[half] = exp2_approximately(units[half] - unit);
      units[half] = unit, totals[half] *= factors[half];

      // The fused multiply-add below does not round a score as the unit was rounded, and among huge scores that gap is
      // a large exponent. So those are counted from their top.
      const bool is_huge = fabsf(unit) > HUGE_SCORE;
      offsets[half] = HEADROOM + (is_huge ? scaled_top - unit : -unit);
      if (__any_sync(ALL_LANES, is_huge)) {
        const float origin = is_huge ? fmaxf(top, LOWEST) : 0.f;
#pragma unroll
        for (int i = 0; i < TILE / 4; ++i) scores[i / 2 * 4 + 2 * half + i % 2] -= origin;
      }
    }

#pragma unroll
    for (int i = 0; i < TILE / 2; ++i)
      scores[i] = exp2_approximately(fmaf(scores[i], scales[i / 2 % 2], offsets[i / 2 % 2]));
    // A tile's own sum comes first, or a long sequence's total would swallow its small terms.
    float added[2] = {};
#pragma unroll
    for (int i = 0; i < TILE / 8; ++i) {
      const float* first = scores + i / 2 * 8 + i % 2 * 2;
      added[i % 2] += (first[0] + first[1]) + (first[4] + first[5]);
    }
    totals[0] += added[0], totals[1] += added[1];
#pragma unroll
    for (int word = 0; word < VALUE_ROW_BYTES / 8; ++word) {
      const float* first = scores + (IS_FP8 ? word / 2 * 8 + word % 2 * 2 : 2 * word);
      if constexpr (IS_FP8) probabilities[word] = encode_quad(first[0], first[1], first[4], first[5]);
      else probabilities[word] = FP16::narrow_pair(first[0], first[1]);
    }
  }

  bool has_seen_a_key() const { return totals[0] + totals[1] != 0.f; }

  // Adds one tile's product to the float32 sums, from `first` on.
  template <int COUNT>
  void promote(int first, const float (&product)[COUNT], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[first + i] = fmaf(sums[first + i], factors[i / 2 % 2], product[i]);
  }

  void store(const Arguments& a, Work<QUERIES> work) const {
    const int first_channel = threadIdx.x % 4 * 8;
    const float* value_scales = a.value_scales + work.key_head(a) * HEAD + first_channel;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = totals[half] + __shfl_xor_sync(ALL_LANES, totals[half], 1);
      total += __shfl_xor_sync(ALL_LANES, total, 2);
      const float share = 1.f / total;
      const int query = work.first_query + own_row(half);
      u16* target = a.out.of_head(work.head) + query * a.out.token_stride + first_channel;
#pragma unroll
      for (int channel = 0; channel < HEAD; channel += 32) {
        float results[8];
        DenseEight<FP32>::load<true>(value_scales + channel, 8).widen(results);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          // Probabilities that were rounded up must not take a mean beyond the largest value, where it could overflow.
          const float mean = sums[channel / 2 + i / 2 * 4 + 2 * half + i % 2] * share;
          const float bounded = min_keeping_nan(max_keeping_nan(mean, -E4M3::LARGEST), E4M3::LARGEST);
          results[i] = total == 0.f ? 0.f : bounded * results[i];
        }
        store_dense<DENSE, true>(target + channel, query < a.queries, results);
      }
    }
  }
};

// Which of a tile's keys a lane's two queries see. Asking before the scores' product hides the wait for a mask.
template <int QUERIES>
struct Visibility {
  u32 seen[2];
  bool hides_keys;  // the same for the whole warp

  Visibility(const Arguments& a, Work<QUERIES> work, int tile) {
    const int first_query = work.first_query + Queries<QUERIES>::warp_row();
    hides_keys = HAS_MASK || (tile + 1) * TILE > (IS_CAUSAL ? min(a.keys, first_query + 1) : a.keys);
    if (!hides_keys) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) seen[half] = Queries<QUERIES>::seen_keys(a, work, tile, half);
  }
};

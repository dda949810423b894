// Attention of up to eight query heads over one split of their row's tokens. join_splits.cu finishes it.
//
// Keys and values are the left operands of mma.sync, so that its eight columns are the query heads. They go from global
// memory straight to registers. All sums are float32.
//
// Macros, beside those of kv_store.cuh: HAS_SOFTCAP, RESIDENT
#include "kv_store.cuh"
#include "mma.cuh"

struct Arguments : Store {
  const u16* query;  // [batch, query_heads, HEAD]
  const u8* mask;
  float* partials;  // [batch, query_heads, splits, PARTIAL]
  i64 mask_stride;
  int query_heads, heads, splits, window;
  float scale, softcap;
};

constexpr int QUERIES = 8;
constexpr int QUERY_STRIDE = HEAD + 8;  // The gap spreads the heads over the banks of shared memory.
constexpr int TILE = 16;                // the tokens of one mma.sync
constexpr int CHUNKS = HEAD / CHUNK;

// In mma.sync's fragments, a lane's "group" picks rows, and its "member" picks pairs of columns.
inline int group() { return threadIdx.x % 32 / 4; }
inline int member() { return threadIdx.x % 4; }

// A lane's share of the online softmax, for the query heads 2 * member() and the one after it.
struct Softmax {
  float highest[2] = {LOWEST_SCORE, LOWEST_SCORE};  // in units of log2
  float total[2] = {};                              // of this lane's tokens
  // [chunk][pair][2 * which + head] belongs to the dimension CHUNK * chunk + 8 * group() + 2 * pair + which.
  float sums[CHUNKS][4][4] = {};
};

template <class Vector>
inline Vector load(const void* address) { return *static_cast<const Vector*>(address); }

// Codes are read once. A warp's load takes half of each line, so L2 is asked for the other half too.
inline uint4 stream_sixteen_codes(const u8* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

inline uint2 stream_eight_codes(const u8* address) {
  uint2 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(address));
  return v;
}

// Or ptxas moves each load down to its use, which saves registers but leaves few bytes in flight.
inline void keep_loads_above() { __syncwarp(); }

inline u32 word(uint4 vector, int i) { return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w; }

inline void multiply(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (IS_BF16) MMA("m16n8k16", "bf16.bf16", a0, a1, a2, a3, b0, b1);
  else MMA("m16n8k16", "f16.f16", a0, a1, a2, a3, b0, b1);
}

// Adds the products of eight dimensions of two dense keys with those of the queries.
inline void multiply_dense(float (&scores)[4], uint4 upper, uint4 lower, uint4 query) {
  multiply(scores, upper.x, lower.x, upper.y, lower.y, query.x, query.y);
  multiply(scores, upper.z, lower.z, upper.w, lower.w, query.z, query.w);
}

inline float sum_over_groups(float value) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

inline u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Which of a tile's tokens a lane has: two rows of the scores, and four columns of the transposed values.
inline int score_token(int tile, int i) { return TILE * tile + group() + 8 * i; }
inline int value_token(int tile, int i) { return TILE * tile + 2 * member() + i % 2 + 8 * (i / 2); }

// cap * tanh(score / cap), in fewer registers than tanhf takes.
inline float capped(float score, float cap) {
  return cap - __fdividef(2.f * cap, exp2f(__fdividef(2.f * LOG2_E * score, cap)) + 1.f);
}

// Turns the products of keys and queries into weights, and rescales the earlier sums to the new highest score.
template <int TILES>
inline void weigh(Softmax& softmax, const Arguments& a, float (&scores)[TILES][4], u32 seen) {
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    float highest = softmax.highest[head];
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& score = scores[i / 2][i % 2 * 2 + head];
      score *= a.scale;
      if constexpr (HAS_SOFTCAP) score = capped(score, a.softcap);
      score = seen >> score_token(i / 2, i % 2) & 1 ? score * LOG2_E : __uint_as_float(0xff800000u);  // or -inf
      highest = fmaxf(highest, score);
    }
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, distance));

    const float fading = exp2f(softmax.highest[head] - highest);
    softmax.highest[head] = highest;
    softmax.total[head] *= fading;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& score = scores[i / 2][i % 2 * 2 + head];
      score = exp2f(score - highest);
      softmax.total[head] += score;
    }
#pragma unroll
    for (int i = 0; i < 8 * CHUNKS; ++i) softmax.sums[i / 8][i / 2 % 4][i % 2 * 2 + head] *= fading;
  }
}

// Takes TILES of dense tokens from `first` on, which counts through all rows. `seen` has a bit for each.
template <int TILES>
inline void attend_dense(Softmax& softmax, const Arguments& a, u32 queries, i64 first, u32 seen) {
  uint4 keys[TILES][2][2 * CHUNKS], values[TILES][4][CHUNKS] = {};
  const u16 *key_rows = a.keys + first * HEAD + 8 * member(), *value_rows = a.values + first * HEAD + 8 * group();
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i)
      keys[tile][i % 2][i / 2] = load<uint4>(key_rows + score_token(tile, i % 2) * HEAD + i / 2 * 32);
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i)  // A weight of zero would not hide a NaN.
      if (const int token = value_token(tile, i % 4); seen >> token & 1)
        values[tile][i % 4][i / 4] = load<uint4>(value_rows + token * HEAD + i / 4 * CHUNK);
  }
  keep_loads_above();

  float scores[TILES][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * CHUNKS; ++i) {
    const uint4 query = load_shared(queries + 2 * (32 * i + 8 * member()));
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) multiply_dense(scores[tile], keys[tile][0][i], keys[tile][1][i], query);
  }
  weigh(softmax, a, scores, seen);

#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const u32 early = transposed(DENSE::narrow_pair(scores[tile][0], scores[tile][1]));
    const u32 late = transposed(DENSE::narrow_pair(scores[tile][2], scores[tile][3]));
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i) {
      const auto of = [&](int token) { return word(values[tile][token][i / 4], i % 4); };
      multiply(softmax.sums[i / 4][i % 4], pick_bytes<0x5410>(of(0), of(1)), pick_bytes<0x7632>(of(0), of(1)),
               pick_bytes<0x5410>(of(2), of(3)), pick_bytes<0x7632>(of(2), of(3)), early, late);
    }
  }
}

// Gives a quad with one pair of dimensions of two tokens: first both tokens' even one, and then their odd one.
inline u32 interleaved(uint2 first, uint2 second, int pair) {
  const u32 low = pair < 2 ? first.x : first.y, high = pair < 2 ? second.x : second.y;
  return pair % 2 ? pick_bytes<0x7362>(low, high) : pick_bytes<0x5140>(low, high);
}

// The same for rounded tokens. Widening loses the NaN code, but a token that has one has NaN for its scale too.
template <int TILES>
inline void attend_rounded(Softmax& softmax, const Arguments& a, u32 queries, i64 first, u32 seen) {
  uint4 keys[TILES][2][CHUNKS];
  uint2 values[TILES][4][CHUNKS];
  u16 key_scales[TILES][2], value_scales[TILES][2];
  const u8 *key_rows = a.key_codes + first * HEAD + 16 * member();
  const u8 *value_rows = a.value_codes + first * HEAD + 8 * group();
  // The block's mean is multiplied as one more key. To save registers, each group holds only half a chunk of it.
  const int mean_part = group() % (2 * CHUNKS), mean_column = mean_part / 2 * CHUNK + 16 * member() + mean_part % 2 * 8;
  const uint4 mean = load<uint4>(a.means + first / BLOCK * HEAD + mean_column);
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i)
      keys[tile][i % 2][i / 2] = stream_sixteen_codes(key_rows + score_token(tile, i % 2) * HEAD + i / 2 * CHUNK);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      key_scales[tile][i] = a.key_scales[first + score_token(tile, i)];
      value_scales[tile][i] = a.value_scales[first + score_token(tile, i)];
    }
  }
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i)
      values[tile][i % 4][i / 4] = stream_eight_codes(value_rows + value_token(tile, i % 4) * HEAD + i / 4 * CHUNK);
  }
  keep_loads_above();

  float scores[TILES][4] = {}, of_means[4] = {};
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const u32 address = queries + 2 * (CHUNK * chunk + 16 * member());
    const uint4 low = load_shared(address), high = load_shared(address + 16);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      multiply_dense(of_means, group() == 2 * chunk + half ? mean : uint4{}, uint4{}, half ? high : low);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      multiply_chunk(scores[tile], keys[tile][0][chunk], keys[tile][1][chunk], low, high);
  }
  of_means[0] = sum_over_groups(of_means[0]), of_means[1] = sum_over_groups(of_means[1]);
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) {
    float& score = scores[i / 4][i % 4];
    score = fmaf(score, BF16::widen(key_scales[i / 4][i % 4 / 2]) * WEIGHT_GAIN, of_means[i % 2]);
  }
  weigh(softmax, a, scores, seen);

#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    u32 weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = seen >> score_token(tile, i) & 1 ? BF16::widen(value_scales[tile][i]) * WEIGHT_GAIN : 0.f;
      weights[i] = transposed(DENSE::narrow_pair(scores[tile][2 * i] * scale, scores[tile][2 * i + 1] * scale));
    }
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; ++i) {
      const u32 early = interleaved(values[tile][0][i / 4], values[tile][1][i / 4], i % 4);
      const u32 late = interleaved(values[tile][2][i / 4], values[tile][3][i / 4], i % 4);
      multiply(softmax.sums[i / 4][i % 4], weight_pair<0>(early), weight_pair<1>(early), weight_pair<0>(late),
               weight_pair<1>(late), weights[0], weights[1]);
    }
  }
}

// A warp takes a whole block at once if its registers hold that, since more bytes in flight keep the memory busier.
inline void attend_block(Softmax& softmax, const Arguments& a, u32 queries, int row, int block, bool is_rounded,
                         u32 seen) {
  if (is_rounded) {
    constexpr int TILES = HEAD <= 128 ? 2 : 1;
#pragma unroll 1
    for (int token = 0; token < BLOCK; token += TILES * TILE)
      attend_rounded<TILES>(softmax, a, queries, rounded_block(a, row, block) * BLOCK + token, seen >> token);
  } else {
    constexpr int TILES = HEAD <= 64 ? 2 : 1;
#pragma unroll 1
    for (int token = 0; token < BLOCK; token += TILES * TILE)
      attend_dense<TILES>(softmax, a, queries, dense_block(a, row, block) * BLOCK + token, seen >> token);
  }
}

// Joins the warps' results, and stores those of the `count` query heads that exist.
inline void store_partials(Softmax& softmax, float* partials, int count, int splits) {
  __shared__ float results[WARPS][QUERIES][PARTIAL];
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    float* own = results[threadIdx.x / 32][2 * member() + head];
    const float total = sum_over_groups(softmax.total[head]);
    if (group() == 0) own[HIGHEST] = softmax.highest[head], own[TOTAL] = total;
#pragma unroll
    for (int i = 0; i < 8 * CHUNKS; ++i)
      own[i / 8 * CHUNK + 8 * group() + i % 8] = softmax.sums[i / 8][i / 2 % 4][i % 2 * 2 + head];
  }
  __syncthreads();

  for (int head = threadIdx.x / 32; head < count; head += WARPS) {
    float highest = LOWEST_SCORE, fading[WARPS];
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) highest = fmaxf(highest, results[warp][head][HIGHEST]);
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) fading[warp] = exp2f(results[warp][head][HIGHEST] - highest);
    for (int i = threadIdx.x % 32; i < PARTIAL; i += 32) {
      float sum = 0.f;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) sum = fmaf(results[warp][head][i], fading[warp], sum);
      partials[head * splits * PARTIAL + i] = i == HIGHEST ? highest : sum;
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) decode_attention(const Arguments a) {
  __shared__ __align__(16) u16 queries[QUERIES][QUERY_STRIDE];
  // A row with more than QUERIES query heads gets several thread blocks for each split.
  const int sharing = a.query_heads / a.heads, parts = (sharing + QUERIES - 1) / QUERIES;
  const int part = blockIdx.x % parts, split = blockIdx.x / parts % a.splits, row = blockIdx.x / parts / a.splits;
  const int count = min(QUERIES, sharing - part * QUERIES);
  const i64 first_query = i64(row) * sharing + part * QUERIES;
  let_next_kernel_start();
  wait_for_previous_kernel();

  for (int i = threadIdx.x; i < QUERIES * HEAD / 8; i += 32 * WARPS) {
    const int head = i / (HEAD / 8), column = i % (HEAD / 8) * 8;
    const uint4 eight = head < count ? load<uint4>(a.query + (first_query + head) * HEAD + column) : uint4{};
    *reinterpret_cast<uint4*>(&queries[head][column]) = eight;
  }
  const Splits splits(*a.position, a.window, a.splits);
  if (split >= splits.count()) return;
  const int start = splits.first_block + split * splits.blocks_each;
  const int end = min(start + splits.blocks_each, splits.end_block);
  const auto is_seen = [&, mask = a.mask + row / a.heads * a.mask_stride](int block) -> u32 {
    const int token = block * BLOCK + threadIdx.x % 32;
    return block < end && token >= splits.oldest && token <= splits.newest ? mask[token] : 0;
  };
  u32 next_is_seen = is_seen(start + threadIdx.x / 32);
  __syncthreads();

  Softmax softmax;
  for (int block = start + threadIdx.x / 32; block < end; block += WARPS) {
    const u32 seen = __ballot_sync(ALL_LANES, next_is_seen);
    next_is_seen = is_seen(block + WARPS);  // It arrives while this block is worked on.
    const bool is_rounded = ROUNDED && block > 0 && block < splits.end_block - 2;
    if (seen) attend_block(softmax, a, shared_address(queries[group()]), row, block, is_rounded, seen);
  }
  store_partials(softmax, a.partials + (first_query * a.splits + split) * PARTIAL, count, a.splits);
}

// Attention in eight bits on mma.sync, for sm80 and newer. Eight warps with 16 queries each share two stages of tiles.
//
// Macros: those of sdpa_softmax.cuh
#define FP8 E4M3
#include "mma.cuh"
#include "sdpa_softmax.cuh"

constexpr int THREADS = 256, QUERIES = 16 * THREADS / 32;

inline void start_copy(Tile& stage, const Tile* tile, bool exists) {
  const u32 own = 16 * threadIdx.x, target = kept(shared_address(&stage) + own);
  const u8* source = kept(reinterpret_cast<const u8*>(tile) + own);
#pragma unroll
  for (u32 offset = 0; offset < sizeof(Tile); offset += 16 * THREADS) {
    const bool is_inside = offset + 16 * THREADS <= sizeof(Tile) || offset + own < sizeof(Tile);
    copy_sixteen_bytes_if(exists && is_inside, target + offset, source + offset, true);
  }
  commit_copies();
}

inline void multiply_integers(u32* sums, uint4 query, u32 key_first, u32 key_second) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(query.x), "r"(query.y), "r"(query.z), "r"(query.w), "r"(key_first), "r"(key_second));
}

inline void multiply_values(float (&sums)[4], const u32* left, u32 value_first, u32 value_second) {
  if constexpr (IS_FP8) multiply_fp8(sums, {left[0], left[1], left[2], left[3]}, value_first, value_second);
  else MMA("m16n8k16", "f16.f16", left[0], left[1], left[2], left[3], value_first, value_second);
}

// A matrix in shared memory, as right operands. A lane has one address for each 64 bytes of a row.
template <int ROW_BYTES>
struct RightOperand {
  u32 addresses[ROW_BYTES / 64];

  RightOperand(const u8* rows) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < ROW_BYTES / 64; ++i)
      addresses[i] = kept(shared_address(rows) + swizzled<ROW_BYTES>(lane % 8, 4 * i + lane / 8));
  }

  // Eight rows from `first_row` on, for steps 2i and 2i + 1.
  uint4 load(int first_row, int i) const { return load_matrices(addresses[i] + first_row * ROW_BYTES); }
};

inline void score(Scores& scores, const uint4 (&query)[HEAD / 32], const Tile& tile) {
  const RightOperand<HEAD> right(tile.keys);
#pragma unroll
  for (int i = 0; i < HEAD / 64; ++i) {
#pragma unroll
    for (int key = 0; key < TILE; key += 8) {
      const uint4 keys = right.load(key, i);
      multiply_integers(scores + key / 2, query[2 * i], keys.x, keys.y);
      multiply_integers(scores + key / 2, query[2 * i + 1], keys.z, keys.w);
    }
  }
}

// Of eight channels each, at a time. A Hopper emulates fp8 products, which takes registers.
constexpr int GROUPS = IS_FP8 && __CUDA_ARCH__ == 900 ? 4 : 8;

// The first keys' products need not wait for the last keys' probabilities.
inline void add_values(Softmax& softmax, const Probabilities& left, const float (&factors)[2], const Tile& tile) {
  const RightOperand<VALUE_ROW_BYTES> right(tile.values);
  float totals[4] = {};
#pragma unroll
  for (int step = 0; step < VALUE_ROW_BYTES / 32; ++step) multiply_values(totals, left + 4 * step, ONES, ONES);
  softmax.promote_totals(totals, factors);
#pragma unroll
  for (int first = 0; first < HEAD; first += 8 * GROUPS) {
    // This branch keeps the compiler from putting off additions until registers spill.
    if (first > 0 && !__any_sync(ALL_LANES, softmax.has_seen_a_key())) break;
    float products[GROUPS][4] = {};
#pragma unroll
    for (int i = 0; i < VALUE_ROW_BYTES / 64; ++i) {
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        const uint4 values = right.load(first + 8 * group, i);
        multiply_values(products[group], left + 8 * i, values.x, values.y);
        multiply_values(products[group], left + 8 * i + 4, values.z, values.w);
      }
    }
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) softmax.promote<4>(first / 2 + 4 * group, products[group], factors);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) mma_attention(const Arguments a) {
  extern __shared__ __align__(128) u8 memory[];
  __shared__ float query_scales[QUERIES];
  Tile* stages = reinterpret_cast<Tile*>(memory);
  const Work<QUERIES> work(a);
  const int count = work.tile_count(a), lane = threadIdx.x % 32;
  let_next_kernel_start();
  wait_for_previous_kernel();
  start_copy(stages[0], work.tiles(a), true);

  // The queries pass through the second stage on their way into registers.
  round_queries(a, work, stages[1].keys, query_scales);
  __syncwarp();
  uint4 query[HEAD / 32];
#pragma unroll
  for (int step = 0; step < HEAD / 32; ++step) {
    const u32 offset = swizzled<HEAD>(warp_row() + lane % 16, 2 * step + lane / 16);
    query[step] = load_matrices(shared_address(stages[1].keys) + offset);
  }

  Softmax softmax;
#pragma unroll 1
  for (int tile = 0; tile < count; ++tile) {
    const Visibility visibility(a, work, tile);
    wait_for_copies<0>();
    __syncthreads();
    start_copy(stages[(tile + 1) % 2], work.tiles(a) + tile + 1, tile + 1 < count);

    const Tile& stage = stages[tile % 2];
    ScoreScales scales(stage, query_scales);
    Scores scores = {};
    score(scores, query, stage);
    Probabilities weights;
    float factors[2];
    softmax.enter(stage, scores, scales, visibility, factors);
    softmax.weigh(scores, scales, weights);
    add_values(softmax, weights, factors, stage);
  }
  softmax.store(a, work);
}

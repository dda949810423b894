// Attention in eight bits on sm90. One thread has TMA fill a pipeline with tiles, which three warpgroups of 64 queries
// consume with WGMMA. One's softmax runs under the others' products.
//
// Macros: those of sdpa_softmax.cuh
#define GROUPED 0
#include "pipeline.cuh"
#include "sdpa_softmax.cuh"
#include "wgmma.cuh"

constexpr int CONSUMERS = 3, QUERIES = 64 * CONSUMERS, THREADS = 128 * (CONSUMERS + 1), STAGES = 5;

struct alignas(1024) Stage {
  u32 ones[8 * TILE / 4];  // eight more channels in front of the values
  Tile tile;
};

struct Shared {
  Stage stages[STAGES];
  u8 queries[QUERIES * HEAD];
  float query_scales[QUERIES];
  Pipeline<STAGES> pipeline;
  Work<QUERIES> work;  // The loop has no register to spare for it.
};

inline void produce(Shared& shared, const Arguments& a, Work<QUERIES> work) {
  const Tile* tiles = work.tiles(a);
  PipelineState<STAGES> at;
  for_each_step(at, 0, work.tile_count(a), [&](int tile) {
    load_bytes(&shared.stages[at.stage].tile, tiles + tile, sizeof(Tile), shared.pipeline.acquire(at, sizeof(Tile)));
  });
}

inline void start_scores(Scores& sums, const Shared& shared, u32 stage, u32 warpgroup) {
  wgmma_fence();
#pragma unroll
  for (int offset = 0; offset < HEAD; offset += 32) {
    u64 left = describe_operand<HEAD>(shared.queries, warpgroup * (64 * HEAD / 16) + offset / 16);
    u64 right = describe_operand<HEAD>(shared.stages[0].tile.keys, stage * (sizeof(Stage) / 16) + offset / 16);
    int keeps = offset > 0;
    WGMMA_INT8_128;
  }
  wgmma_commit();
}

// Takes 64 channels, or 72 with the stage's ones, from which the rows count.
template <int COUNT>
inline void multiply_values(float (&sums)[COUNT], const Probabilities& weights, const Shared& shared, u32 stage,
                            int first_row) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < TILE / 32; ++step) {
    const u32* left = weights + 4 * step;
    u64 first = left[0] | u64(left[1]) << 32, second = left[2] | u64(left[3]) << 32;
    u64 right = describe_operand(shared.stages, stage * (sizeof(Stage) / 16) + (first_row * TILE + 32 * step) / 16);
    if constexpr (COUNT == 72 / 2) {
      if (step == 0) WGMMA_FP8_FROM_REGISTERS(72, "0");
      else WGMMA_FP8_FROM_REGISTERS(72, "1");
    } else {
      if (step == 0) WGMMA_FP8_FROM_REGISTERS(64, "0");
      else WGMMA_FP8_FROM_REGISTERS(64, "1");
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
}

// The registers hold the products of 64 channels at a time.
inline void add_values(Softmax& softmax, const Probabilities& weights, const float (&factors)[2], const Shared& shared,
                       u32 stage) {
  float with_totals[4 + 32];
  multiply_values(with_totals, weights, shared, stage, 0);
  softmax.promote_totals(with_totals, factors);
  softmax.promote<32>(0, with_totals + 4, factors);
  pin(softmax.sums);
  if constexpr (HEAD > 64) {
    float products[32];
    multiply_values(products, weights, shared, stage, 8 + 64);
    softmax.promote<32>(32, products, factors);
    pin(softmax.sums);
  }
}

// The warpgroups take turns with their exponentials. Left to share that unit, they fall into step, and then all wait
// for the tensor cores at once. Only the speed depends on this, so ptxas may move some of them out of their turn.
constexpr u32 FIRST_TURN = 1 + CONSUMERS;  // the barriers before it are those of sync_warpgroup

inline void take_turn(u32 warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(FIRST_TURN + warpgroup) : "memory"); }

inline void pass_turn(u32 warpgroup) {
  const u32 next = warpgroup == CONSUMERS - 1 ? 0 : warpgroup + 1;
  asm volatile("bar.arrive %0, 256;" ::"r"(FIRST_TURN + next) : "memory");
}

inline void consume(Shared& shared, const Arguments& a, Work<QUERIES> work, u32 warpgroup) {
  if (warpgroup == CONSUMERS - 1) pass_turn(warpgroup);
  round_queries(a, work, shared.queries, shared.query_scales);
  fence_for_tma();
  sync_warpgroup(warpgroup);

  // Under causality a warpgroup may skip the block's last tile, whose stage nobody needs again.
  const int count = work.tile_count(a, 64 * (warpgroup + 1));
  Softmax softmax;
  PipelineState<STAGES> at;
#pragma unroll 1
  for (int tile = 0; tile < count; ++tile, at.advance()) {
    const Visibility visibility(a, IS_CAUSAL ? shared.work : work, tile);
    shared.pipeline.wait(at);
    Scores scores;
    start_scores(scores, shared, at.stage, warpgroup);
    ScoreScales scales(shared.stages[at.stage].tile, shared.query_scales);
    wgmma_wait<0>();
    pin(scores);

    Probabilities weights;
    float factors[2];
    softmax.enter(shared.stages[at.stage].tile, scores, scales, visibility, factors);
    pin(softmax.units), pin(factors);
    take_turn(warpgroup);
    pin(softmax.units), pin(scores);
    softmax.weigh(scores, scales, weights);
    pin(weights);
    pass_turn(warpgroup);
    add_values(softmax, weights, factors, shared, at.stage);
    if (is_elected()) shared.pipeline.empty[at.stage].arrive();  // `release` would keep a register for the lane.
  }
  if (count < shared.work.tile_count(a)) take_turn(warpgroup), pass_turn(warpgroup);
  softmax.store(a, shared.work);
  if (warpgroup == 0) take_turn(warpgroup);  // It takes the last one that is passed.
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) sm90_attention(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work<QUERIES> work(a);
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree
  if (threadIdx.x == 0) shared.work = work;
  for (Stage& stage : shared.stages)
    if (threadIdx.x < sizeof(stage.ones) / 4) stage.ones[threadIdx.x] = ONES;
  shared.pipeline.init(4 * CONSUMERS);
  publish_barriers<1>();
  let_next_kernel_start();
  wait_for_previous_kernel();

  if (warp < 4 * CONSUMERS) {
    grow_registers<160>();
    consume(shared, a, work, warp / 4);
  } else {
    shrink_registers<32>();
    if (warp == 4 * CONSUMERS && is_producer()) produce(shared, a, work);
  }
}

// Attention in eight bits on sm90. One thread has TMA fill a pipeline with tiles, which three warpgroups of 64 queries
// consume with WGMMA. They do not wait for each other, so one's softmax runs under the others' products.
//
// Macros: those of sdpa_softmax.cuh
#define GROUPED 0
#include "pipeline.cuh"
#include "sdpa_softmax.cuh"
#include "wgmma.cuh"

constexpr int CONSUMERS = 3, QUERIES = 64 * CONSUMERS, THREADS = 128 * (CONSUMERS + 1), STAGES = 5;

struct alignas(1024) Stage : Tile {};

struct Shared {
  Stage stages[STAGES];
  u8 queries[QUERIES * HEAD];
  Pipeline<STAGES> pipeline;
  Work<QUERIES> work;  // for the last store, since the loop has no register to spare
};

inline void produce(Shared& shared, const Arguments& a, Work<QUERIES> work) {
  const Tile* tiles = work.tiles(a);
  PipelineState<STAGES> at;
  for_each_step(at, 0, work.tile_count(a), [&](int tile) {
    load_bytes(&shared.stages[at.stage], tiles + tile, sizeof(Tile), shared.pipeline.acquire(at, sizeof(Tile)));
  });
}

inline void score(Scores& sums, const Shared& shared, u32 stage, u32 warpgroup) {
  wgmma_fence();
#pragma unroll
  for (int offset = 0; offset < HEAD; offset += 32) {
    u64 left = describe_operand<HEAD>(shared.queries, warpgroup * (64 * HEAD / 16) + offset / 16);
    u64 right = describe_operand<HEAD>(shared.stages[0].keys, stage * (sizeof(Stage) / 16) + offset / 16);
    int keeps = offset > 0;
    WGMMA_INT8_128;
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
}

// The registers hold the products of 64 channels at a time.
inline void multiply_values(float (&sums)[32], const Probabilities& weights, const Shared& shared, u32 stage,
                            int channel) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < TILE / 32; ++step) {
    const u32* left = weights + 4 * step;
    u64 first = left[0] | u64(left[1]) << 32, second = left[2] | u64(left[3]) << 32;
    const u32 offset = stage * (sizeof(Stage) / 16) + (channel * TILE + 32 * step) / 16;
    u64 right = describe_operand(shared.stages[0].values, offset);
    if (step == 0) WGMMA_FP8_FROM_REGISTERS(64, "0");
    else WGMMA_FP8_FROM_REGISTERS(64, "1");
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
}

inline void consume(Shared& shared, const Arguments& a, Work<QUERIES> work, u32 warpgroup) {
  Queries<QUERIES> rows(a, work, shared.queries);
  fence_for_tma();
  sync_warpgroup(warpgroup);

  // Under causality a warpgroup may skip the block's last tile, whose stage nobody needs again.
  const int count = work.tile_count(a, 64 * (warpgroup + 1));
  PipelineState<STAGES> at;
#pragma unroll 1
  for (int tile = 0; tile < count; ++tile, at.advance()) {
    const Visibility<QUERIES> visibility(a, work, tile);
    shared.pipeline.wait(at);
    Scores scores;
    score(scores, shared, at.stage, warpgroup);
    Probabilities weights;
    float factors[2];
    rows.softmax(scores, shared.stages[at.stage].key_scales, visibility.seen, visibility.hides_keys, weights, factors);
    pin(weights);
#pragma unroll
    for (int channel = 0; channel < HEAD; channel += 64) {
      float products[32];
      multiply_values(products, weights, shared, at.stage, channel);
      rows.promote(channel / 2, products, factors);
      pin(rows.sums);
    }
    shared.pipeline.release(at.stage);
  }
  rows.store(a, shared.work);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) sm90_attention(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Work<QUERIES> work(a);
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree
  if (threadIdx.x == 0) shared.work = work;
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

// The pipeline of sm90's products: one thread has TMA fill stages in shared memory, for warps that consume them.
#pragma once
#include "sm90.cuh"

constexpr int STEP = 128;  // of k: what one stage holds
constexpr int BOX_BYTES = 128;  // of each row, in one copy

// TMA is slow to fill rows that do not exist, so an operand's last tile has a shorter box.
struct Operand {
  TensorMap whole, last;

  void prefetch() const { whole.prefetch(), last.prefetch(); }
};

// One tile's rows of an operand, as far as they exist. Of a shared operand, each block loads half for both.
template <int ROWS, bool IS_SHARED = false>
struct Rows {
  static constexpr int BOX_ROWS = ROWS >> IS_SHARED;
  const TensorMap* map;
  int first, offset, bytes;
  bool exists;

  Rows(const Operand& operand, int tile_start, int size, u32 rank = 0) {
    if constexpr (GROUPED) size = 0x7fffffff;  // a group ends anywhere, so boxes are whole and reach into the next one
    first = tile_start + IS_SHARED * rank * BOX_ROWS, offset = (first - tile_start) * BOX_BYTES;
    map = size - first < BOX_ROWS ? &operand.last : &operand.whole, exists = first < size;
    bytes = max(0, min(size - tile_start, ROWS)) * BOX_BYTES;
  }

  // Memory would idle while the previous kernel ends. Longer runs hold up the loads that queue behind them.
  void prefetch_start(int first_box, int end_box) const {
#pragma unroll 1
    for (int box = first_box; exists && box < min(end_box, first_box + 4); ++box)
      map->prefetch_box(first, box * BOX_BYTES);
  }

  void load(u8* stage, int box, Barrier& filled, bool is_read_once = false) const {
    if (!exists) return;
    if constexpr (IS_SHARED) map->load_to_both_blocks(stage + offset, first, box * BOX_BYTES, filled);
    else if (is_read_once) map->load_once(stage, first, box * BOX_BYTES, filled);
    else map->load(stage, first, box * BOX_BYTES, filled);
  }
};

// The stage that a thread has reached.
template <int STAGES>
struct PipelineState {
  u32 stage = 0, parity = 0;

  void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  u32 previous_stage() const { return (stage ? stage : STAGES) - 1; }
};

template <int STAGES>
struct Pipeline {
  Barrier full[STAGES], empty[STAGES];

  // `copiers` are threads that add to each stage without TMA.
  void init(u32 consumer_warps, u32 copiers = 0) {
    if (threadIdx.x < STAGES) full[threadIdx.x].init(1 + copiers), empty[threadIdx.x].init(consumer_warps);
  }

  void wait_until_free(PipelineState<STAGES> at) { empty[at.stage].wait(at.parity ^ 1); }

  // The loads that fill the stage report their bytes to the result.
  Barrier& acquire(PipelineState<STAGES> at, u32 bytes) {
    wait_until_free(at);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  void wait(PipelineState<STAGES> at) { full[at.stage].wait(at.parity); }
  bool is_full(PipelineState<STAGES> at) { return full[at.stage].has_ended(at.parity); }

  // With multicast, the neighbouring block also writes this stage, and so has to hear of it too.
  template <bool IS_MULTICAST = false>
  void release(u32 stage) {
    const u32 lane = threadIdx.x % 32;
    __syncwarp();
    if (IS_MULTICAST && lane < 2) empty[stage].arrive_in_block(lane);
    if (!IS_MULTICAST && lane == 0) empty[stage].arrive();
  }
};

// Every thread calls this once the barriers are initialized, and before any is used.
template <int CLUSTER>
inline void publish_barriers() {
  Barrier::publish_inits();
  fence_for_tma();
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();
}

// One lane of the producer's warp runs its loop over tiles. AS_WARP lets all do so, as finding groups needs.
template <bool AS_WARP = GROUPED>
inline bool is_producer() { return AS_WARP || is_elected(); }

// One lane issues a tile's loads.
template <bool AS_WARP = GROUPED, int STAGES, class Load>
inline void for_each_step(PipelineState<STAGES>& at, int first_step, int end_step, Load load) {
  const bool issues = !AS_WARP || is_elected();
  if (issues) {
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step, at.advance()) load(step);
  }
  if constexpr (AS_WARP) {
    const int lane = __ffs(__ballot_sync(ALL_LANES, issues)) - 1;
    at = {__shfl_sync(ALL_LANES, at.stage, lane), __shfl_sync(ALL_LANES, at.parity, lane)};
  }
}

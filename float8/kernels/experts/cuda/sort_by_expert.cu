// A stable counting sort of expert ids: where each id's row goes, and where each expert's rows end. Ids that no expert
// has come last.
//
// Each block counts for one expert, so none waits for another. Its warps each take a run of the ids.
//
// Macros: THREADS
#include "ptx.cuh"

struct Arguments {
  const i64* ids;
  int *positions, *choices;  // each id's row and each row's id. Either may be null
  int* offsets;
  u32* counters;  // null, or [experts + 1] that the next kernel needs zeroed
  int count, experts;
};

constexpr int WARPS = THREADS / 32, BATCH = 8;

extern "C" __global__ void __launch_bounds__(THREADS) sort_by_expert(const Arguments a) {
  __shared__ u32 earlier_by_warp[WARPS], own_by_warp[WARPS];
  const u32 expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int run = (a.count + THREADS - 1) / THREADS * 32, first = warp * run + lane;
  const auto for_each_id = [&](auto visit) {
    for (int start = 0; start < run; start += 32 * BATCH) {
      u64 ids[BATCH];  // loaded together, since each would wait as long alone
#pragma unroll
      for (int j = 0; j < BATCH; ++j) ids[j] = a.ids[min(first + min(start + 32 * j, run - 32), a.count - 1)];
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const int i = first + start + 32 * j;
        visit(i, start + 32 * j < run && i < a.count ? u32(min(ids[j], u64(a.experts))) : ~0u);
      }
    }
  };
  let_next_kernel_start();
  wait_for_previous_kernel();

  if (a.counters && threadIdx.x == 0) a.counters[expert] = 0;
  u32 earlier = 0, own = 0;
  for_each_id([&](int, u32 found) { earlier += found < expert, own += found == expert; });
  earlier = __reduce_add_sync(ALL_LANES, earlier), own = __reduce_add_sync(ALL_LANES, own);
  if (lane == 0) earlier_by_warp[warp] = earlier, own_by_warp[warp] = own;
  __syncthreads();

  const u32 before = (lane < WARPS ? earlier_by_warp[lane] : 0) + (lane < warp ? own_by_warp[lane] : 0);
  u32 position = __reduce_add_sync(ALL_LANES, before);
  if (threadIdx.x == THREADS - 1 && expert < a.experts) a.offsets[expert] = position + own;
  if (own == 0) return;
  for_each_id([&](int i, u32 found) {
    const u32 lanes = __ballot_sync(ALL_LANES, found == expert);
    const u32 row = position + __popc(lanes & ((1u << lane) - 1));
    if (found == expert && a.positions) a.positions[i] = row;
    if (found == expert && a.choices) a.choices[row] = i;
    position += __popc(lanes);
  });
}

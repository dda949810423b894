// A stable counting sort of expert ids: where each id's row goes, and where each expert's rows end. Ids that no expert
// has come last.
//
// Each block counts for one expert, so none waits for another. Its warps each take a run of the ids.
//
// Macros: THREADS
#include "ptx.cuh"

struct Arguments {
  const i64* ids;
  int *positions, *offsets;
  int count, experts;
};

constexpr int WARPS = THREADS / 32;

extern "C" __global__ void __launch_bounds__(THREADS) sort_by_expert(const Arguments a) {
  __shared__ u32 earlier_by_warp[WARPS], own_by_warp[WARPS];
  const u32 expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int run = (a.count + THREADS - 1) / THREADS * 32, first = warp * run + lane;
  const auto expert_at = [&](int i) { return i < a.count ? u32(min(u64(a.ids[i]), u64(a.experts))) : ~0u; };
  let_next_kernel_start();
  wait_for_previous_kernel();

  u32 earlier = 0, own = 0;
#pragma unroll 8
  for (int i = 0; i < run; i += 32) {
    const u32 found = expert_at(first + i);
    earlier += found < expert, own += found == expert;
  }
  earlier = __reduce_add_sync(ALL_LANES, earlier), own = __reduce_add_sync(ALL_LANES, own);
  if (lane == 0) earlier_by_warp[warp] = earlier, own_by_warp[warp] = own;
  __syncthreads();

  const u32 before = (lane < WARPS ? earlier_by_warp[lane] : 0) + (lane < warp ? own_by_warp[lane] : 0);
  u32 position = __reduce_add_sync(ALL_LANES, before);
  if (threadIdx.x == THREADS - 1 && expert < a.experts) a.offsets[expert] = position + own;
  if (own == 0) return;
#pragma unroll 8
  for (int i = 0; i < run; i += 32) {
    const bool is_own = expert_at(first + i) == expert;
    const u32 lanes = __ballot_sync(ALL_LANES, is_own);
    if (is_own) a.positions[first + i] = position + __popc(lanes & ((1u << lane) - 1));
    position += __popc(lanes);
  }
}

// Split-K: each of a cluster's SPLITS blocks sums a part of k for the same tile. One of them owns each warp's sums.
#pragma once
#include "sm90.cuh"

// An owner's shared memory. The other blocks' sums arrive in it, and the result then leaves through it.
template <int SUMS, int RESULT_BYTES>
union SplitBuffer {
  float4 parts[SPLITS > 1 ? (SPLITS - 1) * SUMS / 4 : 1][32];
  u8 result[RESULT_BYTES];
};

constexpr int count_buffers(int warps) { return (warps + SPLITS - 1) / SPLITS; }

// Whether this block is the owner, whose sums are then whole. They are added in the order of k, whoever owns them.
template <int SUMS, int RESULT_BYTES>
inline bool reduce_splits(float (&sums)[SUMS], SplitBuffer<SUMS, RESULT_BYTES>& buffer, Barrier& arrived, u32 owner,
                          u32 rank) {
  const int lane = threadIdx.x % 32;
  const auto part = [&](u32 split, int i) {
    return &buffer.parts[(split - (split > owner)) * (SUMS / 4) + i / 4][lane];
  };
  if (rank != owner) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 4)
      send_to_block(owner, part(rank, i), arrived, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    return false;
  }
  if (lane == 0) arrived.arrive_expecting(sizeof(buffer.parts));
  arrived.wait(0);
#pragma unroll
  for (int i = 0; i < SUMS; i += 4) {
    const float4 own = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    float4 total = owner == 0 ? own : *part(0, i);
#pragma unroll
    for (int split = 1; split < SPLITS; ++split) {
      const float4 next = split == owner ? own : *part(split, i);
      total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
    }
    sums[i] = total.x, sums[i + 1] = total.y, sums[i + 2] = total.z, sums[i + 3] = total.w;
  }
  __syncwarp();
  return true;
}

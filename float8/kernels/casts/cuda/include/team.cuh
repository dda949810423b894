// A team of threads that quantizes one group of values. A block holds one team, or several small ones.
//
// Macros: TEAM  threads in a team: a power of two
#pragma once
#include "ptx.cuh"

constexpr int THREADS = TEAM > 128 ? TEAM : 128;

inline float team_max(float value) {
  value = max_over_lanes<(TEAM < 32 ? TEAM : 32)>(value);
  if constexpr (TEAM > 32) {
    __shared__ float warp_max[THREADS / 32];
    if (threadIdx.x % 32 == 0) warp_max[threadIdx.x / 32] = value;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < TEAM / 32; ++warp)
      value = max_keeping_nan(value, warp_max[threadIdx.x / TEAM * (TEAM / 32) + warp]);
  }
  return value;
}

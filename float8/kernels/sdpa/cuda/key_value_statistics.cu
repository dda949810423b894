// Sums each channel of the keys, and finds each channel's amax in the values. A thread block takes one split of a head.
//
// Macros: those of sdpa_tile.cuh
#include "sdpa_rounding.cuh"

constexpr int THREADS = 256, ROW_LANES = HEAD / 8, ROWS = THREADS / ROW_LANES;
constexpr int TURN = 4 * ROWS;  // keys

extern "C" __global__ void __launch_bounds__(THREADS, 3) key_value_statistics(const Arguments a) {
  __shared__ Statistics of_row[ROWS];
  const int head = blockIdx.x / SPLITS, row = threadIdx.x / ROW_LANES, channel = threadIdx.x % ROW_LANES * 8;
  const u16 *keys = a.key.of_head(head) + channel, *values = a.value.of_head(head) + channel;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float sums[8] = {}, amaxes[8] = {}, count = 0.f;
#pragma unroll 1
  for (int first = blockIdx.x % SPLITS * TILE; first < a.keys;) {
    DenseEight<DENSE> loaded[TURN / ROWS][2];
    const u16 *key = keys + (first + row) * a.key.token_stride, *value = values + (first + row) * a.value.token_stride;
#pragma unroll
    for (int i = 0; i < TURN / ROWS; ++i) {
      const bool exists = is_real(a, head, first + i * ROWS + row);
      loaded[i][0] = DenseEight<DENSE>::load<true>(key, exists);
      loaded[i][1] = DenseEight<DENSE>::load<true>(value, exists);
      key += ROWS * a.key.token_stride, value += ROWS * a.value.token_stride, count += exists;
    }
    first += TURN;
    if (first % TILE == 0) first += (SPLITS - 1) * TILE;
#pragma unroll
    for (const auto& token : loaded) {
      float key[8], value[8];
      token[0].widen(key), token[1].widen(value);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += key[i], amaxes[i] = max_keeping_nan(amaxes[i], fabsf(value[i]));
    }
  }

#pragma unroll
  for (int i = 0; i < 8; ++i)
    of_row[row].key_sums[channel + i] = sums[i], of_row[row].value_amaxes[channel + i] = amaxes[i];
  if (channel == 0) of_row[row].count = count;
  __syncthreads();
  if (threadIdx.x >= HEAD) return;
  const ChannelStatistics joined(of_row, ROWS, threadIdx.x);
  Statistics& result = a.statistics[blockIdx.x];
  result.key_sums[threadIdx.x] = joined.key_sum, result.value_amaxes[threadIdx.x] = joined.value_amax;
  if (threadIdx.x == 0) result.count = joined.count;
}

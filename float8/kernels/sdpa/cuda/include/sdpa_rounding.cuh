// What the two kernels that prepare attention's keys and values share.
#pragma once
#include "sdpa_tile.cuh"

// Split i of a head takes tiles i, i + SPLITS and so on. So padding at the end leaves the order of each sum alone.
constexpr int SPLITS = 16;

// Of one split's real keys.
struct Statistics {
  float key_sums[HEAD], value_amaxes[HEAD], count;
};

// Joins one channel of several parts, in their order.
struct ChannelStatistics {
  float key_sum = 0.f, value_amax = 0.f, count = 0.f;

  ChannelStatistics(const Statistics* parts, int part_count, int channel) {
#pragma unroll
    for (int i = 0; i < part_count; ++i) {
      key_sum += parts[i].key_sums[channel], count += parts[i].count;
      value_amax = max_keeping_nan(value_amax, parts[i].value_amaxes[channel]);
    }
  }
};

struct Arguments {
  Tokens key, value;
  const u8* is_real;  // [batch or 1, keys], true for those that some query sees; or null
  Statistics* statistics;  // [batch, heads, SPLITS]
  Tile* tiles;  // [batch, heads, tiles]
  float* value_scales;  // [batch, heads, HEAD]
  int keys, is_real_stride;
};

// Padding is never read, so it may hold anything.
inline bool is_real(const Arguments& a, int head, int key) {
  return key < a.keys && (!a.is_real || a.is_real[i64(head / a.key.heads) * a.is_real_stride + key]);
}

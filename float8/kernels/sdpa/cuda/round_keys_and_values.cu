// Makes one Tile in each thread block: centred keys in int8, and transposed values with a scale for each channel.
//
// Macros: those of sdpa_tile.cuh
#include "sdpa_rounding.cuh"

constexpr int THREADS = 2 * HEAD, KEYS_AT_A_TIME = THREADS / TOKEN_LANES, KEY_PASSES = TILE / KEYS_AT_A_TIME;

inline void round_keys(const Channels (&keys)[KEY_PASSES], const float* means, Tile& tile) {
#pragma unroll
  for (int pass = 0; pass < KEY_PASSES; ++pass) {
    const int key = pass * KEYS_AT_A_TIME + threadIdx.x / TOKEN_LANES, first_channel = threadIdx.x % TOKEN_LANES * 16;
    float centred[16];
    keys[pass].widen(centred);
#pragma unroll
    for (int i = 0; i < 16; ++i) centred[i] -= means[first_channel + i];
    const float scale = round_token(centred, tile.keys, key);
    if (first_channel == 0) tile.key_scales[place_of_key(key)] = scale;
  }
}

// A thread has four channels of 16 keys, so it transposes them in its own registers.
inline int value_group() { return threadIdx.x % 8; }
inline int first_value_channel() { return threadIdx.x / 8 * 4; }

inline void round_values(const uint2 (&values)[16], const float* multipliers, Tile& tile) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int channel = first_value_channel() + i;
    const float multiplier = multipliers[channel];
    const auto of = [&](int key) {
      return DENSE::widen((i < 2 ? values[key].x : values[key].y) >> i % 2 * 16) * multiplier;
    };
    const auto vector = [&](int index) -> uint4& {
      return *reinterpret_cast<uint4*>(tile.values + swizzled<VALUE_ROW_BYTES>(row_of_channel(channel), index));
    };
    if constexpr (IS_FP8) {
      const auto quad = [&](int at) {
        return encode_quad(of(key_at(at)), of(key_at(at + 1)), of(key_at(at + 2)), of(key_at(at + 3)));
      };
      vector(value_group()) = {quad(0), quad(4), quad(8), quad(12)};
    } else {
      const auto pair = [&](int key) { return FP16::narrow_pair(of(key), of(key + 1)); };
      vector(2 * value_group()) = {pair(0), pair(2), pair(4), pair(6)};
      vector(2 * value_group() + 1) = {pair(8), pair(10), pair(12), pair(14)};
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) round_keys_and_values(const Arguments a) {
  __shared__ float means[HEAD], multipliers[HEAD];
  // The last heads come first, since L2 still holds them from the kernel before.
  const int index = gridDim.x - 1 - blockIdx.x, tiles = count_tiles(a.keys);
  const int head = index / tiles, first = index % tiles * TILE;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Channels keys[KEY_PASSES];
#pragma unroll
  for (int pass = 0; pass < KEY_PASSES; ++pass) {
    const int key = first + pass * KEYS_AT_A_TIME + threadIdx.x / TOKEN_LANES;
    keys[pass] = Channels::load(a.key.of_head(head) + key * a.key.token_stride, is_real(a, head, key));
  }
  uint2 values[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int key = first + value_group() * 16 + i;
    const u16* source = a.value.of_head(head) + key * a.value.token_stride + first_value_channel();
    values[i] = is_real(a, head, key) ? *reinterpret_cast<const uint2*>(source) : uint2{0, 0};
  }

  if (threadIdx.x < HEAD) {
    const ChannelStatistics joined(a.statistics + i64(head) * SPLITS, SPLITS, threadIdx.x);
    const Scaling scaling(joined.value_amax, E4M3::LARGEST);
    means[threadIdx.x] = joined.key_sum / fmaxf(joined.count, 1.f), multipliers[threadIdx.x] = scaling.multiplier;
    if (first == 0) a.value_scales[i64(head) * HEAD + threadIdx.x] = scaling.scale;
  }
  __syncthreads();
  round_keys(keys, means, a.tiles[index]);
  round_values(values, multipliers, a.tiles[index]);
}

// Makes one Tile in each thread block: centred keys in int8, and transposed values with a scale for each channel.
//
// Macros: those of sdpa_tile.cuh
#include "sdpa_rounding.cuh"

constexpr int THREADS = 2 * HEAD, KEYS_AT_A_TIME = THREADS / TOKEN_LANES, KEY_PASSES = TILE / KEYS_AT_A_TIME;
constexpr int WARPS = THREADS / 32, SHARING_WARPS = WARPS / 4;

// All of a warp's keys share a scale.
inline int own_scale() { return threadIdx.x / 32 / SHARING_WARPS; }
inline int own_key(int pass) {
  const int place = threadIdx.x / TOKEN_LANES % 8;
  return pass * KEYS_AT_A_TIME + place / 2 * 8 + 2 * own_scale() + place % 2;
}

// reference.sdpa._finer_bits
inline int finer_bits(float own_amax, float shared_amax) {
  const int doublings = (__float_as_int(shared_amax) - __float_as_int(own_amax)) >> 23;
  return own_amax > 0.f && doublings >= 2 ? min(doublings, MOST_FINER_BITS) : 0;
}

inline void round_keys(const Channels (&keys)[KEY_PASSES], const bool (&exists)[KEY_PASSES], const float* means,
                       Tile& tile) {
  __shared__ float amaxes[4][SHARING_WARPS];
  float centred[KEY_PASSES][16], own_amaxes[KEY_PASSES], amax = 0.f;
#pragma unroll
  for (int pass = 0; pass < KEY_PASSES; ++pass) {
    keys[pass].widen(centred[pass]);
    if (exists[pass]) {
#pragma unroll
      for (int i = 0; i < 16; ++i) centred[pass][i] -= means[threadIdx.x % TOKEN_LANES * 16 + i];
    }
    own_amaxes[pass] = max_over_lanes<TOKEN_LANES>(rotate(centred[pass]));
    amax = max_keeping_nan(amax, own_amaxes[pass]);
  }
  amax = max_over_lanes<32>(amax);
  if (threadIdx.x % 32 == 0) amaxes[own_scale()][threadIdx.x / 32 % SHARING_WARPS] = amax;
  __syncthreads();
#pragma unroll
  for (float of_warp : amaxes[own_scale()]) amax = max_keeping_nan(amax, of_warp);
  const Scaling scaling(amax, 127.f);
  if (threadIdx.x % (32 * SHARING_WARPS) == 0) tile.key_scales[own_scale()] = scaling.scale;
  bool has_finer_keys = false;
#pragma unroll
  for (int pass = 0; pass < KEY_PASSES; ++pass) {
    const int key = own_key(pass), bits = finer_bits(own_amaxes[pass], scaling.amax);
    store_token(centred[pass], scaling.multiplier * (1 << bits), tile.keys, key);
    if (threadIdx.x % TOKEN_LANES == 0) tile.key_shifts[own_scale()][key / 8 * 2 + key % 2] = MOST_FINER_BITS - bits;
    has_finer_keys |= bits > 0;
  }
  has_finer_keys = __syncthreads_or(has_finer_keys);
  if (threadIdx.x == 0) tile.has_finer_keys = has_finer_keys;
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
  bool exists[KEY_PASSES];
#pragma unroll
  for (int pass = 0; pass < KEY_PASSES; ++pass) {
    const int key = first + own_key(pass);
    exists[pass] = is_real(a, head, key);
    keys[pass] = Channels::load(a.key.of_head(head) + key * a.key.token_stride, exists[pass]);
  }
  uint2 values[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int key = first + value_group() * 16 + i;
    const u16* source = a.value.of_head(head) + key * a.value.token_stride + first_value_channel();
    values[i] = is_real(a, head, key) ? *reinterpret_cast<const uint2*>(source) : uint2{0, 0};
  }

  const Statistics* splits = a.statistics + i64(head) * SPLITS;
  if (const int channel = threadIdx.x % HEAD; threadIdx.x < HEAD) {
    const ChannelStatistics joined(splits, SPLITS, channel);
    means[channel] = joined.key_sum / fmaxf(joined.count, 1.f);
  } else {
    const Scaling scaling(ChannelStatistics(splits, SPLITS, channel).value_amax, E4M3::LARGEST);
    multipliers[channel] = scaling.multiplier;
    if (first == 0) a.value_scales[i64(head) * HEAD + channel] = scaling.scale;
  }
  __syncthreads();
  round_values(values, multipliers, a.tiles[index]);
  __syncwarp();  // Or ptxas mixes the two, and runs out of registers.
  round_keys(keys, exists, means, a.tiles[index]);
}

// How attention's rounded operands lie in memory, and the rounding of queries and keys to int8.
//
// Macros: DENSE, HEAD (the head size), NARROW (E4M3 or FP16, the format of probabilities and values)
#pragma once
#include "vectors.cuh"

constexpr int TILE = 128;  // keys
constexpr int MOST_FINER_BITS = 9;  // Scores have 21 bits, and must stay far above the lowest integer.
constexpr bool IS_FP8 = is_same<NARROW, E4M3>;
constexpr int VALUE_ROW_BYTES = IS_FP8 ? TILE : 2 * TILE;

// A dense tensor [batch, heads, tokens, HEAD]. Its strides count elements.
struct Tokens {
  u16* data;
  i64 batch_stride, head_stride, token_stride;
  int heads;

  u16* of_head(int index) const { return data + index / heads * batch_stride + index % heads * head_stride; }
};

// A tile lies in global memory just as the tensor cores want it in shared memory, so one linear copy moves it.
struct alignas(128) Tile {
  u8 values[HEAD * VALUE_ROW_BYTES];  // swizzled rows, one for each channel, in the order of row_of_channel
  u8 keys[TILE * HEAD];  // swizzled rows of int8
  float key_scales[4];  // Key i has scale i / 2 % 4, so all the scores of a lane share one.
  // A key that is far below the largest of those has finer codes. The others' scores are shifted up to match.
  u32 has_finer_keys;
  alignas(16) u8 key_shifts[4][TILE / 4];
};

inline int count_tiles(int keys) { return (keys + TILE - 1) / TILE; }

// The offset of a row's 16-byte vector. Eight neighbouring rows keep it in different banks, as TMA's swizzle would.
template <int ROW_BYTES>
inline u32 swizzled(u32 row, u32 vector) {
  return row * ROW_BYTES + 16 * (vector ^ (ROW_BYTES == 64 ? row / 2 % 4 : row % 8));
}

// Of 16 keys, a lane gets the scores of 2i, 2i + 1, 2i + 8 and 2i + 9, but an fp8 product wants four neighbours.
// So those four keys are stored as neighbours.
constexpr int key_at(int place) { return place / 16 * 16 + place / 4 % 4 * 2 + place / 2 % 2 * 8 + place % 2; }

// In this order, a lane's results are runs of eight channels, each of which it stores at once.
inline int row_of_channel(int channel) {
  return channel / 32 * 32 + channel / 2 % 4 * 8 + channel / 8 % 4 * 2 + channel % 2;
}

// reference.sdpa._scaled
struct Scaling {
  float amax, multiplier, scale;

  Scaling(float of_values, float largest) {
    amax = is_finite(of_values) ? fmaxf(of_values, power_of_two(-100)) : not_a_number();
    multiplier = largest / amax, scale = amax / largest;
  }
};

// Neighbouring lanes share a token, and each holds 16 of its channels.
constexpr int TOKEN_LANES = HEAD / 16;

struct Channels {
  DenseEight<DENSE> low, high;

  static Channels load(const u16* token, bool exists) {
    const u16* own = token + threadIdx.x % TOKEN_LANES * 16;
    return {DenseEight<DENSE>::load<true>(own, exists), DenseEight<DENSE>::load<true>(own + 8, exists)};
  }

  void widen(float (&values)[16]) const {
    float halves[2][8];
    low.widen(halves[0]), high.widen(halves[1]);
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = halves[i / 8][i % 8];
  }
};

// reference.sdpa._rotated. It returns the amax of the result.
inline float rotate(float (&values)[16]) {
#pragma unroll
  for (int distance = 1; distance < 16; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i & distance) continue;
      const float first = values[i], second = values[i + distance];
      values[i] = first + second, values[i + distance] = first - second;
    }
  }
  float amax = 0.f;
#pragma unroll
  for (float value : values) amax = max_keeping_nan(amax, fabsf(value));
  return amax;
}

// Stores the lane's part of a token in int8, as a row of `rows`.
inline void store_token(const float (&values)[16], float multiplier, u8* rows, int row) {
  // After this sum, the lowest byte of a float is the nearest integer.
  const auto code = [&](int i) { return __float_as_uint(values[i] * multiplier + 1.5f * power_of_two(23)); };
  const auto quad = [&](int i) {
    return pick_bytes<0x5410>(pick_bytes<0x40>(code(i), code(i + 1)), pick_bytes<0x40>(code(i + 2), code(i + 3)));
  };
  u8* target = rows + swizzled<HEAD>(row, threadIdx.x % TOKEN_LANES);
  *reinterpret_cast<uint4*>(target) = {quad(0), quad(4), quad(8), quad(12)};
}

// Four values in e4m3, from sm89 on.
inline u32 encode_quad(float first, float second, float third, float fourth) {
  u32 quad;
  asm("{ .reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\ncvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(quad)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return quad;
}

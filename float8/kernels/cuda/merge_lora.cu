// Adds low-rank updates to an fp8 weight, bit for bit as reference.merge_lora, and never stores a dense value.
// It runs twice: first to find the amax of each block of scales, and then to grow the scales and round.
//
// A block of threads owns a ROWS x COLUMNS tile, and a thread OWN_ROWS rows of eight columns. The factors pass
// through shared memory, SLICE ranks at a time.
//
// Macros: DENSE, FP8   the types of the factors and of the weight
//         FINDS_AMAX   which of the two passes this is
//         ALIGNED      every row and every block of scales starts and ends on a whole vector of eight
#include "stochastic.cuh"
#include "vectors.cuh"

struct Adapter {
  const DENSE::Bits *up, *down;
  int rank;
  float strength;
};

struct Arguments {
  const u8* codes;
  const float* scale;
  u32* amax;  // the bits of floats that are not negative, which sort as the floats do, NaN last
  u8* new_codes;
  float* new_scale;
  const u64* seed;
  i64 first_index;
  u32 rows, columns, block_rows, block_columns, grid_columns, adapter_count;
  Adapter adapters[64];
};

constexpr int THREADS = 256, OWN_ROWS = 4, SLICE = 16;
constexpr int LANES_PER_ROW = 16, COLUMNS = LANES_PER_ROW * 8, ROWS = THREADS / LANES_PER_ROW * OWN_ROWS;
// A thread's eight columns share one scale, or else each looks up its own.
constexpr int SCALES = ALIGNED ? 1 : 8;

using Values = float[OWN_ROWS][8];

struct alignas(16) Factors {
  float up[SLICE][ROWS + 4];
  float4 down[SLICE][2][LANES_PER_ROW];  // by halves of eight columns, so that neighbouring lanes read neighbours
};

// Ranks, rows and columns past the end are zeros, which change no sum.
inline void stage(Factors& f, const Arguments& a, const Adapter& adapter, int first_rank, u32 first_row, u32 first_column) {
  static_assert(THREADS == SLICE * LANES_PER_ROW);
  const int lane = threadIdx.x % LANES_PER_ROW, group = threadIdx.x / LANES_PER_ROW;
  const i64 column = first_column + lane * 8, count = first_rank + group < adapter.rank ? a.columns - column : 0;
  const auto down = DenseEight<DENSE>::load<ALIGNED>(adapter.down + i64(first_rank + group) * a.columns + column, count);
  float ups[OWN_ROWS];
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) {
    const u32 row = first_row + group * OWN_ROWS + r;
    const bool exists = row < a.rows && first_rank + lane < adapter.rank;
    ups[r] = DENSE::widen(exists ? adapter.up[i64(row) * adapter.rank + first_rank + lane] : 0);
  }
  float v[8];
  down.widen(v);
  __syncthreads();  // until everyone has used the last slice
  f.down[group][0][lane] = {v[0], v[1], v[2], v[3]};
  f.down[group][1][lane] = {v[4], v[5], v[6], v[7]};
  *reinterpret_cast<float4*>(&f.up[lane][group * OWN_ROWS]) = {ups[0], ups[1], ups[2], ups[3]};
  __syncthreads();
}

inline void add_products(Values& update, const Factors& f) {
  const int lane = threadIdx.x % LANES_PER_ROW, group = threadIdx.x / LANES_PER_ROW;
#pragma unroll
  for (int rank = 0; rank < SLICE; ++rank) {
    const float4 u = *reinterpret_cast<const float4*>(&f.up[rank][group * OWN_ROWS]);
    const float4 left = f.down[rank][0][lane], right = f.down[rank][1][lane];
    const float ups[OWN_ROWS] = {u.x, u.y, u.z, u.w};
    const float downs[8] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < 8; ++i)  // the product of two 16-bit floats is exact, so fusing it changes nothing
        update[r][i] = is_same<DENSE, FP32> ? update[r][i] + ups[r] * downs[i] : fmaf(ups[r], downs[i], update[r][i]);
  }
}

inline float amax_of(const float* values, int count) {
  float amax = 0.f;
#pragma unroll
  for (int i = 0; i < count; ++i) amax = max_keeping_nan(amax, fabsf(values[i]));
  return amax;
}

// reference.grown_scale
inline float grown_scale(float scale, float amax) {
  const bool covers = amax <= scale * FP8::LARGEST && scale > 0.f;
  return covers ? scale : scale_for<FP8>(amax, 0.f, amax);
}

extern "C" __global__ void __launch_bounds__(THREADS, ALIGNED ? 2 : 1) merge_lora(const __grid_constant__ Arguments a) {
  __shared__ Factors factors;
  const u32 tiles_per_row = (a.columns + COLUMNS - 1) / COLUMNS;
  const u32 first_row = blockIdx.x / tiles_per_row * ROWS, first_column = blockIdx.x % tiles_per_row * COLUMNS;
  const u32 own_row = first_row + threadIdx.x / LANES_PER_ROW * OWN_ROWS;
  const u32 column = first_column + threadIdx.x % LANES_PER_ROW * 8;
  const auto count_in = [&](int r) { return own_row + r < a.rows ? int(a.columns - column) : 0; };
  const auto offset_of = [&](int r) { return i64(own_row + r) * a.columns + column; };
  const auto block_of = [&](int r, int s) {
    return i64(min(own_row + r, a.rows - 1) / a.block_rows) * a.grid_columns + min(column + s, a.columns - 1) / a.block_columns;
  };
  wait_for_previous_kernel();

  Values values;
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) {
    decode_eight<FP8>(load_codes<ALIGNED>(a.codes + offset_of(r), count_in(r)), values[r]);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[r][i] *= a.scale[block_of(r, i % SCALES)];
  }

  for (u32 index = 0; index < a.adapter_count; ++index) {
    const Adapter& adapter = a.adapters[index];
    Values update = {};
#pragma unroll 1
    for (int rank = 0; rank < adapter.rank; rank += SLICE) {
      stage(factors, a, adapter, rank, first_row, first_column);
      add_products(update, factors);
    }
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < 8; ++i) values[r][i] += update[r][i] * adapter.strength;
  }

#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) {
#pragma unroll
    for (int s = 0; s < SCALES; ++s) {
      if (s >= count_in(r)) continue;
      const i64 block = block_of(r, s);
      const float old_scale = a.scale[block];
      if constexpr (FINDS_AMAX) {
        // Only what the old scale cannot hold matters, and that is rare, so the atomics are too.
        const float amax = amax_of(values[r] + s, 8 / SCALES);
        if (!(amax <= old_scale * FP8::LARGEST)) atomicMax(a.amax + block, __float_as_uint(amax));
      } else {
        const float scale = grown_scale(old_scale, __uint_as_float(a.amax[block]));
        a.new_scale[block] = scale;
        if constexpr (ALIGNED) Divisor(scale, scale * FP8::LARGEST).divide(values[r]);
        else values[r][s] /= scale;
      }
    }
    if constexpr (!FINDS_AMAX) {
      const uint4 random = random_for_eight<ALIGNED>(a.first_index + offset_of(r), *a.seed);
      store_codes<ALIGNED>(a.new_codes + offset_of(r), count_in(r), encode_eight_stochastic<FP8>(values[r], random));
    }
  }
}

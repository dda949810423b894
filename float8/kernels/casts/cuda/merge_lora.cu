// The second pass of a merge: adds the updates and rounds, bit for bit as reference.merge_lora, and never stores a
// dense value. Tensor cores would be faster, but no other device could repeat their sums.
//
// A block of threads owns a ROWS x COLUMNS tile, and a thread OWN_ROWS rows of eight columns. The factors pass
// through shared memory, SLICE ranks at a time.
//
// Macros: those of lora.cuh, and
//         OWN_ROWS   8 or 4
//         SEVERAL    there is more than one adapter
#include "lora.cuh"
#include "stochastic.cuh"

constexpr int THREADS = 128, SLICE = 16, LANES_PER_ROW = 16, GROUPS = THREADS / LANES_PER_ROW;
constexpr int COLUMNS = LANES_PER_ROW * 8, ROWS = GROUPS * OWN_ROWS;
using Values = float[OWN_ROWS][8];

struct Factors {
  float4 up[SLICE][ROWS / 4 + 1];
  float4 down[SLICE][2][LANES_PER_ROW];  // by halves of eight columns, so that neighbouring lanes read neighbours
};

// A thread's part of the weight.
struct Place {
  const u32 lane = threadIdx.x % LANES_PER_ROW, group = threadIdx.x / LANES_PER_ROW;
  u32 row, column;

  explicit Place(const Arguments& a) {
    const u32 tiles_per_row = (a.columns + COLUMNS - 1) / COLUMNS;
    row = blockIdx.x / tiles_per_row * ROWS + group * OWN_ROWS,
    column = blockIdx.x % tiles_per_row * COLUMNS + lane * 8;
  }

  int columns_left(const Arguments& a) const { return a.columns - column; }
};

// Ranks, rows and columns past the end are zeros, which change no sum.
inline void stage(Factors& f, const Arguments& a, const Adapter& adapter, int first_rank, const Place& me) {
  static_assert(SLICE == LANES_PER_ROW);
  DenseEight<DENSE> downs[SLICE / GROUPS];
#pragma unroll
  for (int i = 0; i < SLICE / GROUPS; ++i) {
    const int rank = first_rank + me.group + i * GROUPS;
    downs[i] = downs[i].load<ALIGNED>(adapter.down + i64(rank) * a.columns + me.column,
                                      rank < adapter.rank ? me.columns_left(a) : 0);
  }
  const DENSE::Bits* up = adapter.up + i64(me.row) * adapter.rank + first_rank + me.lane;
  const int up_rows = first_rank + me.lane < adapter.rank ? a.rows - me.row : 0;
  float ups[OWN_ROWS];
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r, up += adapter.rank) ups[r] = DENSE::widen(r < up_rows ? *up : 0);

  __syncthreads();  // until everyone has used the last slice
#pragma unroll
  for (int i = 0; i < SLICE / GROUPS; ++i) {
    float v[8];
    downs[i].widen(v);
    f.down[me.group + i * GROUPS][0][me.lane] = {v[0], v[1], v[2], v[3]};
    f.down[me.group + i * GROUPS][1][me.lane] = {v[4], v[5], v[6], v[7]};
  }
#pragma unroll
  for (int r = 0; r < OWN_ROWS; r += 4)
    f.up[me.lane][(me.group * OWN_ROWS + r) / 4] = {ups[r], ups[r + 1], ups[r + 2], ups[r + 3]};
  __syncthreads();
}

// up @ down, summed rank by rank.
inline void multiply(Values& update, Factors& f, const Arguments& a, const Adapter& adapter, const Place& me) {
#pragma unroll 1
  for (int first_rank = 0; first_rank < adapter.rank; first_rank += SLICE) {
    stage(f, a, adapter, first_rank, me);
#pragma unroll
    for (int rank = 0; rank < SLICE; ++rank) {
      const float4 left = f.down[rank][0][me.lane], right = f.down[rank][1][me.lane];
      const float downs[8] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) {
        const float4 ups = f.up[rank][me.group * (OWN_ROWS / 4) + r / 4];
        const float up = r % 4 == 0 ? ups.x : r % 4 == 1 ? ups.y : r % 4 == 2 ? ups.z : ups.w;
#pragma unroll
        for (int i = 0; i < 8; ++i) update[r][i] = add_product(update[r][i], up, downs[i]);
      }
    }
  }
}

// 1 / scale rounded as IEEE division does, for a scale in [2^-126, 2^126), without the compiler's branches for the
// rest.
inline float reciprocal_of_normal(float scale) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(scale));
  return fmaf(estimate, fmaf(-scale, estimate, 1.f), estimate);
}

// Only a scale that was grown for other values can be too small. NaN shows that, where a wrapped code would not.
inline bool overflows(const float (&values)[8]) {
  float amax = 0.f;
#pragma unroll
  for (const float value : values) amax = fmaxf(amax, fabsf(value));
  return amax > FP8::LARGEST * 1.00001f;
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) merge_lora(const __grid_constant__ Arguments a) {
  __shared__ Factors factors;
  const Place me(a);
  // Threads past the end repeat the work of the last row and columns, and store nothing.
  const u32 column = min(me.column, (a.columns - 1) / 8 * 8);
  const auto row_at = [&](int r) { return min(me.row + r, a.rows - 1); };
  const auto offset_at = [&](int r) { return u64(row_at(r)) * a.columns + column; };
  const auto block_at = [&](int r, int i) {
    return block_of(a, row_at(BLOCK_ROWS % OWN_ROWS ? r : 0), ALIGNED ? column : min(column + i, a.columns - 1));
  };
  wait_for_previous_kernel();

#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) prefetch_to_l1(a.codes + offset_at(r));  // registers are too few to hold them
  prefetch_to_l1(a.scale + block_at(0, 0)), prefetch_to_l1(a.new_scale + block_at(0, 0)), prefetch_to_l1(a.seed);

  Values values = {};
  multiply(values, factors, a, a.adapters[0], me);
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) {
    float weights[8];
    decode_eight<FP8>(load_codes<ALIGNED>(a.codes + offset_at(r), count_from(a, column)), weights);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[r][i] = weights[i] * a.scale[block_at(r, i)] + values[r][i] * a.adapters[0].strength;
  }
  for (u32 index = 1; SEVERAL && index < a.adapter_count; ++index) {
    Values update = {};
    multiply(update, factors, a, a.adapters[index], me);
#pragma unroll
    for (int i = 0; i < 8 * OWN_ROWS; ++i) values[i / 8][i % 8] += update[i / 8][i % 8] * a.adapters[index].strength;
  }

  const u64 seed = *a.seed;
#pragma unroll
  for (int i = 0; i < 8 * OWN_ROWS; ++i)
    values[i / 8][i % 8] *= reciprocal_of_normal(a.new_scale[block_at(i / 8, i % 8)]);
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) {
    uint2 codes =
        encode_eight_stochastic<FP8, true>(values[r], random_for_eight<ALIGNED>(a.first_index + offset_at(r), seed));
    if (overflows(values[r])) codes.x = codes.y = FP8::NAN_CODE * 0x01010101u;
    store_codes<ALIGNED>(a.new_codes + offset_at(r), me.row + r < a.rows ? me.columns_left(a) : 0, codes);
  }
}

// A step of AdamW on contiguous matrices [rows, columns], in place. A team of threads takes a tile. It first reads the
// tile's codes alone, to give their scale room for the longest possible step, and then streams through all the rest.
//
// Macros: WEIGHT, GRADIENT  their types
//         SCALES            NONE for a dense weight, or OWN if each tile has a scale. For one scale to a matrix, a
//                           launch with MEASURE finds the largest codes, and one with SHARED takes the step
//         TEAM              threads per tile: a power of two
//         ONE_ROW           a tile has one row
//         ALIGNED           every row of a tile starts and ends on a whole vector
#include "adamw_value.cuh"
#include "stochastic.cuh"
#include "vectors.cuh"

struct Arguments {
  u8* weight;
  const GRADIENT::Bits* grad;
  u8 *low_bytes, *middle_bytes, *high_bytes;
  float* scale;
  const float* old_scale;
  u32* largest_codes;
  const Coefficients* coefficients;
  const u64* seed;
  i64 rows, columns;
  u32 tile_rows, tile_columns, tiles_down, tiles_across, tiles;
};

enum Scales { NONE, OWN, MEASURE, SHARED };
constexpr int THREADS = 128, WEIGHT_BYTES = WeightFormat<WEIGHT>::BYTES;

struct Tile {
  u32 number, matrix, rows, columns;
  i64 start, stride;

  explicit Tile(const Arguments& a) : number(blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM), stride(a.columns) {
    const u32 band = number / a.tiles_across;
    const i64 row = i64(band % a.tiles_down) * a.tile_rows, column = i64(number % a.tiles_across) * a.tile_columns;
    matrix = band / a.tiles_down;
    rows = number < a.tiles ? min(i64(a.tile_rows), a.rows - row) : 0;  // spare teams stay for the reduction
    columns = min(i64(a.tile_columns), a.columns - column);
    start = (matrix * a.rows + row) * a.columns + column;
  }

  // Calls `visit` with the index of each of this thread's vectors, and the number of values from there to the edge.
  template <class Visit>
  void for_each_vector(Visit visit) const {
    const u32 vectors_per_row = (columns + 7) / 8;
#pragma unroll 1
    for (u32 vector = threadIdx.x % TEAM; vector < rows * vectors_per_row; vector += TEAM) {
      const u32 row = ONE_ROW ? 0 : vector / vectors_per_row, column = (vector - row * vectors_per_row) * 8;
      visit(start + row * stride + column, ALIGNED ? 8 : int(columns - column));
    }
  }
};

template <int BYTES> struct Unsigned { using Type = u32; };
template <> struct Unsigned<1> { using Type = u8; };
template <> struct Unsigned<2> { using Type = u16; };

// The bits of eight consecutive elements, of which the first `count` exist.
template <int BYTES>
struct alignas(BYTES == 1 ? 8 : 16) Eight {
  using Element = typename Unsigned<BYTES>::Type;
  static constexpr int PER_WORD = 4 / BYTES;
  u32 words[2 * BYTES];

  u32 operator[](int i) const {
    if constexpr (BYTES == 1) return __byte_perm(words[i / 4], 0, 0x4440 + i % 4);
    return Element(words[i / PER_WORD] >> (i % PER_WORD * 8 * BYTES));
  }
  void fill_in(int i, u32 bits) { words[i / PER_WORD] += bits * (1u << i % PER_WORD * 8 * BYTES); }

  static Eight load(const u8* tensor, i64 index, int count) {
    const Element* source = reinterpret_cast<const Element*>(tensor) + index;
    if constexpr (ALIGNED) return *reinterpret_cast<const Eight*>(source);
    Eight eight = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < count) eight.fill_in(i, source[i]);
    return eight;
  }

  void store(u8* tensor, i64 index, int count) const {
    Element* target = reinterpret_cast<Element*>(tensor) + index;
    if constexpr (ALIGNED) {
      *reinterpret_cast<Eight*>(target) = *this;
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (i < count) target[i] = (*this)[i];
    }
  }
};

// Gives each value's three bytes of state as the low bytes of a word.
inline void join_planes(Eight<1> low, Eight<1> middle, Eight<1> high, u32 (&words)[8]) {
#pragma unroll
  for (int quad = 0; quad < 2; ++quad) {
    const u32 early = pick_bytes<0x5140>(low.words[quad], middle.words[quad]);
    const u32 late = pick_bytes<0x7362>(low.words[quad], middle.words[quad]);
    u32* four = words + 4 * quad;
    four[0] = pick_bytes<0x410>(early, high.words[quad]), four[1] = pick_bytes<0x532>(early, high.words[quad]);
    four[2] = pick_bytes<0x610>(late, high.words[quad]), four[3] = pick_bytes<0x732>(late, high.words[quad]);
  }
}

inline void split_planes(const u32 (&words)[8], Eight<1>& low, Eight<1>& middle, Eight<1>& high) {
#pragma unroll
  for (int quad = 0; quad < 2; ++quad) {
    const u32* four = words + 4 * quad;
    const u32 early = pick_bytes<0x5140>(four[0], four[1]), late = pick_bytes<0x5140>(four[2], four[3]);
    low.words[quad] = pick_bytes<0x5410>(early, late), middle.words[quad] = pick_bytes<0x7632>(early, late);
    high.words[quad] = pick_bytes<0x5410>(pick_bytes<0x62>(four[0], four[1]), pick_bytes<0x62>(four[2], four[3]));
  }
}

template <class Type>
inline bool may_hold_nan_or_inf(Eight<WEIGHT_BYTES> weights) {
  if constexpr (WeightFormat<Type>::BYTES > 1) return true;
  else return (Type::nonfinite_marks(weights.words[0]) | Type::nonfinite_marks(weights.words[1])) & SIGN_BITS;
}

// Codes without their signs sort as their magnitudes do. Those of NaN and inf do not count.
template <class Fp8>
inline u32 largest_code(const Arguments& a, const Tile& tile) {
  u32 halves = 0;  // the upper byte of each half is the largest so far
  tile.for_each_vector([&](i64 index, int count) {
    const Eight<1> eight = Eight<1>::load(a.weight, index, count);
#pragma unroll
    for (const u32 quad : eight.words) {
      const u32 codes = quad & ~SIGN_BITS;
      const u32 finite = codes & ~pick_bytes<0xba98>(codes + (0x7f - WeightFormat<Fp8>::LARGEST_CODE) * 0x01010101u);
      halves = __vmaxu2(halves, __vmaxu2(finite, finite << 8));
    }
  });
  u32 largest = max(halves, halves << 16) >> 24;
#pragma unroll
  for (int distance = 1; distance < min(TEAM, 32); distance *= 2)
    largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));

  __shared__ u32 largest_of_warp[THREADS / 32];
  if (TEAM > 32 && threadIdx.x % 32 == 0) largest_of_warp[threadIdx.x / 32] = largest;
  __syncthreads();  // after it, a whole team has also read the scale that its first thread replaces
#pragma unroll
  for (int warp = 0; TEAM > 32 && warp < TEAM / 32; ++warp)
    largest = max(largest, largest_of_warp[threadIdx.x / TEAM * (TEAM / 32) + warp]);
  return largest;
}

// reference.adamw.scale_with_room
template <class Fp8>
inline float scale_with_room(float scale, u32 largest_code, const Coefficients& c) {
  const float needed = WeightFormat<Fp8>::widen(largest_code) * scale + fabsf(c.step_size) * LARGEST_RATIO;
  const float tight = scale_for<Fp8>(needed, 0.f, needed);
  if (!(scale > SMALLEST_SCALE && is_finite(needed))) return tight;
  if (needed <= scale * Fp8::LARGEST) return scale;
  const float near_tight = __uint_as_float(__float_as_uint(scale) & 0x7fffffu | __float_as_uint(tight) & 0x7f800000u);
  return needed <= near_tight * Fp8::LARGEST ? near_tight : 2.f * near_tight;
}

inline void step_tile(const Arguments& a, const Tile& tile, const Coefficients& c, float shrinkage, float step_size) {
  const u64 seed = *a.seed;
  tile.for_each_vector([&](i64 index, int count) {
    const auto weights = Eight<WEIGHT_BYTES>::load(a.weight, index, count);
    const auto low = Eight<1>::load(a.low_bytes, index, count), middle = Eight<1>::load(a.middle_bytes, index, count),
               high = Eight<1>::load(a.high_bytes, index, count);
    float grads[8];
    DenseEight<GRADIENT>::load<ALIGNED>(a.grad + index, count).widen(grads);
    const uint4 drawn = random_for_eight<ALIGNED>(index, seed);
    const u32 random[4] = {drawn.x, drawn.y, drawn.z, drawn.w};

    u32 words[8], bits[8];
    join_planes(low, middle, high, words);
    Moments moments[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) moments[i] = Moments(words[i], grads[i], c);
    float ratios[8];
    find_ratios(moments, c.eps, ratios);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 noise = (i % 2 ? random[i / 2] & 0xffff0000u : random[i / 2] << 16) | 0x8000;
      u32 remainder = words[i] & REMAINDER_MASK;
      bits[i] = weights[i];
      step_weight<WEIGHT>(bits[i], remainder, shrinkage, ratios[i] * step_size, c.decay, noise);
      words[i] = moments[i].codes(noise) * (1 << REMAINDER_BITS) + remainder;
    }
    if (may_hold_nan_or_inf<WEIGHT>(weights)) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (!is_number<WEIGHT>(weights[i])) bits[i] = weights[i], words[i] &= ~REMAINDER_MASK;
    }
    Eight<WEIGHT_BYTES> new_weights = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) new_weights.fill_in(i, bits[i]);
    Eight<1> new_low, new_middle, new_high;
    split_planes(words, new_low, new_middle, new_high);
    new_weights.store(a.weight, index, count);
    new_low.store(a.low_bytes, index, count);
    new_middle.store(a.middle_bytes, index, count);
    new_high.store(a.high_bytes, index, count);
  });
}

template <class Type>
inline void step(const Arguments& a, const Tile& tile, const Coefficients& c) {
  const bool leads_team = threadIdx.x % TEAM == 0 && tile.rows > 0;
  if constexpr (WeightFormat<Type>::BYTES > 1) {
    step_tile(a, tile, c, 1.f, c.step_size);
  } else if constexpr (SCALES == MEASURE) {
    const u32 largest = largest_code<Type>(a, tile);
    if (leads_team) atomicMax(a.largest_codes + tile.matrix, largest);
  } else {
    const u32 block = SCALES == OWN ? tile.number : tile.matrix;
    const float old_scale = tile.rows > 0 ? a.old_scale[block] : 1.f;
    const u32 largest = SCALES == OWN ? largest_code<Type>(a, tile) : a.largest_codes[block];
    const float scale = copysignf(scale_with_room<Type>(fabsf(old_scale), largest, c), old_scale);
    if (leads_team && (SCALES == OWN || tile.number % a.tiles_across == 0)) a.scale[block] = scale;
    step_tile(a, tile, c, old_scale / scale, c.step_size / scale);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) adamw(const Arguments a) {
  const Tile tile(a);
  wait_for_previous_kernel();
  const Coefficients c = *a.coefficients;
  if (c.is_taken != 0.f) step<WEIGHT>(a, tile, c);
}

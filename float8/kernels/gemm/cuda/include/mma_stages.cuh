// The stages of mma_gemm.cu in shared memory: their layout, and how they are filled. That file lists the macros.
#pragma once
#include "mma_widening.cuh"
#include "scale_stream.cuh"

constexpr int STEP = K_WARPS * RUN, ROWS = ROW_WARPS * TILES * 16, X_ROWS = X_WARPS * X_TILES * 8;
constexpr int TILE_WARPS = ROW_WARPS * X_WARPS, MMA_THREADS = TILE_WARPS * K_WARPS * 32;
constexpr int THREADS = LOAD_WARPS * 32 + MMA_THREADS;
constexpr int LOAD_THREADS = LOAD_WARPS ? LOAD_WARPS * 32 : THREADS;  // the block's first

// In MXFP8 the scales change halfway through a run. A stage holds STEP_SCALES of them for each row.
constexpr int RUN_SCALES = X_IS_FP8 && BLOCK_COLUMNS == RUN / 2 ? 2 : 1, STEP_SCALES = K_WARPS * RUN_SCALES;

// The bytes in a row of each operand, and the offsets of a stage's parts.
constexpr u32 WEIGHT_PITCH = STEP * (WIDE_STAGES ? 2 : 1), X_PITCH = STEP * (X_IS_FP8 ? 1 : 2);
constexpr u32 X_OFFSET = ROWS * WEIGHT_PITCH, SCALE_OFFSET = X_OFFSET + X_ROWS * X_PITCH;
constexpr u32 X_SCALE_OFFSET = SCALE_OFFSET + BLOCK_SCALES * !WIDE_STAGES * 4 * STEP_SCALES * ROWS / SCALE_ROWS;
constexpr u32 STAGE_BYTES = (X_SCALE_OFFSET + BLOCK_SCALES * X_IS_FP8 * 4 * STEP_SCALES * X_ROWS + 127) / 128 * 128;

// Lanes that load together read two, four or eight rows. These swizzles send their vectors to different banks.
inline u32 weight_offset(u32 row, u32 vector) {
  const u32 swizzle = WIDE_STAGES ? row / 2 % 8 : row / 2 % 2 * 4 + row / 4 % 2 * 2 + row / 8 % 2;
  return (row * WEIGHT_PITCH + 16 * vector) ^ 16 * swizzle;
}

inline u32 x_offset(u32 row, u32 vector) {
  const u32 swizzle = !X_IS_FP8 && !WIDE_STAGES ? row % 2 * 5 : X_PITCH < 128 ? row / 2 % 4 : row % 8;
  return X_OFFSET + row * X_PITCH + 16 * (vector ^ swizzle);
}

// One turn of the main loop.
struct Stage {
  u32 address;  // of the stage to multiply
  u32 spare;    // the one that everyone has just left
  int column;   // the first of those in the stage to multiply

  static Stage first(u32 memory) { return {memory, memory + (STAGES - 1) * STAGE_BYTES, 0}; }

  Stage next(u32 memory) const {
    const u32 following = address == first(memory).spare ? memory : address + STAGE_BYTES;
    return {STAGES == 2 ? spare : following, address, column + STEP};
  }

  int spare_column() const { return column + (STAGES - 1) * STEP; }
};

// One instruction, which the compiler does not take apart and combine with others.
template <class Value>
inline const Value* plus_bytes(const Value* address, u32 count, u32 size) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(size));
  return address;
}

// A tile's rows of one operand in global memory.
struct Rows {
  const u8* first;
  u32 stride;
  int count;  // up to the end of the matrix, or of the group
};

// A thread's share of copying one operand into the stages: the same vector of each line of every PASS_ROWS-th row.
// Rows past the end stay unfilled, since they only reach sums that nobody stores. Columns past the end become zeros.
template <int TILE_ROWS, int PITCH, u32 OFFSET(u32, u32)>
struct Copier {
  static constexpr int VALUE_BYTES = PITCH / STEP, LINE_BYTES = PITCH < 128 ? PITCH : 128;
  static constexpr int VECTORS = LINE_BYTES / 16, PASS_ROWS = LOAD_THREADS / VECTORS;
  static_assert(PASS_ROWS % 16 == 0, "each pass must have the swizzle of the first");
  const u32 row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS, target = kept(OFFSET(row, vector)), stride;
  const int rows_left, end_column;
  const u8* source;

  Copier(Rows rows, int k)
      : stride(rows.stride),
        rows_left(min(rows.count, TILE_ROWS) - int(row)),
        end_column(kept(k - int(16 / VALUE_BYTES * vector))),
        source(kept(rows.first + wide_product(row, stride) + 16 * vector)) {}

  void fill(u32 stage, int column) const {
    const u8* first = plus_bytes(source, column, VALUE_BYTES);
#pragma unroll
    for (int line = 0; line < PITCH; line += LINE_BYTES) {
      const bool has_columns = column + line / VALUE_BYTES < end_column;
      const int rows_to_read = has_columns ? rows_left : 0;
#pragma unroll
      for (int rows = 0; rows < TILE_ROWS; rows += PASS_ROWS) {
        const u32 address = stage + target + rows * PITCH + line;
        const u8* own = plus_bytes(first, stride, rows) + line;
        // The wide loop has no registers for a predicate for each row, so there those past the end become zeros too.
        if constexpr (WIDE_STAGES) copy_sixteen_bytes_if(true, address, own, rows < rows_to_read);
        else copy_sixteen_bytes_if(rows < rows_left, address, own, has_columns);
      }
    }
  }
};

#if WIDE_STAGES
// A thread's share of filling the stages. It widens 16 codes of two neighbouring weight rows, a step after it has
// loaded them. Rows past the end repeat the last two. Columns past the end repeat the last step's, and meet zeros of x.
struct Loader {
  static_assert(ROWS * STEP == 32 * THREADS && STEP == 64 && STAGES == 2 && !LOAD_WARPS);
  const Matmul& a;
  const Copier<X_ROWS, X_PITCH, x_offset> xs;
  const u32 row = threadIdx.x / 4 * 2, own_column = threadIdx.x % 4 * 16, stride;
  const u32 target = kept(weight_offset(row, own_column / 8));
  const int end_column = kept(a.k - int(own_column));
  const u8* source;
  const float* scale_sources[2];
  uint4 codes[2] = {};
  float scales[2] = {};
  u32 nonfinite[2] = {};

  template <class ScalesOfRow, class ScalesOfX>
  Loader(const Matmul& a, Rows weight, Rows x, ScalesOfRow scales_of, ScalesOfX, int)
      : a(a),
        xs(x, a.k),
        stride(weight.stride),
        source(kept(weight.first + wide_product(min(int(row), weight.count - 2), stride) + own_column)),
        scale_sources{kept(scales_of(row)), kept(scales_of(row + 1))} {}

  void start(u32 stage) { load_codes(0), copy_x(stage, 0); }

  void copy_x(u32 stage, int column) const { xs.fill(stage, column), commit_copies(); }

  void load_codes(int column) {
    const u32 block = u32(column) / (BLOCK_SCALES ? BLOCK_COLUMNS : 1);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (BLOCK_SCALES && (r == 0 || SCALE_ROWS == 1))
        load_if(column < end_column, scales[r], plus_bytes(scale_sources[r], 4 * block, a.scale_column_stride));
      load_if(column < end_column, codes[r], plus_bytes(plus_bytes(source, column, 1), stride, r));
    }
  }

  // Stores the codes that it has, and loads those of the step after them.
  void widen(u32 stage, int column) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float scale = scales[SCALE_ROWS == 1 ? r : 0];
      const u32 address = stage + r * WEIGHT_PITCH;
      store_shared(address + target, widen_quad(codes[r].x, scale), widen_quad(codes[r].y, scale));
      store_shared(address + (target ^ 16), widen_quad(codes[r].z, scale), widen_quad(codes[r].w, scale));
      nonfinite[r] |= nonfinite_marks(codes[r]);
    }
    load_codes(column + STEP);
  }

  static void load_if(bool is_wanted, uint4& v, const u8* source) {
    asm volatile("{ .reg .pred wanted;\nsetp.ne.u32 wanted, %5, 0;\n"
                 "@wanted ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "l"(source), "r"(u32(is_wanted))
                 : "memory");
  }

  static void load_if(bool is_wanted, float& value, const float* source) {
    asm volatile("{ .reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted ld.global.f32 %0, [%1]; }"
                 : "+f"(value)
                 : "l"(source), "r"(u32(is_wanted))
                 : "memory");
  }

  static void store_shared(u32 address, uint2 first, uint2 second) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(first.x), "r"(first.y), "r"(second.x),
                 "r"(second.y)
                 : "memory");
  }
};
#else
// A thread's share of filling the stages. Copies of one word are slow, so rows that share a scale share its copy.
struct Loader {
  const Matmul& a;
  const Copier<ROWS, WEIGHT_PITCH, weight_offset> weights;
  const Copier<X_ROWS, X_PITCH, x_offset> xs;
  ScaleStream<LOAD_THREADS, ROWS / SCALE_ROWS, STEP_SCALES, RUN / RUN_SCALES> scales;
  ScaleStream<LOAD_THREADS, X_ROWS, STEP_SCALES, RUN / RUN_SCALES> x_scales;
  const int x_scale_column_stride;

  template <class ScalesOfRow, class ScalesOfX>
  Loader(const Matmul& a, Rows weight, Rows x, ScalesOfRow scales_of, ScalesOfX x_scales_of, int x_scale_column_stride)
      : a(a),
        weights(weight, a.k),
        xs(x, a.k),
        scales([&](int index) { return scales_of(index * SCALE_ROWS); }),
        x_scales(x_scales_of),
        x_scale_column_stride(x_scale_column_stride) {}

  void start(u32 first_stage) {
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) fill(first_stage + i * STAGE_BYTES, i * STEP);
  }

  void fill(u32 stage, int column) {
    if (column < a.k) {
      weights.fill(stage, column), xs.fill(stage, column);
      scales.fill_next(stage + SCALE_OFFSET, a, a.scale_column_stride);
      if constexpr (X_IS_FP8) x_scales.fill_next(stage + X_SCALE_OFFSET, a, x_scale_column_stride);
    }
    commit_copies();
  }
};
#endif

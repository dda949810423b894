// A thread's share of copying the scale of each row and chunk into a pipeline's stages, as floats [TILE_ROWS][CHUNKS].
#pragma once
#include "matmul.cuh"
#include "mma.cuh"

template <int THREADS, int TILE_ROWS, int CHUNKS, int CHUNK_COLUMNS = CHUNK>
struct ScaleStream {
  static constexpr int PASSES = BLOCK_SCALES ? (CHUNKS * TILE_ROWS + THREADS - 1) / THREADS : 1;
  const float* sources[PASSES];
  u32 chunk = threadIdx.x % CHUNKS;

  template <class ScalesOfRow>
  explicit ScaleStream(ScalesOfRow scales_of) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) sources[pass] = kept(scales_of((pass * THREADS + threadIdx.x) / CHUNKS));
  }

  void fill_next(u32 target, const Matmul& a, int column_stride) {
    if constexpr (BLOCK_SCALES) {
      const int block = block_of_step<CHUNK_COLUMNS>(a, chunk);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass)
        if (pass * THREADS + threadIdx.x < CHUNKS * TILE_ROWS)
          copy_word(target + 4 * (pass * THREADS + threadIdx.x), sources[pass] + i64(block) * column_stride);
      chunk += CHUNKS;
    }
  }
};

// The product of gemm.h, with the tiles of AMX.
#include "gemm.h"

class TileProducts {
 public:
  TileProducts() { configure_tiles(); }
  ~TileProducts() { release_tiles(); }

  void multiply(const Job& job, Prefetcher& prefetcher) {
    job.x_rows > LANES ? multiply_tiles<2>(job, prefetcher) : multiply_tiles<1>(job, prefetcher);
  }

 private:
  // The registers, for the upper and lower half of a strip and the first and second tile of x.
  enum { UPPER_FIRST, LOWER_FIRST, UPPER_SECOND, LOWER_SECOND, UPPER, LOWER, FIRST, SECOND };

  template <int REGISTER>
  INLINE void resume(const Job& job, const Floats* sums) {
    job.is_first ? zero_tile<REGISTER>() : load_tile<REGISTER>(sums);
  }

  template <int TILES>
  INLINE void multiply_tiles(const Job job, Prefetcher& prefetcher) {
    resume<UPPER_FIRST>(job, job.sums[0]), resume<LOWER_FIRST>(job, job.sums[0] + LANES);
    if (TILES == 2) resume<UPPER_SECOND>(job, job.sums[1]), resume<LOWER_SECOND>(job, job.sums[1] + LANES);
    for (i64 step = 0; step < job.steps; ++step) {
      stream_tile<FIRST>(job.x[0][step]);
      load_tile<UPPER>(&job.strip[0][step], sizeof(WidenedRow));
      add_tile_product<UPPER_FIRST, UPPER, FIRST>();
      load_tile<LOWER>(&job.strip[LANES][step], sizeof(WidenedRow));
      add_tile_product<LOWER_FIRST, LOWER, FIRST>();
      if (TILES == 2) {
        stream_tile<SECOND>(job.x[1][step]);
        add_tile_product<UPPER_SECOND, UPPER, SECOND>();
        add_tile_product<LOWER_SECOND, LOWER, SECOND>();
      }
      prefetcher.tick();
    }
    store_tile<UPPER_FIRST>(job.sums[0]), store_tile<LOWER_FIRST>(job.sums[0] + LANES);
    if (TILES == 2) store_tile<UPPER_SECOND>(job.sums[1]), store_tile<LOWER_SECOND>(job.sums[1] + LANES);
  }
};

KERNEL run(Pool* pool, const Arguments& a) { return gemm<TileProducts>(pool, a); }

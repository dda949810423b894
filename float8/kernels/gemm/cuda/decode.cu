// out [m, n] = x [m, k] @ (weight [n, k] * scale).T + bias, for up to about a hundred rows of 16-bit x. The weight is
// read in its stored layout and widened in registers, so no fp8 hardware is needed.
//
// A block owns ROWS weight rows and X_ROWS rows of x, which pass through a pipeline of stages in shared memory. The
// weight is the 16-row operand of mma.m16n8k16, and x the 8-row one. Warps that split k add in a fixed order.
//
// Macros, beside those of matmul.cuh:
//         TILES, X_TILES      a warp multiplies TILES x 16 weight rows by X_TILES x 8 rows of x
//         ROW_WARPS, K_WARPS  how the block's warps divide the weight rows, and each stage's columns
//         STAGES              the depth of the pipeline
//         ALIGNED             every row of x and of the weight starts and ends on a 16-byte boundary
//         ALL_OF_X            m is at most X_ROWS, or a group's rows usually are, so one block reads each weight
//         PRODUCTS            how many products share the launch
//         BY_IDS              there are no offsets: each row of the result is a group, and names its expert
#include "epilogue.cuh"
#include "mma.cuh"
#include "scale_stream.cuh"
#include "scheduler.cuh"
#include "vectors.cuh"

struct Product : Matmul {
  const u16* x;
  const u8* weight;
  const i64* ids;  // an id that no expert has gives zeros
  i64 weight_stride, weight_group_stride;
  int ids_per_row;  // of x
};

struct Arguments {
  Product products[PRODUCTS];
};

constexpr int STEP = K_WARPS * CHUNK, ROWS = ROW_WARPS * TILES * 16, X_ROWS = X_TILES * 8;
constexpr int THREADS = ROW_WARPS * K_WARPS * 32;
constexpr int RUNS = BLOCK_COLUMNS % CHUNK ? 2 : 1;  // of columns that share a scale, in each chunk

struct Stage {
  uint4 weight[ROWS][STEP / 16], x[X_ROWS][STEP / 8];
  float scale[BLOCK_SCALES ? RUNS * K_WARPS * ROWS : 32];
};

// Byte offsets in a stage. Eight lanes read two rows at once, so odd rows swap their vectors to reach the other banks.
// With two runs a lane reads half a vector of each, and sixteen lanes read four rows at once.
inline u32 weight_offset(int row, int vector) {
  if constexpr (RUNS > 1) return row * STEP + 16 * (vector ^ (K_WARPS > 1 ? row % 4 * 2 : row & 2));
  return row * STEP + 16 * (K_WARPS > 1 ? vector ^ row % 2 * 4 : vector);
}
inline u32 x_offset(int row, int vector) {
  return sizeof(Stage::weight) + row * 2 * STEP + 16 * (vector ^ row % 2 * (RUNS > 1 ? 4 : 1));
}
constexpr u32 STAGE_BYTES = sizeof(Stage), SCALE_OFFSET = sizeof(Stage::weight) + sizeof(Stage::x);

struct Results {
  float sums[K_WARPS][X_ROWS][ROWS + 4];  // padded against bank conflicts
  Epilogue epilogues[ROWS];
};

union Shared {
  Stage stages[STAGES];
  Results results;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2 && ROWS <= THREADS);

// A thread's share of copying one operand into the stages: the same vector of every PASS_ROWS-th row. Rows past the
// end stay unfilled, since they only reach sums that nobody stores. Columns past the end become zeros.
template <int TILE_ROWS, int ROW_BYTES, bool IS_READ_ONCE>
struct Stream {
  static constexpr int VECTORS = ROW_BYTES / 16, PASS_ROWS = THREADS / VECTORS,
                       PASSES = (TILE_ROWS + PASS_ROWS - 1) / PASS_ROWS;
  const u8* sources[PASSES];
  u32 target, bytes_done, row_bytes;
  int rows_left;

  Stream(const void* first_row, i64 stride, int rows, u32 row_bytes, u32 (*offset)(int, int)) : row_bytes(row_bytes) {
    const u32 row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
    target = kept(offset(row, vector)), bytes_done = 16 * vector, rows_left = kept(min(rows, TILE_ROWS) - int(row));
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      sources[pass] = kept(static_cast<const u8*>(first_row) + (row + pass * PASS_ROWS) * stride);
  }

  void fill_next(u32 stage) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u32 address = stage + target + pass * PASS_ROWS * ROW_BYTES;
      const u8* source = sources[pass] + bytes_done;
      if constexpr (ALIGNED && IS_READ_ONCE) {
        stream_sixteen_bytes_if(pass * PASS_ROWS < rows_left, stage + target, pass * PASS_ROWS * ROW_BYTES, source,
                                bytes_done < row_bytes);
      } else if constexpr (ALIGNED) {
        copy_sixteen_bytes_if(pass * PASS_ROWS < rows_left, address, source, bytes_done < row_bytes);
      } else if (pass * PASS_ROWS < rows_left) {
        const i64 count = i64(row_bytes) - bytes_done;
        const uint2 first = load_codes<false>(source, count), second = load_codes<false>(source + 8, count - 8);
        *static_cast<uint4*>(__cvta_shared_to_generic(address)) = {first.x, first.y, second.x, second.y};
      }
    }
    bytes_done += ROW_BYTES;
  }
};

// A lane's share of the product. It reads weight rows `row + 8 * r`, and rows `lane / 4 + 8 * t` of x.
struct Multiplier {
  const int lane = threadIdx.x % 32, k_warp = threadIdx.x / 32 % K_WARPS;
  const int row = threadIdx.x / 32 / K_WARPS * TILES * 16 + lane / 4, vector = 4 * k_warp + lane % 4;
  float sums[TILES][X_TILES][4] = {};
  u32 nonfinite[2 * TILES] = {};

  // The lane's 16 columns of a chunk: in a row, or eight of each run.
  uint4 load_weight(u32 rows) const {
    if constexpr (RUNS == 1) return load_shared(rows + weight_offset(row, vector));
    const auto eight = [&](int run) {
      return load_shared_pair(rows + weight_offset(row, 4 * k_warp + 2 * run + lane % 4 / 2) + lane % 2 * 8);
    };
    const uint2 first = eight(0), second = eight(1);
    return {first.x, first.y, second.x, second.y};
  }

  uint4 load_x(u32 rows, int half) const {
    return load_shared(rows + x_offset(lane / 4, RUNS == 1 ? 2 * vector + half : 8 * k_warp + 4 * half + lane % 4));
  }

  void add(u32 stage) {
    const float* scales = static_cast<float*>(__cvta_shared_to_generic(stage + SCALE_OFFSET));
    scales += (row * K_WARPS + k_warp) * RUNS;
    uint4 codes[2 * TILES];
    float scale[2 * TILES][RUNS];
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
      codes[r] = load_weight(stage + 8 * r * STEP);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) scale[r][run] = BLOCK_SCALES ? scales[8 * r * K_WARPS * RUNS + run] : 1.f;
      nonfinite[r] |= nonfinite_marks(codes[r]);
    }
#pragma unroll
    for (int t = 0; t < X_TILES; ++t) {
      const uint4 first = load_x(stage + 16 * t * STEP, 0), second = load_x(stage + 16 * t * STEP, 1);
#pragma unroll
      for (int w = 0; w < TILES; ++w) {
        float unscaled[RUNS][4] = {};
        multiply_chunk(BLOCK_SCALES ? unscaled[0] : sums[w][t], BLOCK_SCALES ? unscaled[RUNS - 1] : sums[w][t],
                       codes[2 * w], codes[2 * w + 1], first, second);
        if constexpr (BLOCK_SCALES) {
#pragma unroll
          for (int i = 0; i < 4 * RUNS; ++i) {
            float& sum = sums[w][t][i % 4];
            sum = fmaf(unscaled[i / 4][i % 4], scale[2 * w + i % 4 / 2][i / 4], sum);
          }
        }
      }
    }
  }

  void share(Results& results) {
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
      const bool is_nonfinite = row_is_nonfinite(nonfinite[r]);
#pragma unroll
      for (int i = 0; i < 2 * X_TILES; ++i)
        results.sums[k_warp][i / 2 * 8 + lane % 4 * 2 + i % 2][row + 8 * r] =
            is_nonfinite ? not_a_number() : sums[r / 2][i / 2][r % 2 * 2 + i % 2];
    }
  }
};

// A block takes one tile. The products' tiles follow one another.
struct Place {
  int product = 0;
  Tile tile;

  // Whether the block has a tile to multiply. Without groups it always does.
  bool find(const Arguments& arguments) {
    const Product& a = arguments.products[0];
    if constexpr (GROUPED) wait_for_previous_kernel();
    if constexpr (BY_IDS) {
      tile = TileOrder<1, ROWS>(a.m, a.n).tile(blockIdx.x);
      const u64 id = a.ids[tile.row];
      tile.group = id, tile.end_row = tile.row + 1;
      if (id >= a.groups && threadIdx.x < min(ROWS, a.n - tile.column))
        a.out[i64(tile.row) * a.n + tile.column + threadIdx.x] = 0;
      return id < a.groups;
    } else if constexpr (GROUPED) {
      zero_leftover_rows(a, THREADS);
      GroupOrder<TileOrder<X_ROWS, ROWS>> order(a.m, a.n);
      if (!order.reaches(a, blockIdx.x)) return false;
      tile = order.tile(blockIdx.x);
    } else {
      const auto tiles_of = [&](int i) { return TileOrder<X_ROWS, ROWS>(ALL_OF_X ? 1 : a.m, arguments.products[i].n); };
      u32 index = blockIdx.x;
#pragma unroll
      for (int i = 0; i < PRODUCTS - 1; ++i)
        if (const u32 count = tiles_of(i).count; product == i && index >= count) ++product, index -= count;
      tile = tiles_of(product).tile(index), tile.end_row = a.m;
    }
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) decode(const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Place place;
  if (!place.find(arguments)) return;
  const Product& a = arguments.products[place.product];
  const int group = place.tile.group, first_row = place.tile.column, first_x_row = place.tile.row;
  const int x_rows = place.tile.end_row - first_x_row;
  Stream<ROWS, STEP, ALL_OF_X> weights(a.weight + group * a.weight_group_stride + first_row * a.weight_stride,
                                       a.weight_stride, a.n - first_row, a.k, weight_offset);
  Stream<X_ROWS, 2 * STEP, false> xs(a.x + i64(BY_IDS ? first_x_row / a.ids_per_row : first_x_row) * a.k, 2ll * a.k,
                                     x_rows, 2u * a.k, x_offset);
  ScaleStream<THREADS, ROWS, RUNS * K_WARPS, CHUNK / RUNS> scales(
      [&](u32 row) { return scales_of_row(a, group, first_row + row); });
  const u32 first_stage = kept(shared_address(memory)), end_stage = first_stage + sizeof(shared.stages);
  const auto fill = [&](u32 stage, bool is_needed) {
    if (is_needed)
      weights.fill_next(stage), xs.fill_next(stage), scales.fill_next(stage + SCALE_OFFSET, a, a.scale_column_stride);
    commit_copies();
  };

  // This gets the memory up to speed while the previous kernel ends. More lines cost time if it has already ended.
  constexpr int LINES = ROWS * RESIDENT <= 64 ? 4 : 2;
  for (u32 i = threadIdx.x; !GROUPED && i < ROWS * LINES; i += THREADS)
    if (first_row + i / LINES < a.n && i % LINES * 128 < a.k && first_x_row == 0)
      prefetch_to_l2(a.weight + (first_row + i / LINES) * a.weight_stride + i % LINES * 128);
  wait_for_previous_kernel();
  let_next_kernel_start();

#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fill(first_stage + stage * STAGE_BYTES, stage * STEP < a.k);
  const Epilogue epilogue = threadIdx.x < ROWS ? Epilogue::load(a, group, first_row + threadIdx.x) : Epilogue{};

  Multiplier product;
  u32 stage = first_stage, spare = end_stage - STAGE_BYTES;
#pragma unroll 1
  for (int left = a.k; left > 0; left -= STEP) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this stage is whole, and everyone has left the last one
    fill(spare, left > (STAGES - 1) * STEP);
    product.add(stage);
    spare = stage, stage = stage + STAGE_BYTES == end_stage ? first_stage : stage + STAGE_BYTES;
  }

  __syncthreads();
  Results& results = shared.results;
  product.share(results);
  if (threadIdx.x < ROWS) results.epilogues[threadIdx.x] = epilogue;
  __syncthreads();
#pragma unroll 4
  for (u32 index = threadIdx.x; index < min(X_ROWS, x_rows) * ROWS; index += THREADS) {
    const int x_row = index / ROWS, row = index % ROWS;
    float total = results.sums[0][x_row][row];
#pragma unroll
    for (int warp = 1; warp < K_WARPS; ++warp) total += results.sums[warp][x_row][row];
    const u16 result = DENSE::narrow(results.epilogues[row].apply(total, WEIGHT_GAIN));
    if (first_row + row < a.n) a.out[i64(first_x_row + x_row) * a.n + first_row + row] = result;
  }
}

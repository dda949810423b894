// out [m, n] = x [m, k] @ (weight [n, k] * scale).T + bias, for 16-bit x and an fp8 weight in any layout, on sm90.
//
// Blocks are persistent, and TMA feeds a pipeline of stages. Each of two warpgroups dequantizes 64 rows of the weight
// into its registers, as WGMMA's left operand. So scales may change anywhere, and the weight may lie transposed, as a
// gradient finds it. Scales that change along k round the weight as `dequantize` would.
//
// Macros, beside those of matmul.cuh:
//         X_ROWS, DEPTH            a tile's rows of x, and the 64 or 128 columns that a stage holds
//         TRANSPOSED               the weight's columns are contiguous
//         CELL_ROWS, CELL_COLUMNS  powers of two: so many weights always share a scale
//         SHARES_X                 two blocks with neighbouring tiles each load half of x for both
//         SPLITS                   this many blocks share one tile, each summing a part of k
#include "epilogue.cuh"
#include "split_k.cuh"
#include "staged_scales.cuh"
#include "wgmma.cuh"

struct Arguments : Matmul {
  int weight_group_rows;  // from one expert to the next, as they lie in memory
  Operand x;
  TensorMap weight;
};

constexpr int ROWS = 128, CONSUMER_WARPS = ROWS / 16, HALF = DEPTH / 2, X_BOXES = 2 * DEPTH / BOX_BYTES;
constexpr int CLUSTER = SHARES_X ? 2 : SPLITS;
// Tall tiles need the producers' registers, and only a whole warpgroup can hand them over.
constexpr bool MOVES_REGISTERS = X_ROWS > 128;
constexpr int THREADS = 32 * CONSUMER_WARPS + (MOVES_REGISTERS ? 128 : 32 + SCALE_THREADS);
static_assert(!SHARES_X || SPLITS == 1);

using Sums = float[X_ROWS / 2];
using Scales = StagedScales<ROWS, DEPTH, CELL_ROWS, CELL_COLUMNS, TRANSPOSED>;
using Parts = SplitBuffer<X_ROWS / 2, 1>;
constexpr int BUFFERS = SPLITS > 1 ? count_buffers(CONSUMER_WARPS) : 1;
constexpr int STAGES = (SHARED_BYTES - 16 - BUFFERS * (sizeof(Parts) + sizeof(Barrier))) /
                       ((2 * X_ROWS + ROWS) * DEPTH + sizeof(Scales) + 2 * sizeof(Barrier));
using State = PipelineState<STAGES>;

// Swizzled boxes come first, since they need to start at multiples of 1024 bytes.
struct Shared {
  u8 x[STAGES][X_BOXES][X_ROWS * BOX_BYTES], weight[STAGES][ROWS * DEPTH];
  Scales scales[STAGES];
  Parts parts[BUFFERS];
  Pipeline<STAGES> pipeline;
  Barrier reduced[BUFFERS];
};
static_assert(STAGES >= 3 && STAGES <= 32 && sizeof(Shared) <= SHARED_BYTES);

constexpr int BAND_ROWS = GROUPED ? 0 : 2048;  // the tiles that run together then cover about a square
using Scheduler = TileScheduler<OrderOfTiles<X_ROWS, (ROWS << SHARES_X), BAND_ROWS>, DEPTH, CLUSTER, (SPLITS > 1)>;

inline Tile own_tile(const Scheduler& work, u32 index) {
  Tile tile = work.tile(index);
  tile.column += SHARES_X * work.rank * ROWS;
  return tile;
}

// The row and the byte at which a step's weights start in memory.
inline int2 weight_box(const Arguments& a, Tile tile, int step) {
  const int first_row = tile.group * a.weight_group_rows;
  return TRANSPOSED ? int2{first_row + step * DEPTH, tile.column} : int2{first_row + tile.column, step * DEPTH};
}

inline void produce(Shared& shared, const Arguments& a, Scheduler work) {
  if constexpr (!GROUPED)  // memory would idle while the previous kernel ends
    if (const Tile first = own_tile(work, work.first); first.row == 0)
      for (int step = work.first_step; step < min(work.end_step, work.first_step + 256 / DEPTH); ++step)
        a.weight.prefetch_box(weight_box(a, first, step).x, weight_box(a, first, step).y);
  wait_for_previous_kernel();

  State at;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    const Tile tile = own_tile(work, index);
    const Rows<X_ROWS, SHARES_X> x(a.x, tile.row, a.m, work.rank);
    for_each_step(at, work.first_step, work.end_step, [&](int step) {
      Barrier& filled = shared.pipeline.acquire(at, X_BOXES * x.bytes + ROWS * DEPTH);
      const auto [row, byte] = weight_box(a, tile, step);
      if (tile.has_all_rows) a.weight.load_once(shared.weight[at.stage], row, byte, filled);
      else a.weight.load(shared.weight[at.stage], row, byte, filled);
#pragma unroll
      for (int box = 0; box < X_BOXES; ++box) x.load(shared.x[at.stage][box], X_BOXES * step + box, filled);
    });
  }
}

// A thread's share of half a stage: of each eight columns, a pair in its upper row and a pair in its lower row.
using Dequantized = u64[HALF / 8];

// The two rows are neighbours, since a transposed load gives them so, and their results can be stored as a pair.
struct Consumer {
  u32 warp, lane = threadIdx.x % 32, even_row = 16 * warp + lane / 4 * 2, first_column = lane % 4 * 2;
  bool is_swapped = !TRANSPOSED && lane >= 16;  // rows that lie eight apart would share their banks

  u32 row(int lower) const { return even_row + (lower ^ is_swapped); }

  // Of the columns `column + 8 * i`, the four codes that the thread needs.
  void load_codes(u32 (&codes)[4][2], const u8* weight, int column) const {
    if constexpr (TRANSPOSED) {
      const uint4 quads = load_transposed_matrices(weight + (column + lane) * ROWS + 16 * (warp ^ lane % 8));
      codes[0][0] = quads.x, codes[1][0] = quads.y, codes[2][0] = quads.z, codes[3][0] = quads.w;
#pragma unroll
      for (auto& pairs : codes) pairs[1] = pairs[0] >> 16;
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const u32 start = row(i % 2) * DEPTH, swizzle = start / 128 % (DEPTH / 16) * 16;
        const u32 vector = (start + swizzle + first_column) ^ (column + i / 4 * 16);
        codes[i / 2][i % 2] = *reinterpret_cast<const u16*>(weight + vector + i / 2 % 2 * 8);
      }
    }
  }

  void dequantize(Dequantized& result, const Shared& shared, u32 stage, int half) const {
#pragma unroll
    for (int start = 0; start < HALF; start += 32) {
      u32 codes[4][2];
      load_codes(codes, shared.weight[stage], half * HALF + start);
#pragma unroll
      for (int octet = 0; octet < 4; ++octet) {
        // The codes of a pair lie along whichever way the weight is contiguous.
        const float2 first = decode_pair<FP8, 0>(codes[octet][0]), second = decode_pair<FP8, 0>(codes[octet][1]);
        float values[2][2] = {{first.x, TRANSPOSED ? second.x : first.y}, {TRANSPOSED ? first.y : second.x, second.y}};
        if constexpr (BLOCK_SCALES) {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            values[i / 2][i % 2] *= scale_of(shared.scales[stage], i / 2, half * HALF + start + 8 * octet, i % 2);
        }
        result[start / 8 + octet] = DENSE::narrow_pair(values[0][0], values[0][1]) |
                                    u64(DENSE::narrow_pair(values[1][0], values[1][1])) << 32;
      }
    }
    pin(result);
  }

  // Whatever cannot change the cell is left out, so that the compiler sees which loads are the same.
  float scale_of(const Scales& scales, int lower, int octet_column, int odd) const {
    return scales.of(CELL_ROWS > 1 ? even_row : row(lower), octet_column + (CELL_COLUMNS < 8 ? first_column + odd : 0));
  }

  // Eight lanes write a whole sector.
  void store(const Sums& sums, Epilogue upper, Epilogue lower, const Arguments& a, Tile tile) const {
    const int column = tile.column + even_row, rows = column < a.n ? tile.end_row - tile.row - int(first_column) : 0;
    u16* out = a.out + i64(tile.row + first_column) * a.n + column;
#pragma unroll
    for (int i = 0; i < X_ROWS / 4; ++i) {
      const int x_row = i / 2 * 8 + i % 2, sum = i / 2 * 4 + i % 2;
      const u32 pair = DENSE::narrow_pair(upper.apply(sums[sum]), lower.apply(sums[sum + 2]));
      if (x_row < rows)
        *reinterpret_cast<u32*>(out + i64(x_row) * a.n) = __byte_perm(pair, 0, is_swapped ? 0x1032 : 0x3210);
    }
  }
};

inline void start_product(Sums& sums, const Dequantized& weight, const Shared& shared, u32 stage, int half) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < HALF / 16; ++i) {
    const int byte = 2 * (half * HALF + 16 * i);
    u64 first = weight[2 * i], second = weight[2 * i + 1];
    u64 right = describe_operand(shared.x[0][byte / BOX_BYTES], stage * (sizeof(shared.x[0]) / 16) + byte % BOX_BYTES / 16);
    if constexpr (is_same<DENSE, BF16>) WGMMA_DENSE(X_ROWS, "bf16.bf16");
    else WGMMA_DENSE(X_ROWS, "f16.f16");
  }
  wgmma_commit();
}

// While the tensor cores multiply one half of a stage, the threads dequantize the next.
inline void sum_tile(Sums& sums, Shared& shared, const Scheduler& work, State& at, const Consumer& me) {
  if (work.first_step == work.end_step) return;
  Dequantized first_half, second_half;
  u32 last_stage;
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step, last_stage = at.stage, at.advance()) {
    shared.pipeline.wait(at);
    me.dequantize(first_half, shared, at.stage, 0);
    start_product(sums, first_half, shared, at.stage, 0);
    wgmma_wait<1>();
    if (step > work.first_step) shared.pipeline.release<SHARES_X>(last_stage);
    me.dequantize(second_half, shared, at.stage, 1);
    start_product(sums, second_half, shared, at.stage, 1);
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  pin(sums);
  shared.pipeline.release<SHARES_X>(last_stage);
}

inline void consume(Shared& shared, const Arguments& a, Scheduler work, const Consumer& me) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (GROUPED) zero_leftover_rows(a, 32 * CONSUMER_WARPS);
  State at;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    const Tile tile = own_tile(work, index);
    const Epilogue upper = Epilogue::load(a, tile.group, tile.column + me.row(0));
    const Epilogue lower = Epilogue::load(a, tile.group, tile.column + me.row(1));
    Sums sums = {};
    sum_tile(sums, shared, work, at, me);
    if constexpr (SPLITS > 1) {  // this is the block's only tile
      const int buffer = me.warp % BUFFERS;
      if (!reduce_splits(sums, shared.parts[buffer], shared.reduced[buffer], me.warp / BUFFERS, work.rank)) return;
    }
    me.store(sums, upper, lower, a, tile);
  }
  if constexpr (SHARES_X) sync_cluster();  // a block's barriers have to outlive its neighbour's arrivals
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if SHARES_X || SPLITS > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
sm90_dequant_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Scheduler work(a);
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree

  if (threadIdx.x == 32) a.weight.prefetch(), a.x.prefetch();
  shared.pipeline.init(CONSUMER_WARPS << SHARES_X, BLOCK_SCALES * Scales::COPIERS);
  if (SPLITS > 1 && threadIdx.x < BUFFERS) shared.reduced[threadIdx.x].init(1);
  publish_barriers<CLUSTER>();

  if (warp < CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) grow_registers<224>();
    consume(shared, a, work, Consumer{warp});
  } else {
    if constexpr (MOVES_REGISTERS) shrink_registers<56>();
    if (warp == CONSUMER_WARPS && is_producer()) produce(shared, a, work);
    if (BLOCK_SCALES && warp >= (THREADS - SCALE_THREADS) / 32)
      Scales::produce(shared.scales, shared.pipeline, a, work, own_tile);
    __syncwarp();
    if constexpr (SHARES_X) sync_cluster();
  }
}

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
//         SCALE_ORDER              one of the names in staged_scales.cuh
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

constexpr int ROWS = 128, CONSUMER_WARPS = ROWS / 16, X_BOXES = 2 * DEPTH / BOX_BYTES;
constexpr int CLUSTER = SHARES_X ? 2 : SPLITS;
// Tall tiles need the producers' registers, and only a whole warpgroup can hand them over.
constexpr bool MOVES_REGISTERS = X_ROWS > 128;
constexpr int THREADS = 32 * CONSUMER_WARPS + (MOVES_REGISTERS ? 128 : 32 + SCALE_THREADS);
static_assert(!SHARES_X || SPLITS == 1);

using Sums = float[X_ROWS / 2];
constexpr ScaleOrder ORDER = ScaleOrder::SCALE_ORDER;
constexpr int SPAN = ORDER == ScaleOrder::rows_in_fours ? 4 * CELL_COLUMNS / DEPTH : 1;  // the steps of one copy
using Scales = StagedScales<ROWS, SPAN * DEPTH, CELL_ROWS, CELL_COLUMNS, ORDER>;
using Parts = SplitBuffer<X_ROWS / 2, 1>;
constexpr int BUFFERS = SPLITS > 1 ? count_buffers(CONSUMER_WARPS) : 1;
constexpr int STAGES = (SHARED_BYTES - 16 - BUFFERS * (sizeof(Parts) + sizeof(Barrier))) /
                       ((2 * X_ROWS + ROWS) * DEPTH + sizeof(Scales) + 2 * sizeof(Barrier));
using State = PipelineState<STAGES>;
using Place = ScalePlace<STAGES, SPAN>;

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

inline void copy_scales(Shared& shared, const Arguments& a, const Scheduler& work) {
  Place place;
  produce_scales(shared.pipeline, a, work, [&](const Scheduler& work, u32 index) {
    const Tile tile = own_tile(work, index);
    const auto scales_of = [&](int row) { return scales_of_row(a, tile.group, tile.column + row); };
    const Scales::Copier copier(a.scale, a.scale_column_stride, scales_of);
    place.start_tile();
    return [&, copier](u32, int step) {
      place.advance();
      if (place.step == 0) copier.copy(shared.scales[place.span], a, step * DEPTH);
    };
  });
}

// A stage is dequantized in slices of 32 columns. Of each eight, a thread has a pair in two rows.
constexpr int SLICE = 32, SLICES = DEPTH / SLICE, OCTETS = SLICE / 8;

struct Slice {
  u32 codes[OCTETS][2];          // pairs along whichever way the weight is contiguous
  float scales[OCTETS][2][2];  // by row and column. Most are copies, which take no register
};
using Dequantized = u64[OCTETS];

inline void dequantize(Dequantized& result, const Slice& slice) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    const u32* codes = slice.codes[octet];
    const float2 first = decode_pair<FP8, 0>(codes[0]);
    const float2 second = TRANSPOSED ? decode_pair<FP8, 1>(codes[0]) : decode_pair<FP8, 0>(codes[1]);
    const float values[2][2] = {{first.x, TRANSPOSED ? second.x : first.y},
                                {TRANSPOSED ? first.y : second.x, second.y}};
    const auto pair = [&](int row) {
      const float* scales = slice.scales[octet][row];
      return DENSE::narrow_pair(values[row][0] * scales[0], values[row][1] * scales[1]);
    };
    result[octet] = pair(0) | u64(pair(1)) << 32;
  }
  pin(result);
}

// Its two rows are neighbours, since a transposed load gives them so, and their results can be stored as a pair.
struct Consumer {
  u32 warp, lane = threadIdx.x % 32, even_row = 16 * warp + lane / 4 * 2, first_column = lane % 4 * 2;
  bool is_swapped = !TRANSPOSED && lane >= 16;  // rows that lie eight apart would share their banks
  u32 offsets[2] = {kept(first_offset(0)), kept(first_offset(1))};

  u32 row(int lower) const { return even_row + (lower ^ is_swapped); }

  // In a stage, as TMA swizzles it.
  u32 first_offset(int lower) const {
    if constexpr (TRANSPOSED) return lane * ROWS + 16 * (warp ^ lane % 8);
    const u32 start = row(lower) * DEPTH;
    return start + start / 128 % (DEPTH / 16) * 16 + first_column;
  }

  Slice load(const Shared& shared, u32 stage, Place place, int column) const {
    Slice slice;
    const u8* weight = shared.weight[stage];
    if constexpr (TRANSPOSED) {
      const uint4 quads = load_transposed_matrices(weight + offsets[0] + column * ROWS);
      slice = {{{quads.x}, {quads.y}, {quads.z}, {quads.w}}};
    }
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const int octet = i / 2, lower = i % 2;
      const u8* pair = weight + (offsets[lower] ^ column + octet / 2 * 16) + octet % 2 * 8;
      if constexpr (!TRANSPOSED) slice.codes[octet][lower] = *reinterpret_cast<const u16*>(pair);
      for (int odd = 0; odd < 2; ++odd)
        slice.scales[octet][lower][odd] = scale_of(shared, place, lower, column + 8 * octet, odd);
    }
    return slice;
  }

  // Whatever cannot change the cell is left out, so that the compiler sees which loads are the same.
  float scale_of(const Shared& shared, Place place, int lower, int octet_column, int odd) const {
    if constexpr (!BLOCK_SCALES) return 1.f;
    const float* cells = shared.scales[place.span].cells[(CELL_ROWS > 1 ? even_row : row(lower)) / CELL_ROWS];
    const u32 column = octet_column + (CELL_COLUMNS < 8 ? first_column + odd : 0);
    return (cells + place.step * (DEPTH / CELL_COLUMNS))[column / CELL_COLUMNS];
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

inline void start_product(Sums& sums, const Dequantized& weight, const Shared& shared, u32 stage, int column) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < SLICE / 16; ++i) {
    const int byte = 2 * (column + 16 * i);
    u64 first = weight[2 * i], second = weight[2 * i + 1];
    u64 right = describe_operand(shared.x[0][byte / BOX_BYTES],
                                 stage * (sizeof(shared.x[0]) / 16) + byte % BOX_BYTES / 16);
    if constexpr (is_same<DENSE, BF16>) WGMMA_DENSE(X_ROWS, "bf16.bf16");
    else WGMMA_DENSE(X_ROWS, "f16.f16");
  }
  wgmma_commit();
}

// While the tensor cores multiply one slice, the threads dequantize the next, and the one after that is loaded.
inline void sum_tile(Sums& sums, Shared& shared, const Scheduler& work, State& at, Place& place,
                     const Consumer& me) {
  if (work.first_step == work.end_step) return;
  Dequantized weights[2];
  shared.pipeline.wait(at);
  place.start_span();
  Slice next = me.load(shared, at.stage, place, 0);
  u32 stage, last_stage;
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step, last_stage = stage) {
    stage = at.stage, at.advance();
    const bool is_last = step + 1 == work.end_step;  // then it loads its own stage again, for nothing
#pragma unroll
    for (int i = 0; i < SLICES; ++i) {
      const Slice slice = next;
      if (i + 1 == SLICES && !is_last) shared.pipeline.wait(at), place.advance();
      next = me.load(shared, i + 1 < SLICES || is_last ? stage : at.stage, place, (i + 1) % SLICES * SLICE);
      dequantize(weights[i % 2], slice);
      start_product(sums, weights[i % 2], shared, stage, i * SLICE);
      wgmma_wait<1>();
      if (i == 0 && step > work.first_step) shared.pipeline.release<SHARES_X>(last_stage);
    }
  }
  wgmma_wait<0>();
  pin(sums);
  shared.pipeline.release<SHARES_X>(stage);
}

inline void consume(Shared& shared, const Arguments& a, Scheduler work, const Consumer& me) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (GROUPED) zero_leftover_rows(a, 32 * CONSUMER_WARPS);
  State at;
  Place place;
  for (u32 index = work.first; work.reaches(a, index); index += work.stride) {
    const Tile tile = own_tile(work, index);
    const Epilogue upper = Epilogue::load(a, tile.group, tile.column + me.row(0));
    const Epilogue lower = Epilogue::load(a, tile.group, tile.column + me.row(1));
    Sums sums = {};
    sum_tile(sums, shared, work, at, place, me);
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
  shared.pipeline.init(CONSUMER_WARPS << SHARES_X, BLOCK_SCALES * SCALE_THREADS);
  if (SPLITS > 1 && threadIdx.x < BUFFERS) shared.reduced[threadIdx.x].init(1);
  publish_barriers<CLUSTER>();

  if (warp < CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) grow_registers<224>();
    consume(shared, a, work, Consumer{warp});
  } else {
    if constexpr (MOVES_REGISTERS) shrink_registers<56>();
    if (warp == CONSUMER_WARPS && is_producer()) produce(shared, a, work);
    if (BLOCK_SCALES && warp >= (THREADS - SCALE_THREADS) / 32) copy_scales(shared, a, work);
    __syncwarp();
    if constexpr (SHARES_X) sync_cluster();
  }
}

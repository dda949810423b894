// Both products of a mixture's experts and the activation between them, for 16-bit x and fp8 weights, on sm90.
// Row i of the result is down(activation(up(x[i / top_k]))) by the expert of choice i, or zeros if it has none.
//
// With few rows for each expert the time goes to reading weights, and in one launch the memory never rests. Persistent
// blocks claim tiles in order: all of the first product's, and then the second's. One of those waits until its expert's
// hidden rows are whole. That cannot hang, since all tiles before it belong to blocks that are running.
//
// The warpgroups only multiply and store. Four more warps claim tiles, load weights, gather rows, and count the tiles
// that are finished. Each of them waits for memory in its own way, and so holds up no other.
//
// Macros, beside those of matmul.cuh, activation.cuh and widening.cuh:
//         CONSUMERS   the warpgroups of a block
#include "activation.cuh"
#include "epilogue.cuh"
#include "scheduler.cuh"
#include "widening.cuh"

struct Product : Matmul {
  const uint4* x;
  int weight_group_rows;  // from one expert to the next
  TensorMap weight;
};

struct Arguments {
  Product up, down;  // the hidden rows that pass between them are sorted by expert
  const int* choices;  // of the sorted rows
  u32* counters;       // zeros at first: each expert's finished tiles of `up`, and then the tiles claimed
  u32 top_k;
};

constexpr int ROWS = 64 * CONSUMERS, CONSUMER_WARPS = 4 * CONSUMERS, THREADS = 32 * CONSUMER_WARPS + 128;
constexpr int BOX_ROWS = 32;  // of a weight. A warpgroup has two boxes: if gated, the gates and their values
constexpr int BOXES = ROWS / BOX_ROWS, UP_COLUMNS = ROWS >> GATED;
// A claim's few loads each queue behind the weights, so it starts this many steps before the last task's loads end.
constexpr int CLAIM_LEAD = 8;

// A tile of either product.
struct Task : Tile {
  enum Kind { UP, DOWN, NONE } kind;

  const Product& product(const Arguments& a) const { return kind == UP ? a.up : a.down; }
  int steps(const Arguments& a) const { return (product(a).k + STEP - 1) / STEP; }
  bool is_gated() const { return GATED && kind == UP; }
  int columns(const Arguments& a) const { return kind == UP ? a.down.k : a.down.n; }  // of the result
  int column_of_box(int box) const { return column + (is_gated() ? box / 2 : box) * BOX_ROWS; }
  int weight_row(const Arguments& a, int box) const { return column_of_box(box) + is_gated() * (box % 2) * a.down.k; }
};

// Of a task's rows of the weight, and of its rows of x.
struct TaskInputs {
  float scales[ROWS];
  u16 biases[ROWS];
  u32 choices[X_ROWS], sources[X_ROWS];  // a source is where a row starts in the product's x, in vectors

  Epilogue epilogue(int row) const { return {BLOCK_SCALES ? 1.f : scales[row], biases[row]}; }
};

// Hands each task from the warp that claims it to all others.
struct TaskQueue {
  static constexpr int DEPTH = 4, READERS = CONSUMER_WARPS + 3;
  using Place = PipelineState<DEPTH>;
  Pipeline<DEPTH> pipeline;
  Barrier next_is_wanted;
  Task tasks[DEPTH];
  TaskInputs inputs[DEPTH];

  void init() {
    pipeline.init(READERS);
    if (threadIdx.x == 0) next_is_wanted.init(1);
  }

  const Task& front(Place at) { return pipeline.wait(at), tasks[at.stage]; }
  void pop(Place& at) { pipeline.release(at.stage), at.advance(); }
};

// A stage is full once TMA has brought its weights, and each lane of the gathering warp its share of the rows.
template <int STAGES>
struct GatheringPipeline : Pipeline<STAGES> {
  void wait(PipelineState<STAGES> at) {
    Pipeline<STAGES>::wait(at);
    fence_for_tma();  // WGMMA reads as TMA does, and the rows came by ordinary copies
  }
};

using Results = u16[X_ROWS][64 + 8];  // a warpgroup's, padded against bank conflicts
constexpr int STAGES = (SHARED_BYTES - sizeof(Identity) - CONSUMERS * sizeof(Results) - sizeof(TaskQueue)) /
                       ((2 * X_ROWS + ROWS) * BOX_BYTES + CONSUMER_WARPS * sizeof(float) + 2 * sizeof(Barrier));
using State = PipelineState<STAGES>;

// Swizzled boxes come first, since they need to start at multiples of 1024 bytes.
struct Shared {
  u8 x[STAGES][2][X_ROWS * BOX_BYTES], weight[STAGES][ROWS * BOX_BYTES];
  Identity identity;
  Results results[CONSUMERS];
  float block_scales[STAGES][CONSUMER_WARPS];  // a warp's rows lie in one row of blocks
  GatheringPipeline<STAGES> pipeline;
  TaskQueue queue;
};
static_assert(STAGES >= 3 && STAGES <= 32 && sizeof(Shared) <= SHARED_BYTES);

struct Scheduler {
  using UpOrder = TileOrder<X_ROWS, UP_COLUMNS>;
  GroupOrder<UpOrder> up;
  GroupOrder<TileOrder<X_ROWS, ROWS>> down;

  explicit Scheduler(const Arguments& a) : up(a.up.m, a.down.k), down(a.down.m, a.down.n) {}

  // A whole warp calls this.
  Task claim(const Arguments& a) {
    u32 index = threadIdx.x % 32 == 0 ? atomicAdd(a.counters + a.up.groups, 1) : 0;
    index = __shfl_sync(ALL_LANES, index, 0);
    if (up.reaches(a.up, index)) return {up.tile(index), Task::UP};
    index -= up.first_index + UpOrder(up.rows, up.n).count;
    return down.reaches(a.down, index) ? Task{down.tile(index), Task::DOWN} : Task{{}, Task::NONE};
  }

  // Those of the expert whose tile of the second product was claimed last.
  void wait_for_hidden_rows(const Arguments& a) const {
    u32 finished;
    do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(finished) : "l"(a.counters + down.group) : "memory");
    while (finished < UpOrder(down.rows, up.n).count);
  }
};

inline void copy_inputs(TaskInputs& inputs, const Arguments& a, const Task& task) {
  const Product& p = task.product(a);
  const int lane = threadIdx.x % 32;
  for (int row = lane; row < min(X_ROWS, task.end_row - task.row); row += 32)
    copy_word(shared_address(&inputs.choices[row]), a.choices + task.row + row);
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    const int row = task.weight_row(a, box) + lane, place = box * BOX_ROWS + lane;
    if (!BLOCK_SCALES) copy_word(shared_address(&inputs.scales[place]), scales_of_row(p, task.group, row));
    const bool exists = p.bias && row < p.n;
    const void* pair = p.bias + i64(task.group) * p.n + row;
    if (lane % 2 == 0) copy_word(shared_address(&inputs.biases[place]), exists ? pair : p.scale, exists);
  }
}

// Once the choices are there. Each lane reads those that it copied.
inline void find_sources(TaskInputs& inputs, const Arguments& a, const Task& task) {
  for (int row = threadIdx.x % 32; row < X_ROWS; row += 32)
    inputs.sources[row] = (task.kind == Task::UP ? inputs.choices[row] / a.top_k : task.row + row) *
                          u32(task.product(a).k / 8);
}

inline void claim_tasks(TaskQueue& queue, const Arguments& a) {
  const int lane = threadIdx.x % 32;
  if (32 * lane < a.up.groups) prefetch_to_l1(a.up.offsets + 32 * lane);
  Scheduler scheduler(a);
  TaskQueue::Place place;
  for (u32 parity = 0;; parity ^= 1, place.advance()) {
    const Task task = scheduler.claim(a);
    queue.pipeline.wait_until_free(place);
    if (task.kind != Task::NONE) copy_inputs(queue.inputs[place.stage], a, task);
    if (task.kind == Task::DOWN) scheduler.wait_for_hidden_rows(a);
    commit_copies(), wait_for_copies<0>();
    find_sources(queue.inputs[place.stage], a, task);
    __syncwarp();
    if (lane == 0) queue.tasks[place.stage] = task, queue.pipeline.full[place.stage].arrive();
    if (task.kind == Task::NONE) return;
    queue.next_is_wanted.wait(parity);
  }
}

inline void load_weights(Shared& shared, const Arguments& a) {
  TaskQueue::Place place;
  State at;
  for (Task task; (task = shared.queue.front(place)).kind != Task::NONE; shared.queue.pop(place)) {
    const Product& p = task.product(a);
    int boxes = 0, rows[BOXES];
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      boxes += task.column_of_box(box) < task.columns(a);
      rows[box] = task.group * p.weight_group_rows + task.weight_row(a, box);
    }
    for_each_step(at, 0, task.steps(a), [&](int step) {
      Barrier& filled = shared.pipeline.acquire(at, boxes * BOX_ROWS * BOX_BYTES);
      if (step == max(task.steps(a) - CLAIM_LEAD, 0)) shared.queue.next_is_wanted.arrive();
#pragma unroll
      for (int box = 0; box < BOXES && box < boxes; ++box) {
        u8* target = shared.weight[at.stage] + box * BOX_ROWS * BOX_BYTES;
        if (task.has_all_rows) p.weight.load_once(target, rows[box], step * STEP, filled);
        else p.weight.load(target, rows[box], step * STEP, filled);
      }
    });
  }
}

// The compiler would add the index in 64 bits first, and the gathering warp has no time for that.
inline const uint4* vector_at(const uint4* vectors, u32 index) {
  asm("mad.wide.u32 %0, %1, 16, %0;" : "+l"(vectors) : "r"(index));
  return vectors;
}

// Half a warp copies one row's share of a stage, swizzled as TMA would. Rows past the group's end stay unfilled, since
// they only reach sums that nobody stores. Columns past the end become zeros.
inline void gather_rows(Shared& shared, const Arguments& a) {
  const int lane = threadIdx.x % 32, vector = lane % 16, first_row = lane / 16;
  const u32 offset = (vector / 8 * X_ROWS + first_row) * BOX_BYTES + (vector % 8 ^ first_row) * 16;
  TaskQueue::Place place;
  State at;
  for (Task task; (task = shared.queue.front(place)).kind != Task::NONE; shared.queue.pop(place)) {
    const Product& p = task.product(a);
    const int rows_left = task.end_row - task.row - first_row;
    u32 sources[X_ROWS / 2];
#pragma unroll
    for (int i = 0; i < X_ROWS / 2; ++i) sources[i] = shared.queue.inputs[place.stage].sources[first_row + 2 * i];
    const float* scales_of_warp = scales_of_row(p, task.group, task.weight_row(a, lane / 2) + lane % 2 * 16);

#pragma unroll 1
    for (int step = 0; step < task.steps(a); ++step, at.advance()) {
      const u32 column = step * (STEP / 8) + vector, stage = shared_address(shared.x[at.stage]);
      shared.pipeline.wait_until_free(at);
      if (BLOCK_SCALES && lane < CONSUMER_WARPS)
        copy_word(shared_address(&shared.block_scales[at.stage][lane]),
                  scales_of_warp + i64(block_of_step<STEP>(p, step)) * p.scale_column_stride);
#pragma unroll
      for (int i = 0; i < X_ROWS / 2; ++i)
        copy_sixteen_bytes_if(2 * i < rows_left, stage + (offset ^ 2 * i % 8 * 16) + 2 * i * BOX_BYTES,
                              vector_at(p.x + column, sources[i]), column < p.k / 8u);
      shared.pipeline.full[at.stage].arrive_after_copies();
    }
  }
  commit_copies(), wait_for_copies<0>();
}

// The count rises only once a tile's hidden rows are visible to every block.
inline void count_finished_tiles(TaskQueue& queue, const Arguments& a) {
  TaskQueue::Place place;
  for (Task task; (task = queue.front(place)).kind != Task::NONE;) {
    const TaskQueue::Place own = place;
    queue.pop(place);
    if (task.kind == Task::DOWN) continue;
    queue.pipeline.empty[own.stage].wait(own.parity);
    if (threadIdx.x % 32 == 0)
      asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(a.counters + task.group) : "memory");
  }
}

// A warp turns 16 x 16 of its sums at a time.
inline void share_results(Results& results, const Sums& sums, Epilogue upper, Epilogue lower, int warp) {
  const int lane = threadIdx.x % 32;
  const auto pair = [&](Epilogue epilogue, int i) {
    return DENSE::narrow_pair(epilogue.apply(sums[i]), epilogue.apply(sums[i + 1]));
  };
#pragma unroll
  for (int i = 0; i < X_ROWS / 2; i += 8)
    store_transposed_matrices(&results[2 * i + lane % 16][warp % 4 * 16 + lane / 16 * 8], pair(upper, i),
                              pair(upper, i + 4), pair(lower, i + 2), pair(lower, i + 6));
}

inline void store_hidden(const Results& results, const Arguments& a, const Task& task, int warpgroup) {
  constexpr int VECTORS = 8 >> GATED;
  const int vector = threadIdx.x % VECTORS, column = task.column_of_box(2 * warpgroup) + 8 * vector;
  if (column >= a.down.k) return;
  for (int row = threadIdx.x % 128 / VECTORS; row < min(X_ROWS, task.end_row - task.row); row += 128 / VECTORS) {
    const auto eight = load_activated<true>(&results[row][8 * vector], BOX_ROWS, 8);
    *reinterpret_cast<uint4*>(a.up.out + i64(task.row + row) * a.down.k + column) = {eight.words[0], eight.words[1],
                                                                                     eight.words[2], eight.words[3]};
  }
}

inline void store_output(const Results& results, const u32* choices, const Arguments& a, const Task& task,
                         int warpgroup) {
  const int vector = threadIdx.x % 8, column = task.column_of_box(2 * warpgroup) + 8 * vector;
  const int rows = column < a.down.n ? task.end_row - task.row : 0;
#pragma unroll
  for (int i = 0; i < X_ROWS; i += 16)
    if (const int row = i + threadIdx.x % 128 / 8; row < rows)
      *reinterpret_cast<uint4*>(a.down.out + i64(choices[row]) * a.down.n + column) =
          *reinterpret_cast<const uint4*>(&results[row][8 * vector]);
}

inline void zero_choices_of_no_expert(const Arguments& a) {
  for (int row = a.down.offsets[a.down.groups - 1] + blockIdx.x; row < a.down.m; row += gridDim.x)
    for (int column = 8 * threadIdx.x; column < a.down.n; column += 8 * 32 * CONSUMER_WARPS)
      *reinterpret_cast<uint4*>(a.down.out + i64(a.choices[row]) * a.down.n + column) = {};
}

inline void consume(Shared& shared, const Arguments& a, int warp) {
  zero_choices_of_no_expert(a);
  Results& results = shared.results[warp / 4];
  TaskQueue::Place place;
  State at;
  for (;; shared.queue.pop(place)) {
    const Task& task = shared.queue.front(place);
    const int steps = __shfl_sync(ALL_LANES, task.kind == Task::NONE ? 0 : task.steps(a), 0);
    if (steps == 0) return;
    Sums sums = {};
    sum_tile(sums, shared, steps, at, warp,
             [&](int) { return RunScales::all(BLOCK_SCALES ? shared.block_scales[at.stage][warp] : 1.f); });

    const TaskInputs& inputs = shared.queue.inputs[place.stage];
    const int own_row = 16 * warp + threadIdx.x % 32 / 4;
    sync_warpgroup(warp / 4);  // until everyone has stored the last tile
    share_results(results, sums, inputs.epilogue(own_row), inputs.epilogue(own_row + 8), warp);
    sync_warpgroup(warp / 4);
    if (task.kind == Task::UP) store_hidden(results, a, task, warp / 4);
    else store_output(results, inputs.choices, a, task, warp / 4);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) sm90_feed_forward(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that the lanes agree

  if (threadIdx.x == 32) a.up.weight.prefetch(), a.down.weight.prefetch();
  shared.pipeline.init(CONSUMER_WARPS, /* copiers */ 32), shared.queue.init();
  if (warp < 4) shared.identity.fill(threadIdx.x);
  publish_barriers<1>();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp < CONSUMER_WARPS) consume(shared, a, warp);
  else if (warp == CONSUMER_WARPS) claim_tasks(shared.queue, a);
  else if (warp == CONSUMER_WARPS + 1) load_weights(shared, a);
  else if (warp == CONSUMER_WARPS + 2) gather_rows(shared, a);
  else count_finished_tiles(shared.queue, a);
}

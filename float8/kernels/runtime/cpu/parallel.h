// Runs loops on torch's own threads. A second pool, or a second OpenMP runtime, would fight them for the cores.
#pragma once
#include <unistd.h>

#include "vectors.h"

#define KERNEL extern "C" __attribute__((visibility("default"))) int

enum Status { DONE, OUT_OF_MEMORY, NO_THREADS };

// All kernels of a process share one.
struct Pool {
  int32_t (*parallel_for)(i64 begin, i64 end, i64 grain, void (*body)(i64, i64, void*), void* context);
  // The process whose threads have run a kernel, or 0. A fork copies OpenMP's record of those threads but not the
  // threads, so a child that used them would wait for ever.
  i64 owner;
};

// Less work than this is not worth waking a thread for. torch's own loops draw the line here too.
constexpr i64 ELEMENTS_PER_TASK = 1 << 15;

// Calls work(begin, end) on ranges that cover `count` items, each of which has about `elements` to visit.
template <class Work>
static Status parallel(Pool* pool, i64 count, i64 elements, Work work) {
  struct Loop {
    Pool* pool;
    Work& work;
    i64 count, per_task, next;
  } loop = {pool, work, count, count_blocks(ELEMENTS_PER_TASK, elements), 0};

  // torch gives every thread an equal share. Cores differ in speed and load, so each takes an eighth of one at a time.
  const auto body = [](i64 first_task, i64 end_task, void* context) {
    Loop& loop = *static_cast<Loop*>(context);
    if (first_task > 0 && !__atomic_load_n(&loop.pool->owner, __ATOMIC_RELAXED))
      __atomic_store_n(&loop.pool->owner, i64(getpid()), __ATOMIC_RELAXED);
    const i64 size = count_blocks(end_task - first_task, 8) * loop.per_task;
    for (i64 begin; (begin = __atomic_fetch_add(&loop.next, size, __ATOMIC_RELAXED)) < loop.count;)
      loop.work(begin, smaller(begin + size, loop.count));
  };
  const i64 tasks = count_blocks(count, loop.per_task), owner = __atomic_load_n(&pool->owner, __ATOMIC_RELAXED);
  if (tasks == 1 || (owner && owner != getpid())) return work(0, count), DONE;
  return pool->parallel_for(0, tasks, 1, body, &loop) ? NO_THREADS : DONE;
}

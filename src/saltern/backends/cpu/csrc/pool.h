// A thread pool for loops of independent items.
#pragma once
#include "saltern.h"

// Does items `begin` up to `end`. `thread` numbers the caller, for its share of scratch memory.
typedef void task_fn(const void *context, int begin, int end, int thread);

// Runs `task` over `count` items and returns when all are done. The calling thread works too, as
// thread 0. `grain` is how many items to take at a time: a hint, which a task must not rely on.
void parallel_for(struct pool *pool, task_fn *task, const void *context, int count, int grain);

// Names the memory that a thread will read next. It fetches some while it waits for the others.
enum { STREAMS = 4 };
void expect_streams(struct pool *pool, int thread, const char *const streams[STREAMS]);

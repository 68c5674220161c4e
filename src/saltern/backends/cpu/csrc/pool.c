// Each thread owns a range of items and takes from its front, so that its reads stay sequential.
// When it runs out it steals from the back of the others. A loop ends when its items are done,
// not when the threads have met, so a thread that the system has put aside holds nobody up.
#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
  CACHE_LINE = 64,
  SPIN_NS = 100000,        // outlasts the gaps within a step, then frees the core for the frontend
  FETCH_BYTES = 32 << 10,  // of each stream
  STACK_BYTES = 1 << 20,
};

struct worker {
  alignas(CACHE_LINE) _Atomic uint64_t range;  // end << 32 | begin
  struct pool *pool;
  pthread_t thread;
  _Atomic uintptr_t streams[STREAMS];  // see expect_streams
};

// How far a waiting thread has fetched its streams.
struct fetcher {
  uintptr_t streams[STREAMS];
  size_t done_bytes;
};

struct pool {
  // Read only after taking an item, which proves that its loop is still the current one.
  alignas(CACHE_LINE) task_fn *task;
  const void *context;
  _Atomic int grain;
  _Atomic unsigned loops;
  _Atomic bool closing;
  int threads;
  alignas(CACHE_LINE) _Atomic int unfinished;
  alignas(CACHE_LINE) _Atomic int sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
  struct worker workers[];
};

static inline void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

// Pauses once, and says whether the wait that `spins` and `since` track has grown long.
static bool spun_out(unsigned *spins, int64_t *since) {
  relax();
  if (++*spins % 64) return false;
  if (*spins == 64) *since = now_ns();
  return now_ns() - *since > SPIN_NS;
}

static void aim(struct fetcher *fetcher, struct worker *worker) {
  for (int i = 0; i < STREAMS; i++) {
    uintptr_t stream = atomic_load_explicit(&worker->streams[i], memory_order_relaxed);
    if (stream != fetcher->streams[i]) fetcher->streams[i] = stream, fetcher->done_bytes = 0;
  }
}

// Fetches a line of each stream, unless that is over.
static bool fetched(struct fetcher *fetcher) {
  if (!fetcher->streams[0] || fetcher->done_bytes == FETCH_BYTES) return false;
  for (int i = 0; i < STREAMS; i++)
    __builtin_prefetch((const void *)(fetcher->streams[i] + fetcher->done_bytes), 0, 2);
  fetcher->done_bytes += CACHE_LINE;
  return true;
}

void expect_streams(struct pool *pool, int thread, const char *const streams[STREAMS]) {
  for (int i = 0; i < STREAMS; i++)
    atomic_store_explicit(&pool->workers[thread].streams[i], (uintptr_t)streams[i],
                          memory_order_relaxed);
}

static bool take(struct pool *pool, int owner, bool steal, int *begin, int *end) {
  _Atomic uint64_t *range = &pool->workers[owner].range;
  for (uint64_t seen = atomic_load(range);;) {
    int first = (int)(uint32_t)seen, last = (int)(seen >> 32);
    if (first >= last) return false;
    int grain = atomic_load_explicit(&pool->grain, memory_order_relaxed);
    int count = steal ? (last - first + 1) / 2 : last - first;
    if (count > grain) count = grain;
    *begin = steal ? last - count : first;
    *end = *begin + count;
    uint64_t rest = steal ? seen - ((uint64_t)count << 32) : seen + (uint64_t)count;
    if (atomic_compare_exchange_weak(range, &seen, rest)) return true;
  }
}

static void work(struct pool *pool, int thread) {
  int done = 0, begin, end;
  for (int turn = 0; turn < pool->threads; turn++)
    while (take(pool, (thread + turn) % pool->threads, turn > 0, &begin, &end)) {
      pool->task(pool->context, begin, end, thread);
      done += end - begin;
    }
  if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void await_loop(struct pool *pool, unsigned seen, struct fetcher *fetcher) {
  unsigned spins = 0;
  int64_t since = 0;
  while (atomic_load(&pool->loops) == seen) {
    if (fetched(fetcher) || !spun_out(&spins, &since)) continue;
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    if (atomic_load(&pool->loops) == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
  }
}

static void announce_loop(struct pool *pool) {
  atomic_fetch_add(&pool->loops, 1);
  if (atomic_load(&pool->sleepers) == 0) return;
  pthread_mutex_lock(&pool->mutex);
  atomic_store(&pool->sleepers, 0);
  pthread_mutex_unlock(&pool->mutex);
  pthread_cond_broadcast(&pool->wake);
}

static void *run_worker(void *argument) {
  struct worker *worker = argument;
  struct pool *pool = worker->pool;
  struct fetcher fetcher = {0};
  fesetenv(FE_DFL_ENV);
  for (;;) {
    unsigned seen = atomic_load(&pool->loops);
    if (atomic_load(&pool->closing)) return NULL;
    work(pool, (int)(worker - pool->workers));
    aim(&fetcher, worker);
    await_loop(pool, seen, &fetcher);
  }
}

void parallel_for(struct pool *pool, task_fn *task, const void *context, int count, int grain) {
  if (count <= grain) {
    if (count > 0) task(context, 0, count, 0);
    return;
  }
  pool->task = task, pool->context = context;
  atomic_store_explicit(&pool->grain, grain, memory_order_relaxed);
  atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
  uint64_t threads = (uint64_t)pool->threads;
  for (uint64_t i = 0; i < threads; i++) {
    uint64_t begin = (uint64_t)count * i / threads, end = (uint64_t)count * (i + 1) / threads;
    atomic_store_explicit(&pool->workers[i].range, end << 32 | begin, memory_order_release);
  }
  announce_loop(pool);
  work(pool, 0);
  unsigned spins = 0;
  int64_t since = 0;
  struct fetcher fetcher = {0};
  aim(&fetcher, &pool->workers[0]);
  while (atomic_load(&pool->unfinished))
    if (!fetched(&fetcher) && spun_out(&spins, &since))
      sched_yield();  // the straggler may be waiting for this core
}

struct pool *saltern_pool_open(int32_t threads) {
  size_t size = sizeof(struct pool) + (size_t)threads * sizeof(struct worker);
  struct pool *pool = aligned_alloc(CACHE_LINE, size);
  if (!pool) return NULL;
  memset(pool, 0, size);
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wake, NULL);
  pool->threads = threads;

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t all, before;  // signals are for Python's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = true;
  for (int i = 1; started && i < threads; i++) {
    struct worker *worker = &pool->workers[i];
    worker->pool = pool;
    started = pthread_create(&worker->thread, &attributes, run_worker, worker) == 0;
    if (!started) worker->pool = NULL;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  if (started) return pool;
  saltern_pool_close(pool);
  return NULL;
}

void saltern_pool_close(struct pool *pool) {
  atomic_store(&pool->closing, true);
  announce_loop(pool);
  for (int i = 1; i < pool->threads; i++)
    if (pool->workers[i].pool) pthread_join(pool->workers[i].thread, NULL);
  pthread_cond_destroy(&pool->wake);
  pthread_mutex_destroy(&pool->mutex);
  free(pool);
}

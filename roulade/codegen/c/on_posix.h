/* The clock, memory and threads of Linux, Android and Apple's systems. See runtime.c. */
#include "posix.h"

#if defined(__linux__) && !defined(__ANDROID__)
#include "process.h"

char *roulade_allocate(int64_t bytes) {
  char *data = aligned_alloc(bytes % ROULADE_HUGE_PAGE ? 64 : ROULADE_HUGE_PAGE, bytes);
  if (data && bytes % ROULADE_HUGE_PAGE == 0) madvise(data, bytes, POSIX_HUGE_PAGES);
  return data;
}

static int thread_quota(void) { return within_quotas(ROULADE_THREAD_LIMIT, ""); }

#else
#define KEYED /* A thread's first use of a `__thread` variable would allocate, under a lock. */

char *roulade_allocate(int64_t bytes) {
  void *data;
  return posix_memalign(&data, 64, bytes) ? NULL : data;
}

static int thread_quota(void) { return ROULADE_THREAD_LIMIT; }
#endif

void roulade_release(void *data) { free(data); }

double roulade_seconds(void) {
  posix_time now;
  clock_gettime(POSIX_MONOTONIC, &now);
  return now.seconds + 1e-9 * now.nanoseconds;
}

static inline void yield_core(void) { sched_yield(); }
static inline int this_process(void) { return getpid(); }

static inline int count_cores(void) {
  int cores = 0;
#ifdef __APPLE__
  /* Slices are equal, so an efficiency core would hold up the others. */
  if (sysctlbyname("hw.perflevel0.logicalcpu", &cores, &(size_t){sizeof cores}, NULL, 0))
    sysctlbyname("hw.activecpu", &cores, &(size_t){sizeof cores}, NULL, 0);
#else
  uint64_t mask[64] = {0};
  sched_getaffinity(0, sizeof mask, mask);
  for (int k = 0; k < 64 * 64; k++) cores += mask[k / 64] >> k % 64 & 1;
#endif
  return cores;
}

#ifndef _OPENMP
/* A thread that can sleep until it is rung. A ring that comes first is kept. */
typedef struct {
  void (*body)(void *), *argument;
  posix_thread handle;
  posix_mutex lock;
  posix_condition bell;
  int rung;
} thread;

static void *thread_main(void *t) { return ((thread *)t)->body(((thread *)t)->argument), NULL; }

static int start_thread(thread *t) {
  if (pthread_mutex_init(&t->lock, NULL)) return 0;
  if (!pthread_cond_init(&t->bell, NULL)) {
    if (!pthread_create(&t->handle, NULL, thread_main, t)) return 1;
    pthread_cond_destroy(&t->bell);
  }
  return pthread_mutex_destroy(&t->lock), 0;
}

/* Returns whether it was rung. Here it waits for nothing else. */
static int sleep_thread(thread *t) {
  pthread_mutex_lock(&t->lock);
  while (!t->rung) pthread_cond_wait(&t->bell, &t->lock);
  t->rung = 0;
  pthread_mutex_unlock(&t->lock);
  return 1;
}

static void ring_thread(thread *t) {
  pthread_mutex_lock(&t->lock);
  t->rung = 1;
  pthread_mutex_unlock(&t->lock);
  pthread_cond_signal(&t->bell);
}

/* Returns whether it has ended. */
static int await_thread(thread *t) { return !pthread_join(t->handle, NULL); }
static void forget_thread(thread *t) { pthread_cond_destroy(&t->bell), pthread_mutex_destroy(&t->lock); }
#endif

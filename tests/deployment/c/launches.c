/* Kernels in C, which ThreadSanitizer can see into, shaped like those of schedules/cpu/loops.py.
 * Each reads what all slices of the one before wrote, with nothing but the launch between them. */
#include <assert.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "runtime.h"

enum { THREADS = 4, UNITS = 37, STEPS = 30, GAP = 16 };

typedef struct {
  void *sync;
  int32_t slices;
} launch_env;
extern int (*__TVMBackendParallelLaunch)(int (*)(int, launch_env *, void *), void *, int);
extern int64_t roulade_take(int64_t *);
extern char *roulade_scratch(void);
int64_t roulade_scratch_bytes(void) { return 64; }

/* The system may have fewer threads to give than are asked for. Link with --wrap=pthread_create. */
static int granted;
static __thread int started;
__typeof__(pthread_create) __real_pthread_create;
int __wrap_pthread_create(pthread_t *t, const pthread_attr_t *a, void *(*f)(void *), void *x) {
  return ++started >= granted ? EAGAIN : __real_pthread_create(t, a, f, x);
}

typedef struct {
  int64_t *from, *to, counters[THREADS / 2 * GAP];
  int balanced, failing, patient;
  pthread_t caller;
  atomic_int helped; /* Relaxed, so that it orders nothing. */
} kernel;

static void unit(kernel *k, int i) {
  k->to[i] = k->from[(i + UNITS / 2) % UNITS] + 1;
  if (k->failing && i % 5 == 0) roulade_fail(1 + i, 100 + i, 200 + i);
}

static void share(kernel *k, int thread) {
  int pair = thread / 2, begin = UNITS * 2 * pair / THREADS;
  int count = UNITS * (2 * pair + 2) / THREADS - begin;
  if (!k->balanced)
    for (int i = UNITS * thread / THREADS; i < UNITS * (thread + 1) / THREADS; i++) unit(k, i);
  else
    for (int done = 0; roulade_take(&k->counters[pair * GAP]) < count; done++)
      unit(k, begin + (thread % 2 ? count - 1 - done : done)), sched_yield();
}

/* TVM divides a parallel loop among as many slices as there are. A patient caller waits until a
 * member has taken one; any other mostly takes them back. */
static int slice(int number, launch_env *env, void *closure) {
  kernel *k = closure;
  volatile float tiny = 1e-30f;
  assert(1 + tiny > 1 && "rounds upward"); /* The same register says whether to flush denormals. */
  roulade_scratch()[0] = roulade_scratch()[63] = number; /* No two threads may have the same. */
  if (!pthread_equal(pthread_self(), k->caller))
    atomic_store_explicit(&k->helped, 1, memory_order_relaxed);
  while (k->patient && env->slices > 1 && !atomic_load_explicit(&k->helped, memory_order_relaxed))
    sched_yield();
  int each = (THREADS + env->slices - 1) / env->slices;
  for (int thread = number * each; thread < (number + 1) * each && thread < THREADS; thread++)
    share(k, thread);
  return 0;
}

static int model(void *argument) {
  roulade_fault *fault = argument;
  int64_t buffers[2][UNITS] = {0};
  for (int step = 0; step < STEPS; step++) {
    assert(!fault->code);
    kernel k = {buffers[step % 2], buffers[1 - step % 2], .balanced = step % 3 == 2,
                .failing = step == STEPS - 1, .patient = step % 4 < 2, .caller = pthread_self()};
    __TVMBackendParallelLaunch(slice, &k, 0);
    for (int i = 0; i < UNITS; i++) assert(k.to[i] == step + 1);
  }
  /* Several slices have failed at once, and the fault is wholly that of one. */
  assert(fault->code && fault->value == 99 + fault->code && fault->limit == 199 + fault->code);
  return 7;
}

/* Strands: a stack of layers, of which each reads the rows of the one before, and one on its own. */
enum { LAYERS = 4, TRIPS = 11 };
typedef int64_t rows_of_layers[LAYERS + 1][TRIPS][UNITS];

static void layer(int number, rows_of_layers rows, int64_t done, int64_t count) {
  int source = number == LAYERS - 1 ? 0 : number;
  for (int64_t t = done; t < done + count; t++) {
    kernel k = {rows[source][t], rows[number + 1][t], .balanced = t % 2};
    assert(k.to[0] == 0 && (t == 0 || rows[number + 1][t - 1][0] == source + 1));
    __TVMBackendParallelLaunch(slice, &k, 0);
  }
}

#define LAYER(k) \
  static void layer_##k(void *rows, int64_t done, int64_t count) { layer(k, rows, done, count); }
LAYER(0) LAYER(1) LAYER(2) LAYER(3)

static int stacked(void *unused) {
  const roulade_strand strands[] = {
      {layer_0, TRIPS, 2, 0, 0}, {layer_1, TRIPS, 2, 1, 1},
      {layer_2, TRIPS, 2, 2, 2}, {layer_3, TRIPS, 3, 0, 3}};
  for (int teams = 1; teams <= THREADS; teams++) {
    rows_of_layers rows = {0};
    roulade_run_strands(strands, LAYERS, teams, THREADS / teams, rows);
    for (int t = 0; t < TRIPS; t++)
      for (int i = 0; i < UNITS; i++) assert(rows[3][t][i] == 3 && rows[4][t][i] == 1);
  }
  return 0;
}

static void *caller(void *unused) {
  roulade_fault fault;
  char scratch[64];
  assert(roulade_attach());
  fesetround(FE_TONEAREST), roulade_prepare_team(THREADS), fesetround(FE_UPWARD);
  assert(roulade_with_team(THREADS, &fault, scratch, model, &fault) == 7);
  usleep(50000); /* The members fall asleep, and a patient caller needs them to wake. */
  assert(roulade_with_team_if_free(THREADS, &fault, scratch, model, &fault) == 7);
  roulade_with_team(THREADS, &fault, scratch, stacked, 0);
  roulade_detach();
  return unused;
}

int main(void) {
  for (granted = 1; granted <= THREADS; granted++) {
    pthread_t other;
    __real_pthread_create(&other, 0, caller, 0);
    started = 0;
    caller(0);
    pthread_join(other, 0);
  }
}

/* The threads that kernels run on, and the few functions that kernels call.
 *
 * A step of a small recurrent layer takes less time than opening an OpenMP region. So one region
 * lasts a whole call: its first thread runs the model, and posts a slice of each kernel to the
 * others, which wait at a mailbox. A slice that nobody has picked up by the time the first thread
 * has done its own is taken back, so a member that has no core delays no kernel. */
#define _GNU_SOURCE
#include "runtime.h"

#include <dlfcn.h>
#include <fenv.h>
#include <math.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "process.h"
#include "sort.h"

/* TVM's TVMParallelGroupEnv and FTVMParallelLambda. */
typedef struct {
  void *sync;
  int32_t slices;
} launch_env;
typedef int (*slice_function)(int slice, launch_env *env, void *closure);

enum { IDLE, POSTED, RUNNING, DISMISSED };
enum { SPINS = 2000 };

/* Two cache lines each, since the hardware fetches them in pairs. */
typedef struct {
  _Alignas(128) atomic_int state;
  slice_function function;
  void *closure;
  int slice, slices;
} mailbox;

static __thread mailbox *team;
static __thread int team_size;
static __thread roulade_fault *current_fault;
static __thread double worked, stalled; /* Seconds in the last region, and of them in long waits. */

/* OpenMP keeps a pool of threads, which a fork leaves behind: a child that waits for them hangs. */
static int forked;         /* Whoever used OpenMP before that, the pool may be gone. */
static int team_lost;      /* We did. Such a child is a worker among others, and works alone. */
static atomic_int team_used;
static int quota;

static void after_fork(void) { forked = 1, team_lost = team_used; }

static __attribute__((constructor)) void start(void) {
  forked = is_forked();
  pthread_atfork(NULL, NULL, after_fork);
  quota = within_quotas(ROULADE_THREAD_LIMIT, "");
  /* OpenMP's threads outlive a call, so their code must outlive the library that brought it. */
  Dl_info place;
  if (dladdr(omp_get_num_threads, &place))
    dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

void roulade_prepare_thread(void) { current_fault = NULL; }

int roulade_default_threads(void) {
  int asked = omp_get_max_threads();
  return asked < quota ? asked : quota;
}

/* Spins at first, then lets other threads run, then sleeps. */
static void wait_a_little(int *waits, int may_sleep) {
  if (*waits < SPINS) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  } else if (*waits < 6000 || !may_sleep) {
    sched_yield();
  } else {
    nanosleep(&(struct timespec){0, 50000}, NULL);
  }
  *waits += *waits < 6000;
}

static int claim(mailbox *box) {
  int expected = POSTED;
  return atomic_load_explicit(&box->state, memory_order_relaxed) == POSTED &&
         atomic_compare_exchange_strong(&box->state, &expected, RUNNING);
}

static void serve(mailbox *box) {
  int waits = 0;
  while (atomic_load_explicit(&box->state, memory_order_relaxed) != DISMISSED) {
    if (claim(box)) {
      box->function(box->slice, &(launch_env){NULL, box->slices}, box->closure);
      atomic_store_explicit(&box->state, IDLE, memory_order_release);
      waits = 0;
    } else {
      wait_a_little(&waits, 1);
    }
  }
}

/* Runs slice 0 here, and posts the others to every `stride`-th mailbox. */
static void share(slice_function function, void *closure, mailbox *boxes, int slices, int stride) {
  launch_env env = {NULL, slices};
  for (int k = 1; k < env.slices; k++) {
    mailbox *box = &boxes[k * stride];
    box->function = function, box->closure = closure, box->slice = k, box->slices = slices;
    atomic_store_explicit(&box->state, POSTED, memory_order_release);
  }
  function(0, &env, closure);
  for (int k = 1; k < env.slices; k++) {
    if (claim(&boxes[k * stride])) {
      function(k, &env, closure);
      atomic_store_explicit(&boxes[k * stride].state, IDLE, memory_order_relaxed);
    }
  }
  double since = 0;
  for (int k = 1, waits = 0; k < env.slices; k++) {
    while (atomic_load_explicit(&boxes[k * stride].state, memory_order_acquire) != IDLE) {
      if (waits == SPINS) since = roulade_seconds();
      wait_a_little(&waits, 0);
    }
  }
  if (since) stalled += roulade_seconds() - since;
}

static int launch(slice_function function, void *closure, int requested) {
  (void)requested;
  share(function, closure, team, team ? team_size : 1, 1);
  return 0;
}

#include "strands.h"

/* TVM's code calls through this pointer, and leaves it null unless someone defines it. */
int (*__TVMBackendParallelLaunch)(slice_function, void *, int) = launch;

static int lead_team(int threads, roulade_fault *fault, int (*work)(void *), void *argument) {
  mailbox boxes[threads];
  for (int k = 0; k < threads; k++) atomic_init(&boxes[k].state, IDLE);
  /* Timing decides who runs a slice, so all must round, and flush denormals, as the caller does. */
  fenv_t callers;
  fegetenv(&callers);
  int result = 0;
#pragma omp parallel num_threads(threads)
  {
    int member = omp_get_thread_num(), members = omp_get_num_threads();
    current_fault = fault;
    if (member == 0) {
      team = boxes;
      team_size = members;
      stalled = 0, worked = -roulade_seconds();
      result = work(argument);
      worked += roulade_seconds();
      team = NULL;
      for (int k = 1; k < members; k++) atomic_store(&boxes[k].state, DISMISSED);
    } else {
      fenv_t own;
      fegetenv(&own), fesetenv(&callers);
      serve(&boxes[member]);
      fesetenv(&own);
    }
  }
  return result;
}

int roulade_with_team(int threads, roulade_fault *fault, int (*work)(void *), void *argument) {
  *fault = (roulade_fault){0};
  current_fault = fault;
  if (threads <= 1 || team_lost) return work(argument);
  if (threads > ROULADE_THREAD_LIMIT) threads = ROULADE_THREAD_LIMIT;
  if (!team_used) team_used = 1;
  /* Each thread has a pool of its own, and only a child's first thread is older than the fork. */
  if (!forked || syscall(SYS_gettid) != getpid()) return lead_team(threads, fault, work, argument);
  int result = 0;
#pragma omp parallel num_threads(1) /* A region inside another starts threads of its own. */
  result = lead_team(threads, fault, work, argument);
  return result;
}

/* A region ends only once every member has had a core, which on a busy machine takes many times as
 * long as a small model. So a caller earns credit by working with its team, and spends it on waiting
 * for it. In debt, it works alone until that is a small share of its time. */
int roulade_with_team_if_free(int threads, roulade_fault *fault, int (*work)(void *), void *argument) {
  static __thread double credit = 0.005, alone_until;
  double start = threads > 1 ? roulade_seconds() : 0;
  if (threads <= 1 || team_lost || start < alone_until)
    return roulade_with_team(1, fault, work, argument);
  int result = roulade_with_team(threads, fault, work, argument);
  double end = roulade_seconds(), busy = worked - stalled;
  credit = fmin(credit + busy * (threads - 1) - (end - start - busy), 0.05);
  if (credit < 0) alone_until = end + fmin(-20 * credit, 0.5), credit = 0;
  return result;
}

int64_t roulade_fail(int64_t code, int64_t value, int64_t limit) {
  int64_t none = 0;
  if (__atomic_compare_exchange_n(&current_fault->code, &none, code, 0, __ATOMIC_RELAXED,
                                  __ATOMIC_RELAXED)) {
    current_fault->value = value;
    current_fault->limit = limit;
  }
  return 0;
}

/* How many units of work were taken before this one. See `balanced` in schedules/loops.py. */
int64_t roulade_take(int64_t *taken) { return __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED); }

double roulade_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Wraps on overflow. A negative exponent gives the true power, rounded towards zero. */
int64_t roulade_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  uint64_t result = 1;
  for (uint64_t square = base; exponent; exponent >>= 1, square *= square) {
    if (exponent & 1) result *= square;
  }
  return result;
}

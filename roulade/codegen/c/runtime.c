/* The threads that kernels run on, and the few functions that kernels call.
 *
 * A step of a small recurrent layer takes less time than waking a thread. So a team stands by for a
 * whole call: its first thread runs the model, and posts a slice of each kernel to the others, which
 * wait at a mailbox. A slice that nobody has picked up by the time the first thread has done its own
 * is taken back, so a member that has no core delays no kernel.
 *
 * on_*.h have what differs between systems. The members are OpenMP's threads in openmp.h, and our
 * own in pool.h. */
#define _GNU_SOURCE
#include "runtime.h"

#include <stdatomic.h>

#if defined(__wasm__)
#include "libc.h"
#include "on_wasm.h"
#elif defined(_WIN32)
#include "on_windows.h"
#else
#include "on_posix.h"
#endif
#include "builtins.h"
#include "cpu.h"
#include "sort.h"

/* TVM's TVMParallelGroupEnv and FTVMParallelLambda. */
typedef struct {
  void *sync;
  int32_t slices;
} launch_env;
typedef int (*slice_function)(int slice, launch_env *env, void *closure);

enum { IDLE, POSTED, RUNNING, DISMISSED };
enum { SPINS = 2000, PATIENCE = 6000 }; /* Waits before a thread yields its core, and sleeps. */

/* Two cache lines each, since the hardware fetches them in pairs. */
typedef struct {
  _Alignas(128) atomic_int state;
  slice_function function;
  void *closure;
  int slice, slices;
} mailbox;

/* What a thread knows of the call that it works for. */
typedef struct {
  roulade_fault *fault;
  char *scratch;
  struct crew *crew;
  mailbox *team; /* That it leads, or NULL. */
  int team_size;
  double stalled; /* Seconds in long waits. */
} member;

void roulade_once(int *done, void (*function)(void)) {
  for (int seen; (seen = __atomic_load_n(done, __ATOMIC_ACQUIRE)) != 2; yield_core()) {
    if (seen || !__atomic_compare_exchange_n(done, &seen, 1, 0, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE))
      continue;
    function();
    __atomic_store_n(done, 2, __ATOMIC_RELEASE);
    return;
  }
}

#ifdef KEYED
static posix_key key;
static int key_tried, key_made;
static void make_key(void) { key_made = !pthread_key_create(&key, NULL); }
static int can_know_self(void) { return roulade_once(&key_tried, make_key), key_made; }
static inline member *self(void) { return pthread_getspecific(key); }
static inline void become(member *m) { pthread_setspecific(key, m); }
#else
static __thread member *current;
static int can_know_self(void) { return 1; }
static inline member *self(void) { return current; }
static inline void become(member *m) { current = m; }
#endif

void roulade_prepare_thread(void) { become(NULL); }

/* Spins at first, then lets other threads run. */
static inline void wait_a_little(int *waits) {
  if (*waits < SPINS) pause_cpu();
  else yield_core();
  *waits += *waits < PATIENCE;
}

static inline int claim(mailbox *box) {
  int expected = POSTED;
  return atomic_load_explicit(&box->state, memory_order_relaxed) == POSTED &&
         atomic_compare_exchange_strong(&box->state, &expected, RUNNING);
}

static inline __attribute__((unused)) void run_claimed(mailbox *box) {
  box->function(box->slice, &(launch_env){NULL, box->slices}, box->closure);
  atomic_store_explicit(&box->state, IDLE, memory_order_release);
}

static int work_alone(roulade_fault *fault, char *scratch, int (*work)(void *), void *argument) {
  member alone = {.fault = fault, .scratch = scratch, .team_size = 1};
  become(&alone);
  int result = work(argument);
  become(NULL);
  return result;
}

#include "crews.h"

/* Runs slice 0 here, and posts the others to every `stride`-th mailbox of this thread's team. */
static void share(member *me, slice_function function, void *closure, int slices, int stride) {
  mailbox *boxes = me->team;
  launch_env env = {NULL, slices};
  for (int k = 1; k < env.slices; k++) {
    mailbox *box = &boxes[k * stride];
    box->function = function, box->closure = closure, box->slice = k, box->slices = slices;
    atomic_store_explicit(&box->state, POSTED, memory_order_release);
    wake(me->crew, box);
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
      wait_a_little(&waits);
    }
  }
  if (since) me->stalled += roulade_seconds() - since;
}

static int launch(slice_function function, void *closure, int requested) {
  (void)requested;
  member *me = self();
  share(me, function, closure, me->team_size, 1);
  return 0;
}

#include "strands.h"

/* TVM's code calls through this pointer, and has a weak definition of it that is null. Among such
 * definitions a linker for Windows takes any, so `roulade_attach` sets it there. */
#ifdef _WIN32
__declspec(selectany)
#endif
int (*__TVMBackendParallelLaunch)(slice_function, void *, int) = launch;

static void set_launch(void) { __TVMBackendParallelLaunch = launch; }

int roulade_attach(void) {
  static int launch_set;
  roulade_once(&launch_set, set_launch);
  return can_know_self() && ++contexts;
}

void roulade_detach(void) {
  if (!--contexts) disband_idle();
}

/* The tiles of a kernel, at the offsets that scratch.py has given them. */
char *roulade_scratch(void) { return self()->scratch; }

int64_t roulade_fail(int64_t code, int64_t value, int64_t limit) {
  roulade_fault *fault = self()->fault;
  int64_t none = 0;
  if (__atomic_compare_exchange_n(&fault->code, &none, code, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
    fault->value = value, fault->limit = limit;
  return 0;
}

/* How many units of work were taken before this one. See `balanced` in schedules/loops.py. */
int64_t roulade_take(int64_t *taken) { return __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED); }

/* Wraps on overflow. A negative exponent gives the true power, rounded towards zero. */
int64_t roulade_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  uint64_t result = 1;
  for (uint64_t square = base; exponent; exponent >>= 1, square *= square) {
    if (exponent & 1) result *= square;
  }
  return result;
}

/* Members from OpenMP, whose threads PyTorch and the program may use too. One region lasts a call. */
#include <dlfcn.h>
#include <omp.h>
#include <sys/syscall.h>

int pthread_atfork(void (*)(void), void (*)(void), void (*)(void));
long syscall(long, ...);

/* OpenMP keeps a pool of threads, which a fork leaves behind: a child that waits for them hangs. */
static int forked;    /* Whoever used OpenMP before that, the pool may be gone. */
static int team_lost; /* We did. Such a child is a worker among others, and works alone. */
static atomic_int team_used;
static int quota;

static void after_fork(void) { forked = 1, team_lost = team_used; }

static __attribute__((constructor)) void start(void) {
  forked = is_forked();
  pthread_atfork(NULL, NULL, after_fork);
  quota = thread_quota();
  /* OpenMP's threads outlive a call, so their code must outlive the library that brought it. */
  Dl_info place;
  if (dladdr(omp_get_num_threads, &place))
    dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

int roulade_default_threads(void) {
  int asked = omp_get_max_threads();
  return asked < quota ? asked : quota;
}

static int may_have_team(void) { return !team_lost; }
static int is_at_hand(crew *c) { return (void)c, 1; }
static int dismiss(crew *c) { return (void)c, 1; }
static inline void wake(crew *c, mailbox *box) { (void)c, (void)box; }

static void serve(crew *c, int number) {
  mailbox *box = &c->boxes[number];
  member me = member_of(c, number);
  uint64_t own_mode = float_mode();
  become(&me), set_float_mode(c->float_mode);
  for (int waits = 0; atomic_load_explicit(&box->state, memory_order_relaxed) != DISMISSED;) {
    if (claim(box)) run_claimed(box), waits = 0;
    else if (waits < PATIENCE) wait_a_little(&waits);
    else nanosleep(&(posix_time){0, 50000}, NULL);
  }
  become(NULL), set_float_mode(own_mode);
}

static int in_region(crew *c, int threads, char *scratch, int (*work)(void *), void *argument) {
  for (int k = 0; k < threads; k++) atomic_init(&c->boxes[k].state, IDLE);
  int result = 0;
#pragma omp parallel num_threads(threads)
  {
    int number = omp_get_thread_num(), members = omp_get_num_threads();
    if (number == 0) {
      result = lead(c, members, scratch, work, argument);
      for (int k = 1; k < members; k++) atomic_store(&c->boxes[k].state, DISMISSED);
    } else {
      serve(c, number);
    }
  }
  return result;
}

static int work_with(crew *c, int threads, char *scratch, int (*work)(void *), void *argument) {
  if (!team_used) team_used = 1;
  /* Each thread has a pool of its own, and only a child's first thread is older than the fork. */
  if (!forked || syscall(SYS_gettid) != getpid()) return in_region(c, threads, scratch, work, argument);
  int result = 0;
#pragma omp parallel num_threads(1) /* A region inside another starts threads of its own. */
  result = in_region(c, threads, scratch, work, argument);
  return result;
}

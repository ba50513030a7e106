/* Members of our own. Each stays at its mailbox from call to call, and sleeps when little comes.
 *
 * A call never waits for a member to start or to wake, since it can take any slice back. */

enum { ABSENT, AWAKE, ASLEEP, RETIRED };

typedef struct worker {
  atomic_int presence;
  crew *crew;
  int number;
  thread thread;
} worker;

static int default_threads;

static void choose_default_threads(void) {
  const char *text = getenv("OMP_NUM_THREADS");
  int asked = text && atoi(text) > 0 ? atoi(text) : count_cores(), quota = thread_quota();
  default_threads = asked < 1 ? 1 : asked < quota ? asked : quota;
}

int roulade_default_threads(void) {
  static int chosen;
  return roulade_once(&chosen, choose_default_threads), default_threads;
}

static int may_have_team(void) { return 1; }
static int is_at_hand(crew *c) { return c->process == this_process(); } /* A fork copies no threads. */

static int change(worker *w, int from, int to) {
  return atomic_load_explicit(&w->presence, memory_order_relaxed) == from &&
         atomic_compare_exchange_strong(&w->presence, &from, to);
}

static inline void wake(crew *c, mailbox *box) {
  worker *w = &c->workers[box - c->boxes];
  if (change(w, ASLEEP, AWAKE)) ring_thread(&w->thread);
}

/* A worker says that it sleeps some waits before it does. So it sees a slice whose poster still
 * took it for awake, and posting needs no fence. If it did miss one, that would be taken back. */
static void serve(void *argument) {
  worker *w = argument;
  crew *c = w->crew;
  mailbox *box = &c->boxes[w->number];
  for (int waits = 0; atomic_load_explicit(&box->state, memory_order_relaxed) != DISMISSED;) {
    if (claim(box)) {
      member me = member_of(c, w->number);
      if (float_mode() != c->float_mode) set_float_mode(c->float_mode);
      become(&me), run_claimed(box);
      change(w, ASLEEP, AWAKE), waits = 0;
    } else if (waits < PATIENCE) {
      if (waits == PATIENCE - 64) w->presence = ASLEEP;
      wait_a_little(&waits);
    } else {
      if (!sleep_thread(&w->thread) && change(w, ASLEEP, RETIRED)) return;
      w->presence = AWAKE;
      waits = 0;
    }
  }
  w->presence = RETIRED;
}

/* Returns how many members there are, the caller included: fewer if the system has no more. */
static int muster(crew *c, int threads) {
  if (!c->workers && !(c->workers = calloc(c->size, sizeof *c->workers))) return 1;
  for (int k = 1; k < threads; k++) {
    worker *w = &c->workers[k];
    if (change(w, RETIRED, ABSENT)) forget_thread(&w->thread);
    if (!change(w, ABSENT, AWAKE)) continue;
    w->crew = c, w->number = k, w->thread = (thread){.body = serve, .argument = w};
    if (start_thread(&w->thread)) continue;
    w->presence = ABSENT;
    return k;
  }
  return threads;
}

static int work_with(crew *c, int threads, char *scratch, int (*work)(void *), void *argument) {
  return lead(c, muster(c, threads), scratch, work, argument);
}

/* Ends the threads. Returns whether all have let go of the crew's memory. */
static int dismiss(crew *c) {
  int count = c->workers && is_at_hand(c) ? c->size : 0, gone = 1, patient = 1;
  for (int k = 1; k < count; k++) {
    c->boxes[k].state = DISMISSED;
    if (c->workers[k].presence != ABSENT) ring_thread(&c->workers[k].thread);
  }
  for (int k = 1; k < count; k++) {
    worker *w = &c->workers[k];
    if (w->presence == ABSENT) continue;
    patient = patient && await_thread(&w->thread);
    if (w->presence == RETIRED) forget_thread(&w->thread);
    else gone = 0;
  }
  if (gone) free(c->workers);
  return gone;
}

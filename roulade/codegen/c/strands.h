/* Runs strands: loops in blocks of steps, of which each may need the same block of earlier ones.
 *
 * No block belongs to a thread. Whoever is idle takes one that is ready and runs it to its end, and
 * no block waits for anything. So one thread alone finishes them all, and with the same bits. */

static const double STEALING_SECONDS = 3e-6;

typedef struct {
  _Alignas(128) _Atomic int64_t state; /* Twice the blocks that are done, and 1 while one runs. */
} progress;

typedef struct {
  const roulade_strand *strands;
  progress *progress;
  int count, teams, width;
  mailbox *boxes;
  void *context;
} wavefront;

static int64_t blocks_of(const roulade_strand *strand) {
  return strand->trips > 0 ? (strand->trips - 1) / strand->steps + 1 : 0;
}

static void run_block(const roulade_strand *strand, void *context, int64_t block) {
  int64_t done = block * strand->steps, left = strand->trips - done;
  strand->run(context, done, left < strand->steps ? left : strand->steps);
}

/* The strand that a team should go on with, or -1. It fills in all the states as it saw them.
 * Its own come first, as their weights are in its cache, and then the one furthest behind. */
static int next_strand(const wavefront *w, int own, int64_t *states) {
  int best = -1;
  int64_t least = INT64_MAX;
  for (int k = 0; k < w->count; k++) {
    const roulade_strand *strand = &w->strands[k];
    states[k] = atomic_load_explicit(&w->progress[k].state, memory_order_acquire);
    int ready = states[k] % 2 == 0 && states[k] / 2 < blocks_of(strand);
    for (uint64_t after = strand->after; ready && after; after &= after - 1)
      ready = states[__builtin_ctzll(after)] / 2 > states[k] / 2;
    int64_t rank = states[k] / 2 + k + (strand->team % w->teams == own ? 0 : INT64_MAX / 2);
    if (ready && rank < least) best = k, least = rank;
  }
  return best;
}

/* Whether the team has taken the block. Another's strand is idle for a moment between any two
 * blocks, which is no reason to move its weights, unless that team is busy with a second one. */
static int take_block(const wavefront *w, int own, int k, const int64_t *states) {
  int home = w->strands[k].team % w->teams, at_once = home == own;
  for (int j = 0; j < w->count; j++)
    at_once |= states[j] % 2 && w->strands[j].team % w->teams == home;
  if (!at_once)
    for (double end = roulade_seconds() + STEALING_SECONDS; roulade_seconds() < end;)
      pause_cpu();
  int64_t idle = states[k];
  return atomic_compare_exchange_strong(&w->progress[k].state, &idle, idle + 1);
}

/* What the first thread of each team does, until no block is left to start. */
static int run_team(int own, launch_env *env, void *argument) {
  (void)env;
  const wavefront *w = argument;
  member *me = self();
  mailbox *outer = me->team;
  int outer_size = me->team_size, waits = 0;
  me->team = w->boxes + own * w->width, me->team_size = w->width;
  int64_t states[w->count], left, seen = -1;
  double since = roulade_seconds(), patience = 5e-4;
  do {
    int k = next_strand(w, own, states);
    left = 0;
    for (int j = 0; j < w->count; j++) left += blocks_of(&w->strands[j]) - (states[j] + 1) / 2;
    if (left != seen) { /* A wait much longer than a block is for a thread that has no core. */
      double now = roulade_seconds();
      if (waits && now - since > patience) me->stalled += now - since;
      since = now, seen = left;
    }
    if (k < 0 || !take_block(w, own, k, states)) {
      wait_a_little(&waits);
      continue;
    }
    double start = roulade_seconds();
    run_block(&w->strands[k], w->context, states[k] / 2);
    atomic_store_explicit(&w->progress[k].state, states[k] + 2, memory_order_release);
    patience = fmax(patience, 4 * (roulade_seconds() - start)), waits = 0;
  } while (left);
  me->team = outer, me->team_size = outer_size;
  return 0;
}

void roulade_run_strands(const roulade_strand *strands, int count, int teams, int width,
                         void *context) {
  member *me = self();
  int members = me->team_size;
  if (teams > members) teams = members;
  if (teams == 1) {
    for (const roulade_strand *strand = strands; strand < strands + count; strand++)
      for (int64_t block = 0; block < blocks_of(strand); block++) run_block(strand, context, block);
    return;
  }
  if (width > members / teams) width = members / teams;
  progress states[count];
  for (int k = 0; k < count; k++) atomic_init(&states[k].state, 0);
  wavefront w = {strands, states, count, teams, width, me->team, context};
  share(me, run_team, &w, teams, width);
}

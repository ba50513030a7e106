/* A crew is what one call on several threads needs: their mailboxes and scratch memory, and without
 * OpenMP the threads themselves. Contexts share crews, so there are as many as calls at once. */

static atomic_int contexts;

#ifdef __wasm__

int roulade_with_team_if_free(int threads, roulade_fault *fault, char *scratch, int (*work)(void *),
                              void *argument) {
  return (void)threads, *fault = (roulade_fault){0}, work_alone(fault, scratch, work, argument);
}

void roulade_prepare_team(int threads) { (void)threads; }
int roulade_default_threads(void) { return 1; }
static inline void wake(struct crew *c, mailbox *box) { (void)c, (void)box; }
static void disband_idle(void) {}

#else

typedef struct crew {
  int size, process;
  char *memory;          /* The mailboxes, and then the scratch memory of all members but the first. */
  mailbox *boxes;
  struct worker *workers; /* pool.h's. */
  roulade_fault *fault;  /* Of the present call. */
  uint64_t float_mode;   /* Timing decides who runs a slice, so all must round as the caller does. */
  double worked, stalled; /* Seconds in the last call, and of them in long waits. */
  double credit, alone_until;
} crew;

static member member_of(crew *c, int number) {
  char *scratch = (char *)(c->boxes + c->size) + (number - 1) * roulade_scratch_bytes();
  return (member){.fault = c->fault, .scratch = scratch, .crew = c, .team_size = 1};
}

/* What the first of so many members does. */
static int lead(crew *c, int members, char *scratch, int (*work)(void *), void *argument) {
  member leader = {c->fault, scratch, c, c->boxes, members, 0};
  become(&leader);
  double start = roulade_seconds();
  int result = work(argument);
  c->worked = roulade_seconds() - start, c->stalled = leader.stalled;
  become(NULL);
  return result;
}

#ifdef _OPENMP
#include "openmp.h"
#else
#include "pool.h"
#endif

/* Whoever takes a crew from here owns it. There is no lock for a fork to leave held. */
enum { IDLE_CREWS = 64 };
static crew *_Atomic idle_crews[IDLE_CREWS];

static void disband(crew *c) {
  if (dismiss(c)) roulade_release(c->memory), free(c);
}

static crew *take_idle(void) {
  crew *c = NULL;
  for (int k = 0; !c && k < IDLE_CREWS; k++) c = idle_crews[k] ? atomic_exchange(&idle_crews[k], NULL) : NULL;
  return c;
}

static void give_back(crew *c) {
  for (int k = 0; k < IDLE_CREWS; k++)
    if (!idle_crews[k] && atomic_compare_exchange_strong(&idle_crews[k], &(crew *){NULL}, c)) return;
  disband(c);
}

static void disband_idle(void) {
  for (crew *c; (c = take_idle());) disband(c);
}

/* NULL if the caller is to work alone, as it does for lack of memory. */
static crew *take_crew(int size) {
  if (size <= 1 || !may_have_team()) return NULL;
  crew *c = take_idle();
  if (c && c->size >= size && is_at_hand(c)) return c;
  if (c) disband(c);
  char *memory = roulade_allocate((size + 1) * sizeof(mailbox) + (size - 1) * roulade_scratch_bytes());
  if (!memory || !(c = malloc(sizeof *c))) return roulade_release(memory), NULL;
  mailbox *boxes = (mailbox *)(memory + -(uintptr_t)memory % sizeof(mailbox));
  *c = (crew){.size = size, .process = this_process(), .memory = memory, .boxes = boxes, .credit = 0.005};
  for (int k = 0; k < size; k++) atomic_init(&boxes[k].state, IDLE);
  return c;
}

/* On a busy machine, waiting for a member that has lost its core takes many times as long as a small
 * model. So a crew earns credit by working, and spends it on waiting. In debt, a `thrifty` caller
 * works alone until that is a small share of its time. */
static int with_team(int threads, int thrifty, roulade_fault *fault, char *scratch,
                     int (*work)(void *), void *argument) {
  *fault = (roulade_fault){0};
  if (threads > ROULADE_THREAD_LIMIT) threads = ROULADE_THREAD_LIMIT;
  crew *c = take_crew(threads);
  double start = c ? roulade_seconds() : 0;
  if (c && thrifty && start < c->alone_until) give_back(c), c = NULL;
  if (!c) return work_alone(fault, scratch, work, argument);
  c->fault = fault, c->float_mode = float_mode();
  int result = work_with(c, threads, scratch, work, argument);
  double end = roulade_seconds(), busy = c->worked - c->stalled;
  c->credit = fmin(c->credit + busy * (threads - 1) - (end - start - busy), 0.05);
  if (c->credit < 0) c->alone_until = end + fmin(-20 * c->credit, 0.5), c->credit = 0;
  give_back(c);
  return result;
}

int roulade_with_team(int threads, roulade_fault *fault, char *scratch, int (*work)(void *), void *argument) {
  return with_team(threads, 0, fault, scratch, work, argument);
}

int roulade_with_team_if_free(int threads, roulade_fault *fault, char *scratch, int (*work)(void *),
                              void *argument) {
  return with_team(threads, 1, fault, scratch, work, argument);
}

static int touch_scratch(void *unused) {
  crew *c = self()->crew;
  if (c) memset(c->boxes + c->size, 0, (c->size - 1) * roulade_scratch_bytes());
  return (void)unused, 0;
}

void roulade_prepare_team(int threads) { with_team(threads, 0, &(roulade_fault){0}, NULL, touch_scratch, NULL); }

#ifndef _WIN32
/* The library is unloaded, or the process ends, perhaps while another thread is in a call. */
static __attribute__((destructor)) void stop(void) {
  disband_idle();
#ifdef KEYED
  if (key_made && !contexts) pthread_key_delete(key), key_made = key_tried = 0;
#endif
}
#endif

#endif

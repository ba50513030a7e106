/* What kernels and generated entry code rely on. */
#pragma once
#include <stdint.h>

#define ROULADE_THREAD_LIMIT 256
#define ROULADE_HUGE_PAGE (2 << 20)

/* Why a call failed. A code of 0 means that it did not; see roulade_runtime/faults.py for the others. */
typedef struct {
  int64_t code, value, limit, site;
} roulade_fault;

/* Each context does the first before any call, and then the second. Threads end with the last one.
 * Returns 0 if the system has too little left. */
int roulade_attach(void);
void roulade_detach(void);

/* Runs work(argument) on this thread, with up to threads - 1 others standing by for its kernels.
 * Kernels report to `fault`. `scratch` is this thread's, from `roulade_allocate`: see scratch.py.
 * Returns what `work` returns. */
int roulade_with_team(int threads, roulade_fault *fault, char *scratch, int (*work)(void *), void *argument);
/* The same, but with fewer threads while other programs keep the cores from them. */
int roulade_with_team_if_free(int threads, roulade_fault *, char *scratch, int (*work)(void *), void *argument);

/* The scratch memory that a thread needs, in whole cache lines. Entry code defines it. */
int64_t roulade_scratch_bytes(void);

/* Has the C library give this thread its variables, which it may allocate at their first use. */
void roulade_prepare_thread(void);
/* Starts the threads of a call beforehand, and gives them their memory. */
void roulade_prepare_team(int threads);

/* A loop that runs in blocks of `steps` trips, and the last in fewer. `after` has a bit for each
 * earlier strand that must have finished a block before this one starts on it. */
typedef struct {
  void (*run)(void *context, int64_t done, int64_t rows);
  int64_t trips, steps;
  uint64_t after;
  int team; /* That runs it, unless another is idle. */
} roulade_strand;

/* Runs them all, on `teams` of `width` threads, or on as many as stand by. */
void roulade_run_strands(const roulade_strand *, int count, int teams, int width, void *context);

/* OMP_NUM_THREADS, or else the process's cores; and at most its CPU quota. */
int roulade_default_threads(void);

/* Records the call's first fault. Returns 0. */
int64_t roulade_fail(int64_t code, int64_t value, int64_t limit);

/* `bytes` are whole cache lines, and it starts on one. NULL if there is no room. */
char *roulade_allocate(int64_t bytes);
void roulade_release(void *);

/* Calls the function unless `done`, which starts as 0, shows that some thread has. Then it waits. */
void roulade_once(int *done, void (*function)(void));

double roulade_seconds(void);

/* The context that a program's steps work on, and what the steps are written in.
 * The generated file defines the counts in capitals before it includes this one. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cpu.h"
#include "device.h"

enum { HUGE_PAGE = 2 << 20 };
enum { FAULT_SIZES = 3, FAULT_MEMORY = 4 }; /* As in runtime/faults.py. */

typedef struct {
  char *data;
  int64_t bytes;
} slot;

/* All that a call changes. Calls on different contexts are independent. */
typedef struct {
  roulade_fault fault; /* First, where the caller reads it. */
  char *state;         /* Second, where another library reads it. */
  device_queue *queue; /* Third, where the caller reads it. Only a GPU has one. */
  int64_t size[SIZES + 1], trip[LOOPS + 1];
  char *tensor[TENSORS + 1], *pointer[POINTERS + 1];
  slot slot[SLOTS + 1], arena, staging;
  int measured; /* Whether the slots are planned for these sizes. */
  double *profile; /* Seconds and calls for each site, or NULL. */
} context;

/* The weights lie last, so that at any size they leave the code's addresses near. */
__asm__(".pushsection .lrodata, \"a\"\n.balign 64\n"
        "constants: .incbin \"constants.bin\"\n.popsection\n"
        ".pushsection .roulade, \"a\"\n.incbin \"description.json\"\n.popsection\n");
extern __attribute__((visibility("hidden"))) char constants[];

#include "memory.h"

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
/* Slots are measured before a rule can refuse a divisor of 0. */
static inline int64_t modulo(int64_t a, int64_t b) { return b > 0 ? (a % b + b) % b : 0; }
static inline int64_t quotient(int64_t a, int64_t b) { return b > 0 ? (a - modulo(a, b)) / b : 0; }
static inline int64_t aligned(int64_t bytes) { return (most(bytes, 1) + 63) / 64 * 64; }

static int fail(context *f, int64_t code, int64_t site, int64_t value) {
  if (DEVICE && !settle(f)) return 0; /* A kernel's fault came first. */
  f->fault = (roulade_fault){code, value, 0, site};
  return 0;
}

/* Keeps the contents, and at least doubles, so that a growing stack costs linear time. */
static int grow(context *f, slot *s, int64_t bytes) {
  bytes = most(bytes, 2 * s->bytes);
  int64_t unit = bytes < HUGE_PAGE ? 64 : HUGE_PAGE;
  bytes = (bytes + unit - 1) / unit * unit;
  char *data = allocate(bytes);
  if (!data) return fail(f, FAULT_MEMORY, -1, bytes);
  if (s->data) COPY(data, s->data, s->bytes);
  release(s->data);
  *s = (slot){data, bytes};
  return 1;
}

static inline void swap(context *f, int a, int b) {
  slot held = f->slot[a];
  f->slot[a] = f->slot[b];
  f->slot[b] = held;
}

#define BLOCK static __attribute__((noinline)) int
#define NEED(k, n) f->slot[k].bytes = most(f->slot[k].bytes, n)
#define GROW(k, n) if ((n) >= f->slot[k].bytes && !grow(f, &f->slot[k], (n) + 1)) return 0
#define REQUIRE(where, guard) if ((guard) < 0) return fail(f, FAULT_SIZES, where, 0)
#define SETTLE if (!settle(f)) return 0
#define CHECK(where) if (!DEVICE && f->fault.code) return f->fault.site = where, 0
#define CALL(where, call) \
  (MARK(where), f->profile ? clock_in(f, where), call, clock_out(f, where) : (void)call)

static __attribute__((noinline, unused)) void clock_in(context *f, int site) {
  settle(f);
  f->profile[2 * site] -= roulade_seconds();
}

static __attribute__((noinline, unused)) void clock_out(context *f, int site) {
  settle(f);
  f->profile[2 * site] += roulade_seconds();
  f->profile[2 * site + 1] += 1;
}

/* The context that a host program works on, and what its statements are written in.
 * The generated file defines the counts in capitals before it includes this one. */
#include "arithmetic.h"
#include "cpu.h"
#include "device.h"
#include "libc.h"

enum { FAULT_SIZES = 3, FAULT_MEMORY = 4 }; /* As in roulade_runtime/faults.py. */

typedef struct {
  char *data;
  int64_t bytes;
} buffer;

/* What a call has overwritten of the tensors that outlast it: see undo.h. */
typedef struct {
  char *data;
  int64_t bytes, used;
  int64_t logged[LOGGED + 1]; /* The bytes spent on each tensor, or -1 once it is there whole. */
} undo_log;

/* All that a call changes. Calls on different contexts are independent. */
typedef struct {
  roulade_fault fault; /* First, where the caller reads it. */
  char *state;         /* Second. The state tensors whose extents are fixed. */
  device_queue *queue; /* Third, where the caller reads it. Only a GPU has one. */
  int64_t size[SIZES + 1];            /* The variables of the method that runs, from the given ones. */
  int64_t extents[STATE_EXTENTS + 1]; /* Of the state, between calls. */
  char *tensor[TENSORS + 1], *pointer[POINTERS + 1], *zeros;
  char *scratch; /* The calling thread's. */
  buffer buffer[BUFFERS + 1], arena[METHODS], staging;
  undo_log undo;
  int method, flushes_denormals;
  int planned[METHODS]; /* Whether its arena is planned, for these sizes: */
  int64_t planned_sizes[METHODS][GIVEN_SIZES + 1];
  double *profile; /* Seconds and calls for each call site, or NULL. */
} context;

typedef struct {
  int rank, outermost, itemsize; /* `outermost` is the axis that comes first in memory. */
  int buffer;                    /* If an extent varies. Otherwise -1, and it lies at `offset`. */
  int64_t offset, first;         /* Its first value among the constants, or -1 for zeros. */
  int extents;                   /* The place of its first one. */
} state_tensor;

/* An extent of the state that varies, and the size that a method knows it as. */
typedef struct {
  int tensor, extent, size;
  int defines; /* If not, the call or an earlier extent has given that size its value. */
  int64_t low, high;
} state_size;

typedef struct {
  int sizes, inputs, tensors; /* How many a call gives. */
  int resets;                 /* Whether it ends a stream. */
  const state_size *state;    /* Up to one whose tensor is -1. */
  int (*execute)(context *), (*measure)(context *);
  int (*extents)(context *, int64_t *), (*tensor_bytes)(context *, int64_t *);
} method;

#include "sections.h"
#include "memory.h"

static int fail(context *ctx, int64_t code, int64_t site, int64_t value) {
  if (DEVICE && !synchronize(ctx)) return 0; /* A kernel's fault came first. */
  ctx->fault = (roulade_fault){code, value, 0, site};
  return 0;
}

/* `bytes` is checked, and over the limit or more than there is. */
static int too_large(context *ctx, int64_t bytes) {
  return fail(ctx, FAULT_MEMORY, -1, saturated(bytes));
}

static inline int over(int64_t size, int64_t limit) { return size == OVERFLOW || size > limit; }

/* Keeps the contents, and at least doubles, so that appending costs amortised constant time. */
static int grow(context *ctx, buffer *b, int64_t needed) {
  if (over(needed, LIMIT)) return too_large(ctx, needed);
  int64_t bytes = most(aligned(needed), 2 * b->bytes), unit = bytes < ROULADE_HUGE_PAGE ? 64 : ROULADE_HUGE_PAGE;
  bytes = (bytes + unit - 1) / unit * unit;
  char *data = allocate(bytes);
  if (!data) return too_large(ctx, bytes);
  COPY(data, b->data, b->bytes);
  release(b->data);
  *b = (buffer){data, bytes};
  return 1;
}

/* A buffer that has been reserved has an address, even if it holds nothing. */
static inline int reserve(context *ctx, buffer *b, int64_t bytes) {
  return (b->data && !over(bytes, b->bytes)) || grow(ctx, b, bytes);
}

static inline int need(context *ctx, buffer *b, int64_t bytes) {
  b->bytes = most(b->bytes, bytes);
  return !over(bytes, LIMIT) || too_large(ctx, bytes);
}

static inline void swap(context *ctx, int a, int b) {
  buffer held = ctx->buffer[a];
  ctx->buffer[a] = ctx->buffer[b];
  ctx->buffer[b] = held;
}

static __attribute__((unused)) int broken(context *ctx, int site, int64_t guard) {
  return guard == OVERFLOW ? too_large(ctx, guard) : fail(ctx, FAULT_SIZES, site, 0);
}

#include "ranges.h"
#include "undo.h"

#define BLOCK static __attribute__((noinline)) int
#define NEED(k, n) if (!need(ctx, &ctx->buffer[k], n)) return 0
#define RESERVE(k, n) if (!reserve(ctx, &ctx->buffer[k], n)) return 0
#define AT_MOST(n, limit) if (over(n, limit)) return too_large(ctx, n)
#define REQUIRE(where, guard) if ((guard) < 0) return broken(ctx, where, guard)
#define SYNCHRONIZE if (DEVICE && !synchronize(ctx)) return 0
#define CHECK(where) if (!DEVICE && ctx->fault.code) return ctx->fault.site = where, 0
#define CALL(where, counts, call) \
  (MARK(where), ctx->profile ? clock_in(ctx, where), call, clock_out(ctx, where, counts) : (void)call)

static __attribute__((noinline, unused)) void clock_in(context *ctx, int site) {
  synchronize(ctx);
  ctx->profile[2 * site] -= roulade_seconds();
}

static __attribute__((noinline, unused)) void clock_out(context *ctx, int site, int counts) {
  synchronize(ctx);
  ctx->profile[2 * site] += roulade_seconds();
  ctx->profile[2 * site + 1] += counts;
}

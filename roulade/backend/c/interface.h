/* The functions that roulade_runtime/library.py calls. They are part of the library's format.
 * None may end as those of standalone.h do, whose names begin with whatever a user likes.
 * The generated file has defined blocks, methods, arena_of and bound_buffers. */
#include "planning.h"
#include "state.h"

void roulade_reset_context(context *ctx) {
  enter(ctx);
  reset_state(ctx);
}

/* Returns how many it has written. */
int roulade_state_extents(context *ctx, int64_t *numbers) {
  memcpy(numbers, ctx->extents, STATE_EXTENTS * sizeof *numbers);
  return STATE_EXTENTS;
}

/* See state.h. The tensors are in the host's memory, and those that are NULL are left out. */
int roulade_save_state(context *ctx, char *const *to) {
  enter(ctx);
  ctx->fault.code = 0; /* That of the last call. */
  for (int k = 0; k < STATE_TENSORS; k++)
    if (to[k]) transfer(ctx, &state_tensors[k], to[k], 1);
  return synchronize(ctx);
}

int roulade_load_state(context *ctx, const int64_t *numbers, char *const *from) {
  enter(ctx);
  if (!resize_state(ctx, numbers)) return 0;
  for (int k = 0; k < STATE_TENSORS; k++)
    if (from[k]) transfer(ctx, &state_tensors[k], from[k], 0);
  return synchronize(ctx);
}

int roulade_copy_state(context *ctx, const context *from) {
  enter(ctx);
  return copy_state(ctx, from);
}

void roulade_destroy_context(context *ctx) {
  enter(ctx);
  for (int k = 0; k < BUFFERS; k++)
    if (arena_of[k] < 0) release(ctx->buffer[k].data);
  for (int k = 0; k < METHODS; k++) release(ctx->arena[k].data);
  release(ctx->staging.data);
  release(ctx->state);
  release_zeros(ctx->zeros);
  detach();
  roulade_release(ctx->scratch);
  free(ctx->undo.data);
  free(ctx);
  roulade_detach();
}

context *roulade_create_context(void) {
  context *ctx = calloc(1, sizeof *ctx);
  if (!ctx || !roulade_attach()) return free(ctx), NULL;
  if (!attach(ctx)) return free(ctx), roulade_detach(), NULL;
  ctx->scratch = roulade_allocate(aligned(roulade_scratch_bytes()));
  ctx->state = allocate(aligned(STATE_BYTES));
  if (ZEROS_BYTES) ctx->zeros = take_zeros();
  if (ctx->scratch && ctx->state && (ctx->zeros || !ZEROS_BYTES) && reset_state(ctx)) return ctx;
  return roulade_destroy_context(ctx), NULL;
}

/* `largest` is NULL, or as `reserve_all` takes it. Returns 0 for lack of memory. */
int roulade_configure_context(context *ctx, int flushes_denormals, const int64_t *largest) {
  enter(ctx);
  ctx->flushes_denormals = flushes_denormals;
  roulade_prepare_thread();
  return !largest || reserve_all(ctx, largest);
}

#if DEVICE
/* Room on the device for a call's inputs and results that are not there. NULL on failure. */
char *roulade_stage(context *ctx, int64_t bytes) {
  return reserve(ctx, &ctx->staging, bytes) ? ctx->staging.data : NULL;
}
#endif

/* `call` is the number of a method, and then its given sizes. */
static const method *begin(context *ctx, const int64_t *call) {
  const method *m = &methods[ctx->method = *call++];
  for (int k = 0; k < m->sizes; k++) ctx->size[k] = call[k];
  return m;
}

/* Writes the extents of every result, one after the other, and then each result's address.
 * Given a `call`, that is right for the results that the caller allocates. After a call, and given
 * NULL, it is right for those that the context owns too. */
void roulade_results(context *ctx, const int64_t *call, int64_t *numbers) {
  const method *m = call ? begin(ctx, call) : &methods[ctx->method];
  numbers += m->extents(ctx, numbers);
  for (int k = m->inputs; k < m->tensors; k++) *numbers++ = (uintptr_t)ctx->tensor[k];
}

static int execute(void *ctx) { return methods[((context *)ctx)->method].execute(ctx); }

/* `arguments` are a call as `begin` takes it, and then the addresses of the inputs and the results.
 * A `driver`, if there is one, runs the bytecode in place of `execute`. Returns the fault's code. */
int roulade_run_context(context *ctx, const int64_t *arguments, int threads, double *profile,
                        int (*driver)(void *)) {
  const method *m = begin(ctx, arguments);
  for (int k = 0; k < m->tensors; k++) ctx->tensor[k] = (char *)(intptr_t)arguments[1 + m->sizes + k];
  ctx->profile = profile, ctx->fault.code = 0;
  if (!plan(ctx) || !take_extents(ctx, m)) return ctx->fault.code;
  uint64_t callers = ctx->flushes_denormals ? float_mode() : FLUSHING;
  int changes = (callers & FLUSHING) != FLUSHING;
  if (changes) set_float_mode(callers | FLUSHING); /* The team takes it from this thread. */
  roulade_with_team_if_free(threads, &ctx->fault, ctx->scratch, driver ? driver : execute, ctx);
  if (changes) set_float_mode(callers);
  finish_call(ctx);
  if (ctx->fault.code) return ctx->fault.code;
  give_extents(ctx, m, ctx->extents);
  if (m->resets) reset_state(ctx);
  return ctx->fault.code;
}

/* TVM's TVMFFIAny, and its index for an integer. */
typedef struct {
  int32_t type, padding;
  int64_t value;
} any;
enum { ANY_INTEGER = 1 };

/* The one function that the VM's bytecode calls, with a context and the number of a block. */
int roulade_block(void *self, const any *arguments, int32_t count, any *result) {
  (void)self, (void)count;
  *result = (any){ANY_INTEGER, 0, blocks[arguments[1].value]((context *)(intptr_t)arguments[0].value)};
  return 0;
}

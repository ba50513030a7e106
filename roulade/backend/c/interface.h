/* The functions that runtime/library.py calls. They are part of the library's format.
 * None may end as those of standalone.h do, whose names begin with whatever a user likes.
 * The generated file has defined blocks, in_arena, execute, measure and extents. */
#include "state.h"

void roulade_reset_context(context *ctx) {
  enter(ctx);
  reset_state(ctx);
}

/* See state.h. The tensors are in the host's memory. */
int roulade_state_extents(context *ctx, int64_t *numbers) { return state_extents(ctx, numbers); }

int roulade_save_state(context *ctx, char *const *to) {
  enter(ctx);
  ctx->fault.code = 0; /* That of the last call. */
  return save_state(ctx, to);
}

int roulade_load_state(context *ctx, const int64_t *numbers, char *const *from) {
  enter(ctx);
  return load_state(ctx, numbers, from);
}

void roulade_destroy_context(context *ctx) {
  enter(ctx);
  for (int k = 0; k < BUFFERS; k++)
    if (!in_arena[k]) release(ctx->buffer[k].data);
  release(ctx->arena.data);
  release(ctx->staging.data);
  release(ctx->state);
  release(ctx->zeros);
  detach();
  free(ctx->undo.data);
  free(ctx);
}

context *roulade_create_context(void) {
  context *ctx = calloc(1, sizeof *ctx);
  if (!ctx || !attach(ctx)) return free(ctx), NULL;
  ctx->state = allocate(aligned(STATE_BYTES));
  if (ZEROS_BYTES && (ctx->zeros = allocate(aligned(ZEROS_BYTES)))) clear(ctx->zeros, ZEROS_BYTES);
  if (ctx->state && (ctx->zeros || !ZEROS_BYTES) && reset_state(ctx)) return ctx;
  return roulade_destroy_context(ctx), NULL;
}

#if DEVICE
/* Room on the device for a call's inputs and results that are not there. NULL on failure. */
char *roulade_stage(context *ctx, int64_t bytes) {
  return reserve(ctx, &ctx->staging, bytes) ? ctx->staging.data : NULL;
}
#endif

/* Measures the buffers of the arena for the given sizes, and lays them out in it. */
static int plan(context *ctx) {
  int64_t total = 0;
  for (int k = 0; k < BUFFERS; k++)
    if (in_arena[k]) ctx->buffer[k].bytes = 0;
  if (!measure(ctx)) return 0;
  for (int k = 0; k < BUFFERS; k++)
    if (in_arena[k]) total = checked_add(total, aligned(ctx->buffer[k].bytes));
  if (over(total, ctx->arena.bytes)) {
    release(ctx->arena.data); /* It holds nothing that `grow` should keep. */
    ctx->arena = (buffer){0};
    if (!grow(ctx, &ctx->arena, total)) return 0;
  }
  char *next = ctx->arena.data;
  for (int k = 0; k < BUFFERS; k++)
    if (in_arena[k]) ctx->buffer[k].data = next, next += aligned(ctx->buffer[k].bytes);
  return 1;
}

static void set_sizes(context *ctx, const int64_t *sizes) {
  ctx->planned &= !memcmp(ctx->size, sizes, GIVEN_SIZES * sizeof *sizes);
  memcpy(ctx->size, sizes, GIVEN_SIZES * sizeof *sizes);
}

/* Writes the extents of every result, one after the other, and then each result's address.
 * Given `sizes`, that is right for the results that the caller allocates. After a call, and given
 * NULL, it is right for those that the context owns too. */
void roulade_results(context *ctx, const int64_t *sizes, int64_t *numbers) {
  if (sizes) set_sizes(ctx, sizes);
  numbers += extents(ctx, numbers);
  for (int k = INPUTS; k < TENSORS; k++) *numbers++ = (intptr_t)ctx->tensor[k];
}

/* `arguments` are the given sizes, and then the addresses of the inputs and of the results.
 * A `driver`, if there is one, runs the bytecode in place of `execute`. Returns the fault's code. */
int roulade_run_context(context *ctx, const int64_t *arguments, int threads, double *profile,
                      int (*driver)(void *)) {
  set_sizes(ctx, arguments);
  for (int k = 0; k < TENSORS; k++) ctx->tensor[k] = (char *)(intptr_t)arguments[GIVEN_SIZES + k];
  ctx->profile = profile;
  if (!ctx->planned && !(ctx->planned = plan(ctx))) return ctx->fault.code;
  roulade_with_team_if_free(threads, &ctx->fault, driver ? driver : (int (*)(void *))execute, ctx);
  finish_call(ctx);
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
  *result = (any){ANY_INTEGER, 0, blocks[arguments[1].value]((context *)arguments[0].value)};
  return 0;
}

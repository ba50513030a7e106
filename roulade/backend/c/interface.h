/* The functions that runtime/library.py calls. They are part of the library's format.
 * None may end as those of standalone.h do, whose names begin with whatever a user likes.
 * The generated file has defined blocks, execute, measure_slots, extents and reset_state. */

void roulade_reset_frame(context *f) {
  enter(f);
  reset_state(f);
  settle(f);
}

/* Makes `f` go on from the state of `from`, whose library has the same tensors in its state. */
void roulade_take_state(context *f, const context *from) { memcpy(f->state, from->state, STATE_BYTES); }

void roulade_destroy_frame(context *f) {
  enter(f);
  for (int k = 0; !PLANNED && k < SLOTS; k++) release(f->slot[k].data);
  release(f->arena.data);
  release(f->staging.data);
  release(f->state);
  detach();
  free(f);
}

context *roulade_create_frame(void) {
  context *f = calloc(1, sizeof *f);
  if (!f || !attach(f)) return free(f), NULL;
  if ((f->state = allocate(aligned(STATE_BYTES))) && reset_state(f) && settle(f)) return f;
  return roulade_destroy_frame(f), NULL;
}

#if DEVICE
/* Room on the device for a call's inputs and results that are not there. NULL on failure. */
char *roulade_stage(context *f, int64_t bytes) {
  return bytes < f->staging.bytes || grow(f, &f->staging, bytes + 1) ? f->staging.data : NULL;
}
#endif

static int plan(context *f) {
  int64_t total = 0;
  for (int k = 0; k < SLOTS; k++) f->slot[k].bytes = 0;
  measure_slots(f);
  for (int k = 0; k < SLOTS; k++) total += aligned(f->slot[k].bytes);
  if (total > f->arena.bytes) {
    release(f->arena.data);
    f->arena = (slot){0};
    if (!grow(f, &f->arena, total)) return 0;
  }
  char *next = f->arena.data;
  for (int k = 0; k < SLOTS; next += aligned(f->slot[k++].bytes)) f->slot[k].data = next;
  return 1;
}

static void set_sizes(context *f, const int64_t *sizes) {
  f->measured &= !memcmp(f->size, sizes, GIVEN_SIZES * sizeof *sizes);
  memcpy(f->size, sizes, GIVEN_SIZES * sizeof *sizes);
}

/* Writes the extents of every result, one after the other, and then each result's address.
 * On the graph executor the extents follow from `sizes`. The VM must have run; give it NULL. */
void roulade_results(context *f, const int64_t *sizes, int64_t *numbers) {
  if (sizes) set_sizes(f, sizes);
  numbers += extents(f, numbers);
  for (int k = INPUTS; k < TENSORS; k++) *numbers++ = (intptr_t)f->tensor[k];
}

/* `arguments` are the given sizes, and then the addresses of the inputs and of the results.
 * A library for the VM needs a `driver`, which runs the bytecode. Returns the fault's code. */
int roulade_run_frame(context *f, const int64_t *arguments, int threads, double *profile,
                      int (*driver)(void *)) {
  set_sizes(f, arguments);
  for (int k = 0; k < TENSORS; k++) f->tensor[k] = (char *)(intptr_t)arguments[GIVEN_SIZES + k];
  f->profile = profile;
  if (PLANNED && !f->measured && !(f->measured = plan(f))) return f->fault.code;
  roulade_with_team_if_free(threads, &f->fault, PLANNED ? (int (*)(void *))execute : driver, f);
  settle(f);
  return f->fault.code;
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

/* The functions that linker/js/loader.mjs calls, on top of those of standalone.h.
 * They are part of the library's format. */
#define JS(name) __attribute__((export_name(#name))) js_##name

/* The loader copies the weights here from their section. */
_Alignas(64) char constants[CONSTANTS_BYTES + 1];

/* Sizes and addresses pass through here, both ways. They are doubles because JavaScript would
 * allocate a BigInt for each integer of 64 bits. */
static double numbers[GIVEN_SIZES + TENSORS + RESULT_EXTENTS + STATE_EXTENTS + 2];

/* Where the caller's tensors lie during a call. No two calls overlap, so all contexts share it. */
static buffer staged;
static int64_t call[1 + GIVEN_SIZES + TENSORS], call_bytes[TENSORS + 1];

char *JS(weights)(void) { return constants; }
int JS(weight_bytes)(void) { return CONSTANTS_BYTES; }
double *JS(numbers)(void) { return numbers; }

handle *JS(create)(void) { return PUBLIC(create)(); }
handle *JS(clone)(handle *h) { return PUBLIC(clone)(h); }
void JS(destroy)(handle *h) { PUBLIC(destroy)(h); }
void JS(reset)(handle *h) { PUBLIC(reset)(h); }
void JS(seed)(handle *h, uint64_t seed) { PUBLIC(seed)(h, seed); }
const char *JS(error)(handle *h) { return h->error; }

static int make_room(handle *h, int64_t bytes) {
  *h->error = 0;
  return reserve(h->ctx, &staged, bytes) ? 0 : explain(h);
}

/* Gives a tensor's address and its extents. Returns where the next one's go. */
static double *give(double *to, const char *data, const int64_t *extents, int rank) {
  *to++ = (uintptr_t)data;
  for (int axis = 0; axis < rank; axis++) *to++ = extents[axis];
  return to;
}

/* Takes a method's sizes, and gives the address of room for each input. */
int JS(prepare)(handle *h, int method) {
  *h->error = 0, call[0] = method;
  for (int k = 0; k < methods[method].sizes; k++) call[1 + k] = numbers[k];
  int code = measure_call(h, call, call_bytes);
  if (code) return code;
  int64_t *at = call + 1 + M->sizes, end = 0;
  for (int k = 0; k < M->tensors; k++) {
    at[k] = end;
    if (tensor_rules[k].role == INPUT || tensor_rules[k].role == GIVEN) end += aligned(call_bytes[k]);
  }
  if ((code = make_room(h, end))) return code;
  for (int k = 0; k < M->tensors; k++) numbers[k] = at[k] += (intptr_t)staged.data;
  return 0;
}

/* Makes the call that has been prepared, and gives each result. */
int JS(run)(handle *h) {
  int64_t extents[RESULT_EXTENTS + 1], *own = extents, *at = call + 1 + M->sizes;
  int code = make_call(h, call, call_bytes, NULL);
  if (code) return code;
  M->extents(h->ctx, extents);
  double *next = numbers;
  for (int k = M->inputs; k < M->tensors; own += tensor_rules[k++].rank) {
    char *data = tensor_rules[k].role == OWNED ? LENT[k].data : (char *)(intptr_t)at[k];
    next = give(next, data, own, tensor_rules[k].rank);
  }
  return 0;
}

/* Gives the address of room for what `set_state` or `restore` will read. */
int JS(stage)(handle *h, double bytes) {
  int code = make_room(h, bytes);
  return numbers[0] = (uintptr_t)staged.data, code;
}

int JS(has_state)(handle *h, int k) { return !PUBLIC(get_state)(h, state_rules[k].name, NULL, NULL); }

int JS(get_state)(handle *h, int k) {
  int64_t shape[STATE_EXTENTS + 1];
  int code = make_room(h, state_bytes(&state_tensors[k], h->ctx->extents));
  if (code || (code = PUBLIC(get_state)(h, state_rules[k].name, staged.data, shape))) return code;
  return give(numbers, staged.data, shape, state_tensors[k].rank), 0;
}

/* Takes its extents. */
int JS(set_state)(handle *h, int k) {
  int64_t shape[STATE_EXTENTS + 1];
  for (int axis = 0; axis < state_tensors[k].rank; axis++) shape[axis] = numbers[axis];
  return PUBLIC(set_state)(h, state_rules[k].name, staged.data, shape);
}

int JS(save)(handle *h) {
  int64_t bytes = PUBLIC(save)(h, NULL, 0);
  int code = make_room(h, bytes);
  if (!code) PUBLIC(save)(h, staged.data, bytes), give(numbers, staged.data, &bytes, 1);
  return code;
}

int JS(restore)(handle *h, double bytes) { return PUBLIC(restore)(h, staged.data, bytes); }

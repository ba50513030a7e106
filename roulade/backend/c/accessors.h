/* The functions of NAME.h that read and set the state. standalone.py has defined STATE_RULES. */

typedef struct {
  const char *name;
  const int64_t *fixed; /* Its extents, with -1 for one that varies. */
  const int *enters;    /* The phase that setting it leads to, from each; or NULL. See roulade_runtime/phases.py. */
} state_rule;

static const state_rule state_rules[] = {STATE_RULES{0}};

static int64_t *phase_of(handle *h) {
  return PHASE < 0 ? NULL : (int64_t *)state_address(h->ctx, &state_tensors[most(PHASE, 0)]);
}

static int find_state(handle *h, const char *name) {
  *h->error = 0;
  for (int k = 0; name && k < STATE_TENSORS; k++)
    if (state_rules[k].name && !strcmp(name, state_rules[k].name)) return k;
  return say(h, -1, "the state has no tensor '%s'", name ? name : "");
}

static int fits(int k, const int64_t *shape) {
  for (int axis = 0; axis < state_tensors[k].rank; axis++) {
    int64_t fixed = state_rules[k].fixed[axis];
    if (fixed < 0 ? shape[axis] < 0 || shape[axis] > LIMIT : shape[axis] != fixed) return 0;
  }
  return !over(span(state_tensors[k].itemsize, shape, 0, state_tensors[k].rank), LIMIT);
}

int PUBLIC(get_state)(handle *h, const char *name, void *data, int64_t *shape) {
  int k = h ? find_state(h, name) : -1;
  if (k < 0) return FAULT_ARGUMENT;
  const state_tensor *t = &state_tensors[k];
  const int *enters = state_rules[k].enters;
  if (enters && enters[*phase_of(h)] != *phase_of(h))
    return say(h, FAULT_ARGUMENT, "the state '%s' has no value yet", name);
  if (shape) memcpy(shape, h->ctx->extents + t->extents, t->rank * sizeof *shape);
  if (data) transfer(h->ctx, t, data, 1);
  return 0;
}

int PUBLIC(set_state)(handle *h, const char *name, const void *data, const int64_t *shape) {
  int k = h ? find_state(h, name) : -1;
  if (k < 0) return FAULT_ARGUMENT;
  const state_tensor *t = &state_tensors[k];
  int64_t all[STATE_EXTENTS + 1];
  memcpy(all, h->ctx->extents, sizeof all);
  if (shape) memcpy(all + t->extents, shape, t->rank * sizeof *shape);
  if (!fits(k, all + t->extents)) return say(h, FAULT_SIZES, "the state '%s' cannot have that shape", name);
  if (!data && state_bytes(t, all)) return say(h, FAULT_ARGUMENT, "the data for '%s' is NULL", name);
  if (!resize_state(h->ctx, all)) return explain(h);
  transfer(h->ctx, t, (char *)data, 0);
  if (state_rules[k].enters) *phase_of(h) = state_rules[k].enters[*phase_of(h)];
  return 0;
}

void PUBLIC(seed)(handle *h, uint64_t seed) {
  if (h && GENERATOR >= 0) transfer(h->ctx, &state_tensors[most(GENERATOR, 0)], (char *)(uint64_t[]){seed, 0}, 0);
}

/* A snapshot is a digest of the state's names and types, its extents, and then each dense tensor. */
enum { SNAPSHOT_HEAD = sizeof(int64_t) * (1 + STATE_EXTENTS) };

int64_t PUBLIC(save)(handle *h, void *to, int64_t room) {
  if (!h) return 0;
  int64_t bytes = SNAPSHOT_HEAD;
  for (int k = 0; k < STATE_TENSORS; k++) bytes += state_bytes(&state_tensors[k], h->ctx->extents);
  if (!to || room < bytes) return bytes;
  char *next = (char *)memcpy(to, &(int64_t){STATE_DIGEST}, sizeof(int64_t)) + SNAPSHOT_HEAD;
  memcpy((char *)to + sizeof(int64_t), h->ctx->extents, SNAPSHOT_HEAD - sizeof(int64_t));
  for (int k = 0; k < STATE_TENSORS; next += state_bytes(&state_tensors[k++], h->ctx->extents))
    transfer(h->ctx, &state_tensors[k], next, 1);
  return bytes;
}

int PUBLIC(restore)(handle *h, const void *from, int64_t bytes) {
  if (!h) return FAULT_ARGUMENT;
  int64_t head[1 + STATE_EXTENTS], phase = 0, end = SNAPSHOT_HEAD;
  char *tensors[STATE_TENSORS + 1];
  int sound = from && bytes >= end && *(int64_t *)memcpy(head, from, end) == STATE_DIGEST;
  for (int k = 0; sound && k < STATE_TENSORS; k++) {
    tensors[k] = (char *)from + end;
    sound = fits(k, head + 1 + state_tensors[k].extents) &&
            (end += state_bytes(&state_tensors[k], head + 1)) <= bytes;
    if (sound && k == PHASE) memcpy(&phase, tensors[k], sizeof phase);
  }
  *h->error = 0;
  if (!sound || end != bytes || phase < 0 || phase >= PHASES)
    return say(h, FAULT_ARGUMENT, "this is not a whole snapshot of this model's state");
  return roulade_load_state(h->ctx, head + 1, tensors) ? 0 : explain(h);
}

/* Reads and sets the state as dense tensors, however it lies in the context.
 * The generated file has defined state_tensors. Extents come in a row, tensor after tensor. */

static char *state_address(const context *ctx, const state_tensor *t) {
  return t->buffer < 0 ? ctx->state + t->offset : ctx->buffer[t->buffer].data;
}

/* `factor` times the extents from one axis up to another, checked. */
static int64_t span(int64_t factor, const int64_t *extents, int from, int to) {
  while (from < to) factor = checked_multiply(factor, extents[from++]);
  return factor;
}

/* Copies between the dense tensor and the context's, in which one axis has moved to the front. */
static void transfer(const context *ctx, const state_tensor *t, const int64_t *extents, char *dense,
                     int saves) {
  int64_t bytes = span(t->itemsize, extents, 0, t->rank);
  int64_t outer = bytes ? span(1, extents, 0, t->outermost) : 0;
  int64_t rows = outer > 1 ? extents[t->outermost] : 1;
  for (int64_t i = 0; i < outer; i++)
    for (int64_t j = 0, run = bytes / outer / rows; j < rows; j++) {
      char *own = state_address(ctx, t) + (j * outer + i) * run;
      char *other = dense + (i * rows + j) * run;
      COPY(saves ? other : own, saves ? own : other, run);
    }
}

/* Returns how many extents it has written. */
static int state_extents(const context *ctx, int64_t *extents) {
  for (const state_tensor *t = state_tensors; t < state_tensors + STATE_TENSORS; t++)
    for (int k = 0; k < t->rank; k++)
      *extents++ = t->variables[k] < 0 ? t->first_shape[k] : ctx->size[t->variables[k]];
  return STATE_EXTENTS;
}

static int save_state(context *ctx, char *const *to) {
  ctx->fault.code = 0;
  int64_t all[STATE_EXTENTS + 1], *extents = all;
  state_extents(ctx, all);
  for (int k = 0; k < STATE_TENSORS; extents += state_tensors[k++].rank)
    transfer(ctx, &state_tensors[k], extents, to[k], 1);
  return synchronize(ctx);
}

/* The extents must fit the state's types. Returns 0 for lack of memory, with the state unchanged. */
static int resize_state(context *ctx, const int64_t *all) {
  const int64_t *extents = all;
  const state_tensor *t, *end = state_tensors + STATE_TENSORS;
  for (t = state_tensors; t < end; extents += t++->rank) {
    int64_t bytes = span(t->itemsize, extents, 0, t->rank);
    if (t->buffer >= 0 && !reserve(ctx, &ctx->buffer[t->buffer], bytes)) return 0;
  }
  for (t = state_tensors, extents = all; t < end; extents += t++->rank)
    for (int k = 0; k < t->rank; k++)
      if (t->variables[k] >= 0) ctx->size[t->variables[k]] = extents[k];
  return 1;
}

/* A tensor that is NULL becomes zeros. */
static int load_state(context *ctx, const int64_t *extents, char *const *from) {
  ctx->fault.code = 0;
  if (!resize_state(ctx, extents)) return 0;
  for (int k = 0; k < STATE_TENSORS; extents += state_tensors[k++].rank) {
    const state_tensor *t = &state_tensors[k];
    if (from[k]) transfer(ctx, t, extents, from[k], 0);
    else clear(state_address(ctx, t), span(t->itemsize, extents, 0, t->rank));
  }
  return synchronize(ctx);
}

static int reset_state(context *ctx) {
  int64_t all[STATE_EXTENTS + 1] = {0}, *extents = all;
  char *first[STATE_TENSORS + 1] = {0};
  for (int k = 0; k < STATE_TENSORS; extents += state_tensors[k++].rank) {
    const state_tensor *t = &state_tensors[k];
    memcpy(extents, t->first_shape, t->rank * sizeof *extents);
    first[k] = t->first < 0 ? NULL : constants + t->first;
  }
  return load_state(ctx, all, first);
}

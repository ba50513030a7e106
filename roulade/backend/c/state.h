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

static int64_t state_bytes(const state_tensor *t, const int64_t *all) {
  return span(t->itemsize, all + t->extents, 0, t->rank);
}

/* Copies between the dense tensor and the context's, in which one axis has moved to the front. */
static void transfer(const context *ctx, const state_tensor *t, char *dense, int saves) {
  const int64_t *extents = ctx->extents + t->extents;
  int64_t bytes = state_bytes(t, ctx->extents);
  int64_t outer = bytes ? span(1, extents, 0, t->outermost) : 0;
  int64_t rows = outer > 1 ? extents[t->outermost] : 1;
  for (int64_t i = 0; i < outer; i++)
    for (int64_t j = 0, run = bytes / outer / rows; j < rows; j++) {
      char *own = state_address(ctx, t) + (j * outer + i) * run;
      char *other = dense + (i * rows + j) * run;
      COPY(saves ? other : own, saves ? own : other, run);
    }
}

/* The extents must fit the state's types. Returns 0 for lack of memory, with the state unchanged. */
static int resize_state(context *ctx, const int64_t *all) {
  ctx->fault.code = 0; /* That of the last call. */
  for (const state_tensor *t = state_tensors; t < state_tensors + STATE_TENSORS; t++)
    if (t->buffer >= 0 && !reserve(ctx, &ctx->buffer[t->buffer], state_bytes(t, all))) return 0;
  memcpy(ctx->extents, all, STATE_EXTENTS * sizeof *all);
  return 1;
}

static int reset_state(context *ctx) {
  if (!resize_state(ctx, first_extents)) return 0;
  for (const state_tensor *t = state_tensors; t < state_tensors + STATE_TENSORS; t++) {
    if (t->first >= 0) transfer(ctx, t, constants + t->first, 0);
    else clear(state_address(ctx, t), state_bytes(t, first_extents));
  }
  return synchronize(ctx);
}

static int copy_state(context *ctx, const context *from) {
  if (!resize_state(ctx, from->extents)) return 0;
  for (const state_tensor *t = state_tensors; t < state_tensors + STATE_TENSORS; t++)
    COPY(state_address(ctx, t), state_address(from, t), state_bytes(t, ctx->extents));
  return synchronize(ctx);
}

/* Writes the state's extents, as the method's sizes have them, over those in `all`. */
static void give_extents(const context *ctx, const method *m, int64_t *all) {
  for (const state_size *s = m->state; s->tensor >= 0; s++) all[s->extent] = ctx->size[s->size];
}

/* Sets a method's sizes from the state's extents, which must agree with those that are set.
 * A tensor that is still empty along an axis that the call sizes, as a batch, starts from zeros. */
static int take_extents(context *ctx, const method *m) {
  int starts = 0;
  for (const state_size *s = m->state; s->tensor >= 0; s++) {
    int64_t n = ctx->extents[s->extent];
    if (s->defines) ctx->size[s->size] = n;
    if (n == ctx->size[s->size] && s->low <= n && n <= s->high) continue;
    if (n || s->size >= m->sizes) return fail(ctx, FAULT_SIZES, -1 - s->tensor, n);
    starts = 1;
  }
  if (!starts) return 1;
  int64_t all[STATE_EXTENTS + 1];
  memcpy(all, ctx->extents, sizeof all), give_extents(ctx, m, all);
  for (const state_tensor *t = state_tensors; t < state_tensors + STATE_TENSORS; t++) {
    if (t->buffer < 0 || state_bytes(t, ctx->extents)) continue;
    if (!reserve(ctx, &ctx->buffer[t->buffer], state_bytes(t, all))) return 0;
    clear(state_address(ctx, t), state_bytes(t, all));
  }
  return 1;
}

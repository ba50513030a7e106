/* The undo log, by which a call that fails leaves state and written arguments as they were.
 * It lies in the host's memory, and is a stack: some old bytes, then where they came from. */

typedef struct {
  char **base; /* A buffer may move before the call ends. */
  int64_t offset, bytes;
} undo_entry;

/* `Blocks` of host/statements.py. */
typedef struct {
  const char *offsets;
  int64_t start, number, itemsize, rank;
  const int64_t *extents, *strides;
} tensor_part;

static int reserve_log(context *ctx, int64_t bytes) {
  undo_log *log = &ctx->undo;
  if (bytes <= log->bytes) return 1;
  if (!synchronize(ctx)) return 0; /* A device may still be copying into it. */
  bytes = most(bytes, 2 * log->bytes);
  char *data = bytes > PTRDIFF_MAX ? NULL : realloc(log->data, bytes);
  if (!data) return too_large(ctx, bytes);
  log->data = data, log->bytes = bytes;
  return 1;
}

static int log_bytes(context *ctx, char **base, int64_t offset, int64_t bytes) {
  undo_log *log = &ctx->undo;
  undo_entry entry = {base, offset, bytes};
  int64_t end = log->used + bytes + sizeof entry;
  if (!reserve_log(ctx, end)) return 0;
  COPY(log->data + log->used, *base + offset, bytes);
  memcpy(log->data + end - sizeof entry, &entry, sizeof entry);
  log->used = end;
  return 1;
}

/* Logs one block, from `axis` inwards. */
static int log_block(context *ctx, char **base, int64_t offset, const tensor_part *p, int axis) {
  if (axis == p->rank) return log_bytes(ctx, base, offset, p->itemsize);
  if (axis == p->rank - 1 && p->strides[axis] == 1)
    return log_bytes(ctx, base, offset, p->extents[axis] * p->itemsize);
  for (int64_t i = 0; i < p->extents[axis]; i++)
    if (!log_block(ctx, base, offset + i * p->strides[axis] * p->itemsize, p, axis + 1)) return 0;
  return 1;
}

/* The room that `log_block` takes. */
static int64_t block_room(const tensor_part *p) {
  int dense = p->rank && p->strides[p->rank - 1] == 1;
  int64_t room = sizeof(undo_entry) + p->itemsize * (dense ? p->extents[p->rank - 1] : 1);
  for (int axis = 0; axis < p->rank - dense; axis++) room *= p->extents[axis];
  return room;
}

/* Logs a part of a tensor of `bytes`, or all of it. Once its parts would take more room than it
 * has, it is logged whole and then no more, so the log stays small however long a loop runs. */
static __attribute__((unused)) int remember(context *ctx, int tensor, char **base, int64_t offset,
                                            int64_t bytes, const tensor_part *p) {
  int64_t *logged = &ctx->undo.logged[tensor], before = ctx->undo.used;
  for (int64_t k = 0; p && *logged >= 0; k++) {
    if (k >= p->number) return 1;
    if (*logged + block_room(p) > bytes) break;
    int64_t start = p->start + (p->offsets ? READ(int64_t, p->offsets + 8 * k) : 0);
    if (ctx->fault.code) return 0; /* A kernel had failed on the device, so nothing was read. */
    if (!log_block(ctx, base, offset + start * p->itemsize, p, 0)) return 0;
    *logged += ctx->undo.used - before, before = ctx->undo.used;
  }
  return *logged < 0 || (*logged = -1, log_bytes(ctx, base, offset, bytes));
}

/* Ends a call: waits for a device, and undoes the writes if the call has failed. */
static inline void finish_call(context *ctx) {
  undo_log *log = &ctx->undo;
  int failed = !synchronize(ctx);
  if (!LOGGED) return;
  for (undo_entry entry; failed && log->used;) {
    memcpy(&entry, log->data + log->used - sizeof entry, sizeof entry);
    log->used -= sizeof entry + entry.bytes;
    COPY(*entry.base + entry.offset, log->data + log->used, entry.bytes);
  }
  if (failed) synchronize(ctx);
  log->used = 0;
  memset(log->logged, 0, sizeof log->logged);
}

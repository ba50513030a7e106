/* Gives a context its working memory: as calls need it, or all of it beforehand.
 * Each method has an arena, so that calls of several in turn plan nothing anew. */

/* The bytes of the method's arena, from those of its buffers. */
static int64_t arena_bytes(int method, const int64_t *bytes) {
  int64_t total = 0;
  for (int k = 0; k < BUFFERS; k++)
    if (arena_of[k] == method) total = checked_add(total, aligned(bytes[k]));
  return total;
}

static int reserve_arena(context *ctx, int method, int64_t bytes) {
  buffer *arena = &ctx->arena[method];
  if (!over(bytes, arena->bytes)) return 1;
  release(arena->data); /* It holds nothing that `grow` should keep. */
  *arena = (buffer){0}, ctx->planned[method] = 0;
  return grow(ctx, arena, bytes);
}

/* Measures the buffers of the arena for the given sizes, if those are new, and lays them out. */
static int plan(context *ctx) {
  int method = ctx->method, same = ctx->planned[method];
  for (int k = 0; k < methods[method].sizes; k++)
    same &= ctx->planned_sizes[method][k] == ctx->size[k], ctx->planned_sizes[method][k] = ctx->size[k];
  if (same) return 1;
  int64_t bytes[BUFFERS + 1];
  ctx->planned[method] = 0;
  for (int k = 0; k < BUFFERS; k++)
    if (arena_of[k] == method) ctx->buffer[k].bytes = 0;
  if (!methods[method].measure(ctx)) return 0;
  for (int k = 0; k < BUFFERS; k++) bytes[k] = ctx->buffer[k].bytes;
  if (!reserve_arena(ctx, method, arena_bytes(method, bytes))) return 0;
  char *next = ctx->arena[method].data;
  for (int k = 0; k < BUFFERS; k++)
    if (arena_of[k] == method) ctx->buffer[k].data = next, next += aligned(bytes[k]);
  return ctx->planned[method] = 1;
}

/* Writes to each page, so that no call has to wait for the system to supply it. */
static void touch(volatile char *data, int64_t bytes) {
  for (int64_t k = 0; k < bytes; k += 4096) data[k] = data[k];
  if (bytes) data[bytes - 1] = data[bytes - 1];
}

/* `largest` has the longest axis that data or state decides, and then each method's sizes. */
static int reserve_all(context *ctx, const int64_t *largest) {
  int64_t bytes[BUFFERS + 1] = {0}, logged[LOGGED + 1] = {0}, log = 0;
  bound_buffers(largest, bytes, logged);
  for (int k = 0; k < BUFFERS; k++)
    if (arena_of[k] < 0 && !reserve(ctx, &ctx->buffer[k], bytes[k])) return 0;
  for (int k = 0; k < METHODS; k++)
    if (!reserve_arena(ctx, k, arena_bytes(k, bytes))) return 0;
  for (int k = 0; k < LOGGED; k++) log += 2 * logged[k] + sizeof(undo_entry); /* See `remember`. */
  if (!reserve_log(ctx, log)) return 0;
  touch(ctx->undo.data, ctx->undo.bytes);
  touch(ctx->scratch, roulade_scratch_bytes());
  for (int k = 0; !DEVICE && k < METHODS; k++) touch(ctx->arena[k].data, ctx->arena[k].bytes);
  for (int k = 0; !DEVICE && k < BUFFERS; k++)
    if (arena_of[k] < 0) touch(ctx->buffer[k].data, ctx->buffer[k].bytes);
  return 1;
}

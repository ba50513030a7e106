/* WebAssembly has no clock and no threads. See runtime.c. */
void *aligned_alloc(size_t, size_t);

char *roulade_allocate(int64_t bytes) { return bytes > PTRDIFF_MAX ? NULL : aligned_alloc(64, bytes); }
void roulade_release(void *data) { free(data); }
double roulade_seconds(void) { return 0; }
static inline void yield_core(void) {}

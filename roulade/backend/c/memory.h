/* Where a context's tensors lie: in the host's memory, or in that of a device. A device works through
 * a queue, so the host waits for it only to `READ` a condition or a size, and to `synchronize`. */
#if DEVICE

#define COPY roulade_device.copy
#define READ(type, address) ({ type x = 0; COPY(&x, address, sizeof x); synchronize(ctx) ? x : 0; })
#define MARK(site) (device_site = site)

static inline int attach(context *ctx) { return !!(ctx->queue = roulade_device.open(constants, CONSTANTS_BYTES)); }
static inline void enter(context *ctx) { roulade_device.enter(ctx->queue, 0, NULL); }
static inline void detach(void) { roulade_device.close(); }
static inline char *allocate(int64_t bytes) { return roulade_device.allocate(bytes); }
static inline void release(char *data) { roulade_device.release(data); }
static inline int synchronize(context *ctx) { return roulade_device.wait(&ctx->fault); }
static inline void clear(char *data, int64_t bytes) {
  static char zeros[1 << 20];
  for (int64_t k = 0; k < bytes; k += sizeof zeros) COPY(data + k, zeros, least(bytes - k, sizeof zeros));
}
static inline char *take_zeros(void) {
  char *data = allocate(aligned(ZEROS_BYTES));
  if (data) clear(data, ZEROS_BYTES);
  return data;
}
static inline void release_zeros(char *data) { release(data); }
#define constants device_constants

#else

#define COPY(to, from, bytes) ((bytes) > 0 ? (void)memcpy(to, from, bytes) : (void)0)
#define READ(type, address) (*(type *)(address))
#define MARK(site) (void)0

static inline int hold_weights(void); /* See levels.h. */
static inline void let_go_of_weights(void);
static inline int attach(context *ctx) { return (void)ctx, hold_weights(); }
static inline void enter(context *ctx) { (void)ctx; }
static inline void detach(void) { let_go_of_weights(); }
static inline char *allocate(int64_t bytes) { return roulade_allocate(bytes); }
static inline void release(char *data) { roulade_release(data); }
static inline int synchronize(context *ctx) { return !ctx->fault.code; }
static inline void clear(char *data, int64_t bytes) { memset(data, 0, bytes); }

/* Pages that are only read take no memory. */
#ifdef _OPENMP /* A shared library for Linux, in which all contexts share them. */
#include <sys/mman.h>

static char *zeros = MAP_FAILED;
static __attribute__((constructor)) void map_zeros(void) {
  if (ZEROS_BYTES) zeros = mmap(NULL, ZEROS_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
static __attribute__((destructor)) void unmap_zeros(void) {
  if (zeros != MAP_FAILED) munmap(zeros, ZEROS_BYTES);
}
static inline char *take_zeros(void) { return zeros == MAP_FAILED ? NULL : zeros; }
static inline void release_zeros(char *data) { (void)data; }
#else
static inline char *take_zeros(void) { return (int64_t)ZEROS_BYTES > PTRDIFF_MAX ? NULL : calloc(1, (size_t)ZEROS_BYTES); }
static inline void release_zeros(char *data) { free(data); }
#endif

#endif

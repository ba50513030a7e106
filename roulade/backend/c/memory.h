/* Where a context's tensors lie: in the host's memory, or in that of a device. A device works through
 * a queue, so the host waits for it only to `READ` a condition or a size, and to `settle`. */
#if DEVICE

#define COPY roulade_device.copy
#define READ(type, address) ({ type x = 0; COPY(&x, address, sizeof x); settle(f) ? x : 0; })
#define MARK(site) (device_site = site)

static inline int attach(context *f) { return !!(f->queue = roulade_device.open(constants, CONSTANT_BYTES)); }
static inline void enter(context *f) { roulade_device.enter(f->queue, 0, NULL); }
static inline void detach(void) { roulade_device.close(); }
static inline char *allocate(int64_t bytes) { return roulade_device.allocate(bytes); }
static inline void release(char *data) { roulade_device.release(data); }
static inline int settle(context *f) { return roulade_device.wait(&f->fault); }
#define constants device_constants

#else

#define COPY memcpy
#define READ(type, address) (*(type *)(address))
#define MARK(site) (void)0

static inline int attach(context *f) { return (void)f, 1; }
static inline void enter(context *f) { (void)f; }
static inline void detach(void) {}
static inline char *allocate(int64_t bytes) {
  char *data = aligned_alloc(bytes % HUGE_PAGE ? 64 : HUGE_PAGE, bytes);
  if (data && bytes % HUGE_PAGE == 0) madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}
static inline void release(char *data) { free(data); }
static inline int settle(context *f) { return !f->fault.code; }

#endif

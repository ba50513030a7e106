/* The part of device.c that speaks to CUDA's driver. It uses the first device's primary context,
 * which is also PyTorch's. */
#define CUDA_FUNCTIONS(F)                                                                         \
  F(int, cuInit, unsigned)                                                                        \
  F(int, cuGetErrorString, int, const char **)                                                    \
  F(int, cuDeviceGet, int *, int)                                                                 \
  F(int, cuDevicePrimaryCtxRetain, void **, int)                                                  \
  F(int, cuCtxGetCurrent, void **)                                                                \
  F(int, cuCtxSetCurrent, void *)                                                                 \
  F(int, cuModuleLoadData, void **, const void *)                                                 \
  F(int, cuModuleUnload, void *)                                                                  \
  F(int, cuModuleGetFunction, void **, void *, const char *)                                      \
  F(int, cuStreamCreate, void **, unsigned)                                                       \
  F(int, cuStreamDestroy_v2, void *)                                                              \
  F(int, cuStreamSynchronize, void *)                                                             \
  F(int, cuMemAlloc_v2, char **, size_t)                                                          \
  F(int, cuMemFree_v2, char *)                                                                    \
  F(int, cuMemcpyAsync, void *, const void *, size_t, void *)                                     \
  F(int, cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
    unsigned, void *, void **, void **)
CUDA_FUNCTIONS(DECLARE)

enum { CU_STREAM_NON_BLOCKING = 1, CUDA_ERROR_OUT_OF_MEMORY = 2 };
static void *context, *module;

static int succeeds(const char *function, int code) {
  const char *text = NULL;
  if (code) cuGetErrorString(code, &text);
  return !code || refuse("CUDA's %s failed with error %d: %s", function, code, text ? text : "?");
}
#define TRY(function, ...) succeeds(#function, function(__VA_ARGS__))

/* The thread's context says which device PyTorch uses, so it is put back after each use. */
#define WITHIN(work)                                                           \
  ({                                                                           \
    void *before = NULL;                                                       \
    TRY(cuCtxGetCurrent, &before);                                             \
    if (before != context) TRY(cuCtxSetCurrent, context);                      \
    int result = (work);                                                       \
    if (before && before != context) TRY(cuCtxSetCurrent, before);             \
    result;                                                                    \
  })

/* The context is never released: making it again takes a good part of a second. */
static int driver_open(void) {
  int device;
  OPEN_DRIVER("libcuda.so.1", "CUDA driver", CUDA_FUNCTIONS)
  return TRY(cuInit, 0) && TRY(cuDeviceGet, &device, 0) &&
         (context || TRY(cuDevicePrimaryCtxRetain, &context, device)) &&
         WITHIN(TRY(cuModuleLoadData, &module, image));
}

static void driver_close(void) {
  if (module) WITHIN(cuModuleUnload(module));
  module = NULL;
}

static int driver_open_queue(void) {
  for (int k = 0; k < KERNELS; k++) {
    WITHIN(TRY(cuModuleGetFunction, &current->kernels[k], module, kernel_names[k]));
  }
  WITHIN(TRY(cuStreamCreate, &current->own, CU_STREAM_NON_BLOCKING));
  current->stream = current->own;
  return !current->failed;
}

static void driver_close_queue(void) {
  if (current->own) WITHIN(cuStreamDestroy_v2(current->own));
}

static char *driver_allocate(size_t bytes) {
  char *address = NULL;
  int code = WITHIN(cuMemAlloc_v2(&address, bytes));
  return code != CUDA_ERROR_OUT_OF_MEMORY && succeeds("cuMemAlloc", code) ? address : NULL;
}

static void driver_release(char *address) { WITHIN(cuMemFree_v2(address)); }

static void driver_copy(void *to, const void *from, size_t bytes) {
  WITHIN(TRY(cuMemcpyAsync, to, from, bytes, current->stream));
}

static void driver_wait(void) { WITHIN(TRY(cuStreamSynchronize, current->stream)); }

static void driver_launch(void *kernel, int64_t groups, int items, int pointers, int count,
                          int64_t *arguments) {
  (void)pointers;
  void *places[count];
  for (int k = 0; k < count; k++) places[k] = &arguments[k];
  WITHIN(TRY(cuLaunchKernel, kernel, groups, 1, 1, items, 1, 1, 0, current->stream, places, NULL));
}

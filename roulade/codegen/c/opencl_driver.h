/* The part of device.c that speaks to OpenCL. Memory is shared virtual memory of the coarse kind,
 * since that has addresses where a buffer has only a handle. */
#define OPENCL_FUNCTIONS(F)                                                                       \
  F(int, clGetPlatformIDs, unsigned, void **, unsigned *)                                         \
  F(int, clGetDeviceIDs, void *, uint64_t, unsigned, void **, unsigned *)                         \
  F(int, clGetDeviceInfo, void *, unsigned, size_t, void *, size_t *)                             \
  F(void *, clCreateContext, void *, unsigned, void **, void *, void *, int *)                    \
  F(int, clReleaseContext, void *)                                                                \
  F(void *, clCreateProgramWithSource, void *, unsigned, const char **, size_t *, int *)          \
  F(int, clBuildProgram, void *, unsigned, void **, const char *, void *, void *)                 \
  F(int, clGetProgramBuildInfo, void *, void *, unsigned, size_t, void *, size_t *)               \
  F(int, clReleaseProgram, void *)                                                                \
  F(void *, clCreateKernel, void *, const char *, int *)                                          \
  F(int, clReleaseKernel, void *)                                                                 \
  F(void *, clCreateCommandQueueWithProperties, void *, void *, void *, int *)                    \
  F(int, clReleaseCommandQueue, void *)                                                           \
  F(int, clFinish, void *)                                                                        \
  F(void *, clSVMAlloc, void *, uint64_t, size_t, unsigned)                                       \
  F(void, clSVMFree, void *, void *)                                                              \
  F(int, clEnqueueSVMMemcpy, void *, unsigned, void *, const void *, size_t, unsigned, void *,    \
    void *)                                                                                       \
  F(int, clSetKernelArg, void *, unsigned, size_t, const void *)                                  \
  F(int, clSetKernelArgSVMPointer, void *, unsigned, const void *)                                \
  F(int, clEnqueueNDRangeKernel, void *, void *, unsigned, size_t *, size_t *, size_t *,          \
    unsigned, void *, void *)
OPENCL_FUNCTIONS(DECLARE)

enum {
  CL_DEVICE_TYPE_CPU = 2,
  CL_DEVICE_TYPE_GPU = 4,
  CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
  CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7,
  CL_DEVICE_SVM_CAPABILITIES = 0x1053,
  CL_DEVICE_SVM_COARSE_GRAIN_BUFFER = 1,
  CL_PROGRAM_BUILD_LOG = 0x1183,
  CL_MEM_READ_WRITE = 1,
  MOST_LISTED = 16,
  MOST_WAITING = 4096, /* Launches. A queue has no limit of its own, and each takes memory. */
};
static void *device, *context, *program;
static __thread int waiting;

static int succeeds(const char *function, int code) {
  return !code || refuse("OpenCL's %s failed with error %d", function, code);
}
#define TRY(function, ...) succeeds(#function, function(__VA_ARGS__))
#define MAKE(object, function, ...) \
  ({ int code; object = function(__VA_ARGS__, &code); succeeds(#function, code); })

static int has(void *device, unsigned property, uint64_t flag) {
  uint64_t flags = 0;
  return !clGetDeviceInfo(device, property, sizeof flags, &flags, NULL) && flags & flag;
}

static void *first_device(uint64_t type) {
  void *platforms[MOST_LISTED], *devices[MOST_LISTED];
  unsigned known = 0, found;
  clGetPlatformIDs(MOST_LISTED, platforms, &known);
  for (unsigned p = 0; p < known && p < MOST_LISTED; p++) {
    if (clGetDeviceIDs(platforms[p], type, MOST_LISTED, devices, &found)) continue;
    for (void **d = devices; d < devices + found && d < devices + MOST_LISTED; d++) {
      if (has(*d, CL_DEVICE_SVM_CAPABILITIES, CL_DEVICE_SVM_COARSE_GRAIN_BUFFER)) return *d;
    }
  }
  return NULL;
}

static int build(void) {
  int exact = has(device, CL_DEVICE_SINGLE_FP_CONFIG, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT);
  const char *options = exact ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
  if (!clBuildProgram(program, 1, &device, options, NULL, NULL)) return 1;
  size_t bytes = 0;
  clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
  char *log = calloc(1, bytes + 1);
  if (log) clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
  refuse("OpenCL cannot compile the kernels for this device:\n%s", log ? log : "");
  return free(log), 0;
}

static int driver_open(void) {
  OPEN_DRIVER("libOpenCL.so.1", "OpenCL driver", OPENCL_FUNCTIONS)
  if (!(device = first_device(CL_DEVICE_TYPE_GPU)) && !(device = first_device(CL_DEVICE_TYPE_CPU))) {
    return refuse("there is no OpenCL device with shared virtual memory (OpenCL 2.0 or later)");
  }
  return MAKE(context, clCreateContext, NULL, 1, &device, NULL, NULL) &&
         MAKE(program, clCreateProgramWithSource, context, 1, &(const char *){image}, NULL) &&
         (!KERNELS || build());
}

static void driver_close(void) {
  if (program) clReleaseProgram(program);
  if (context) clReleaseContext(context);
  program = context = NULL;
}

/* A kernel object holds its arguments, so each queue has its own. */
static int driver_open_queue(void) {
  for (int k = 0; k < KERNELS; k++) {
    MAKE(current->kernels[k], clCreateKernel, program, kernel_names[k]);
  }
  MAKE(current->own, clCreateCommandQueueWithProperties, context, device, NULL);
  return !current->failed;
}

static void driver_close_queue(void) {
  for (int k = 0; k < KERNELS; k++) {
    if (current->kernels[k]) clReleaseKernel(current->kernels[k]);
  }
  if (current->own) clReleaseCommandQueue(current->own);
}

static char *driver_allocate(size_t bytes) { return clSVMAlloc(context, CL_MEM_READ_WRITE, bytes, 0); }

static void driver_release(char *address) { clSVMFree(context, address); }

static void driver_copy(void *to, const void *from, size_t bytes) {
  TRY(clEnqueueSVMMemcpy, current->own, 0, to, from, bytes, 0, NULL, NULL);
}

static void driver_wait(void) {
  TRY(clFinish, current->own);
  waiting = 0;
}

static void driver_launch(void *kernel, int64_t groups, int items, int pointers, int count,
                          int64_t *arguments) {
  int k = 0;
  for (; k < pointers; k++) TRY(clSetKernelArgSVMPointer, kernel, k, (void *)arguments[k]);
  for (; k < count; k++) TRY(clSetKernelArg, kernel, k, sizeof *arguments, &arguments[k]);
  size_t local = items, global = groups * local;
  if (current->failed) return;
  TRY(clEnqueueNDRangeKernel, current->own, kernel, 1, NULL, &global, &local, 0, NULL, NULL);
  if (++waiting == MOST_WAITING) driver_wait();
}

/* A libcuda.so.1 that hands its work to OpenCL. It is written against the real cuda.h.
 *
 * Its addresses have a bit set that no host address has, so reading one on the host is a crash. Its
 * modules are source text, which the tests' stand-in for nvcc passes through. */
#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>
#include <cuda.h>
#include <string.h>

#define TAG (1ULL << 60)
#define HOST(address) ((void *)((address) & ~TAG))
#define IN_CONTEXT if (current != (CUcontext)context) return CUDA_ERROR_INVALID_CONTEXT

struct {
  long launches, uploads, downloads, waits, allocations, modules, streams;
  long stream;  /* That of the last launch. */
  long refusal; /* What the next launch returns. */
  long room;    /* The largest allocation, or 0 for any. */
} mock;

static cl_device_id device;
static cl_context context;
static cl_command_queue queue;
static __thread CUcontext current;

CUresult cuInit(unsigned flags) {
  cl_platform_id platforms[16];
  cl_uint count = 0;
  if (context) return 0;
  clGetPlatformIDs(16, platforms, &count);
  while (count && clGetDeviceIDs(platforms[--count], CL_DEVICE_TYPE_CPU, 1, &device, NULL)) continue;
  context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
  return queue ? 0 : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult code, const char **text) { return *text = "mock error", 0; }
CUresult cuDeviceGet(CUdevice *found, int ordinal) { return *found = ordinal, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) { return *c = (CUcontext)context, 0; }
CUresult cuCtxGetCurrent(CUcontext *c) { return *c = current, 0; }
CUresult cuCtxSetCurrent(CUcontext c) { return current = c, 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice d) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = 8, 0;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = 6, 0;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  IN_CONTEXT;
  cl_program program = clCreateProgramWithSource(context, 1, (const char **)&image, NULL, NULL);
  *module = (CUmodule)program, mock.modules++;
  return clBuildProgram(program, 0, NULL, "-w -cl-kernel-arg-info", NULL, NULL) ? 200 : 0;
}

CUresult cuModuleUnload(CUmodule module) {
  IN_CONTEXT;
  return mock.modules--, clReleaseProgram((cl_program)module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT;
  *function = (CUfunction)clCreateKernel((cl_program)module, name, NULL);
  return *function ? 0 : CUDA_ERROR_NOT_FOUND;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  *stream = (CUstream)(1000 + mock.streams++);
  return flags == CU_STREAM_NON_BLOCKING ? 0 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamDestroy(CUstream stream) {
  IN_CONTEXT;
  return mock.streams--, 0;
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  return mock.waits++, clFinish(queue);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  IN_CONTEXT;
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  if (mock.room && bytes > mock.room) return CUDA_ERROR_OUT_OF_MEMORY;
  void *memory = clSVMAlloc(context, CL_MEM_READ_WRITE, bytes, 0);
  *address = (CUdeviceptr)memset(memory, 0x5a, bytes) | TAG;
  return mock.allocations++, 0;
}

CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  clSVMFree(context, HOST(address));
  return mock.allocations--, 0;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  mock.uploads += !(from & TAG), mock.downloads += !(to & TAG);
  clFinish(queue);
  return memcpy(HOST(to), HOST(from), bytes), 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void **arguments, void **extra) {
  IN_CONTEXT;
  cl_kernel kernel = (cl_kernel)function;
  cl_uint count, space;
  int code = mock.refusal;
  if (code) return mock.refusal = 0, code;
  clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL);
  for (cl_uint k = 0; k < count; k++) {
    CUdeviceptr value = *(CUdeviceptr *)arguments[k];
    clGetKernelArgInfo(kernel, k, CL_KERNEL_ARG_ADDRESS_QUALIFIER, sizeof space, &space, NULL);
    if (space != CL_KERNEL_ARG_ADDRESS_GLOBAL) code |= clSetKernelArg(kernel, k, 8, &value);
    else if (value & TAG) code |= clSetKernelArgSVMPointer(kernel, k, HOST(value));
    else return CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  size_t local[] = {bx, by, bz}, global[] = {gx * local[0], gy * local[1], gz * local[2]};
  mock.launches++, mock.stream = (long)stream;
  code |= !gx || clEnqueueNDRangeKernel(queue, kernel, 3, NULL, global, local, 0, NULL, NULL);
  return code ? CUDA_ERROR_INVALID_VALUE : 0;
}

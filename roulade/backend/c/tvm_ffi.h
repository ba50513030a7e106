/* The little of TVM's C ABI (tvm/ffi/c_api.h and dlpack.h) that relax.h needs.
 * Its functions are found when TVM first calls, so that the library also loads where TVM is not. */
#include <dlfcn.h>
#include <pthread.h>

enum { ANY_DTYPE = 5, ANY_DEVICE = 6, ANY_DLTENSOR = 7, ANY_TENSOR = 70 }; /* TVMFFITypeIndex. */
enum { DL_CPU = 1 };

typedef struct { /* TVMFFIObject. */
  uint64_t references; /* The low half counts the strong ones. */
  int32_t type, padding;
  void (*deleter)(void *, int);
} object;

typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} dl_dtype;

typedef struct {
  char *data;
  int32_t device, device_number, rank;
  dl_dtype dtype;
  int64_t *shape, *strides; /* No strides mean a dense tensor. */
  uint64_t offset;
} dl_tensor;

typedef struct {
  const char *data;
  size_t length;
} byte_array;

static struct {
  int (*call)(object *function, const any *arguments, int32_t count, any *result);
  int (*hold)(object *), (*drop)(object *);
  void (*raise)(const char *kind, const char *message);
  object *invoke_closure, *make_tuple, *make_shape, *allocate;
} tvm;

static object *global_function(void *process, const char *name) {
  int (*find)(const byte_array *, object **) = dlsym(process, "TVMFFIFunctionGetGlobal");
  object *found = NULL;
  find(&(byte_array){name, strlen(name)}, &found);
  return found;
}

static void find_tvm(void) {
  void *process = dlopen(NULL, RTLD_LAZY);
  tvm.call = dlsym(process, "TVMFFIFunctionCall");
  tvm.hold = dlsym(process, "TVMFFIObjectIncRef");
  tvm.drop = dlsym(process, "TVMFFIObjectDecRef");
  tvm.raise = dlsym(process, "TVMFFIErrorSetRaisedFromCStr");
  tvm.invoke_closure = global_function(process, "vm.builtin.invoke_closure");
  tvm.make_tuple = global_function(process, "vm.builtin.make_tuple");
  tvm.make_shape = global_function(process, "ffi.Shape");
  tvm.allocate = global_function(process, "runtime.TVMTensorAllocWithScope");
}

static inline object *object_in(any x) { return (object *)(intptr_t)x.value; }

/* NULL if it holds no tensor. */
static dl_tensor *tensor_in(any x) {
  if (x.type == ANY_TENSOR) return (dl_tensor *)(object_in(x) + 1);
  return x.type == ANY_DLTENSOR ? (dl_tensor *)(intptr_t)x.value : NULL;
}

/* Like all that calls TVM, this returns 0, or else has raised an error. */
static int new_tensor(dl_dtype dtype, int rank, const int64_t *extents, any *tensor) {
  any numbers[rank + 1], arguments[4] = {{0}, {ANY_DTYPE}, {ANY_DEVICE, 0, DL_CPU}};
  for (int k = 0; k < rank; k++) numbers[k] = (any){ANY_INTEGER, 0, extents[k]};
  memcpy(&arguments[1].value, &dtype, sizeof dtype);
  int failed = tvm.call(tvm.make_shape, numbers, rank, &arguments[0]);
  if (failed) return failed;
  failed = tvm.call(tvm.allocate, arguments, 4, tensor);
  tvm.drop(object_in(arguments[0]));
  return failed;
}

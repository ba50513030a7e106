/* Lets Roulade's measuring worker call a function that TVM has built, of OPERANDS tensors of
 * float32 whose SHAPES each begin with their rank. */
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

int __tvm_ffi_main(void *, const TVMFFIAny *, int32_t, TVMFFIAny *);

static void *allocate(int device, int id, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, bytes / 64 * 64 + 64);
}

static int release(int device, int id, void *memory) {
  free(memory);
  return 0;
}

void *__TVMBackendAllocWorkspace = allocate, *__TVMBackendFreeWorkspace = release;

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  for (int k = 0; k < count; k++) fputs(parts[k], stderr);
}

int64_t roulade_scratch_bytes(void) { return 0; }

void roulade_call(char **operands, const int64_t *sizes, int64_t trip) {
  static int64_t shapes[] = {SHAPES};
  DLTensor tensors[OPERANDS];
  TVMFFIAny arguments[OPERANDS], result = {0};
  int64_t *shape = shapes;
  for (int k = 0; k < OPERANDS; k++, shape += 1 + *shape) {
    tensors[k] = (DLTensor){operands[k], {kDLCPU, 0}, *shape, {kDLFloat, 32, 1}, shape + 1};
    arguments[k] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[k]};
  }
  if (__tvm_ffi_main(NULL, arguments, OPERANDS, &result)) abort();
}

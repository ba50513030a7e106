/* What the bytecode of backend/relax.py calls, when TVM itself has loaded the library.
 *
 * TVM's functions return 0, or else have raised an error. */
#include "tvm_ffi.h"

/* An input's extent is `scale` times a size, plus `offset`. With no size, it is `offset`. */
typedef struct {
  int size;
  int64_t scale, offset;
} extent_rule;

typedef struct {
  dl_dtype dtype;
  const char *shape_text; /* Of an input, like the rest. */
  const extent_rule *shape;
} tensor_type;

static const tensor_type *const method_types[] = {METHOD_TYPES};
#define tensor_types (method_types[h->ctx->method])

/* Where TVM's loader looks for the modules that a library holds. */
__asm__(".pushsection .rodata\n.globl __tvm_ffi__library_bin\n"
        ".type __tvm_ffi__library_bin, %object\n"
        "__tvm_ffi__library_bin: .incbin \"modules.bin\"\n.popsection\n");

/* Each VM has a context, and so a state, of its own. TVM does not say when a VM ends, but each has
 * its own closure of the function `execute`. While we hold that, no later VM's can have its address,
 * and once nobody else holds it, its VM has ended. */
typedef struct machine {
  object *closure;
  handle *h;
  struct machine *next;
} machine;

static machine *machines;
static pthread_mutex_t machines_lock = PTHREAD_MUTEX_INITIALIZER;

/* Frees the contexts of ended VMs on its way. Returns the link to this VM, or else the last one. */
static machine **find_machine(object *closure) {
  machine **link = &machines;
  for (machine *m; (m = *link) && m->closure != closure;) {
    if ((uint32_t)__atomic_load_n(&m->closure->references, __ATOMIC_ACQUIRE) > 1) link = &m->next;
    else *link = m->next, tvm.drop(m->closure), PUBLIC(destroy)(m->h), free(m);
  }
  return link;
}

static __attribute__((destructor)) void free_ended_machines(void) {
  if (!pthread_mutex_trylock(&machines_lock)) find_machine(NULL), pthread_mutex_unlock(&machines_lock);
}

/* NULL if it has raised an error. */
static handle *handle_of(object *closure) {
  static pthread_once_t found = PTHREAD_ONCE_INIT;
  pthread_once(&found, find_tvm);
  pthread_mutex_lock(&machines_lock);
  machine **link = find_machine(closure);
  handle *h = *link ? (*link)->h : PUBLIC(create)();
  if (h && !*link) {
    if ((*link = malloc(sizeof **link))) **link = (machine){closure, h}, tvm.hold(closure);
    else PUBLIC(destroy)(h), h = NULL;
  }
  pthread_mutex_unlock(&machines_lock);
  if (!h) tvm.raise("RuntimeError", PUBLIC(error)(NULL));
  return h;
}

static int raise_error(handle *h, const char *kind) { return tvm.raise(kind, h->error), -1; }

static int raise_fault(handle *h, int code) {
  if (code == FAULT_MEMORY) return raise_error(h, "MemoryError");
  return raise_error(h, code == FAULT_INDEX ? "IndexError" : "ValueError");
}

static void say_dtype(handle *h, dl_dtype dtype) {
  static const char *const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  if (dtype.code == 6) say(h, 0, "bool");
  else say(h, 0, "%s%d", dtype.code < 6 ? kinds[dtype.code] : "float", dtype.bits);
  if (dtype.lanes != 1) say(h, 0, "x%d", dtype.lanes);
}

static int check_type(handle *h, int k, const dl_tensor *x) {
  if (x && !memcmp(&x->dtype, &tensor_types[k].dtype, sizeof x->dtype)) return 0;
  say(h, 0, "%s must be a tensor of ", tensor_rules[k].name), say_dtype(h, tensor_types[k].dtype);
  if (x) say(h, 0, ", got "), say_dtype(h, x->dtype);
  return raise_error(h, "TypeError");
}

static int wrong_shape(handle *h, int k, const dl_tensor *x) {
  say(h, 0, "%s must have the shape [%s], got [", tensor_rules[k].name, tensor_types[k].shape_text);
  for (int axis = 0; axis < x->rank; axis++) say(h, 0, "%s%" INT64, axis ? ", " : "", x->shape[axis]);
  return say(h, FAULT_SIZES, "]");
}

/* Finds sizes from an input's shape. `sources` has, for each size, the name of the input that gave it. */
static int solve_sizes(handle *h, int k, const dl_tensor *x, int64_t *sizes, const char **sources) {
  if (x->rank != tensor_rules[k].rank) return wrong_shape(h, k, x);
  for (int axis = 0; axis < x->rank; axis++) {
    extent_rule rule = tensor_types[k].shape[axis];
    int64_t rest = x->shape[axis] - rule.offset;
    if (rule.size < 0 ? rest : rest % rule.scale) return wrong_shape(h, k, x);
    if (rule.size < 0) continue;
    if (sources[rule.size] && sizes[rule.size] != rest / rule.scale)
      return say(h, wrong_shape(h, k, x), ", where %s is %" INT64 " in %s", size_rules[rule.size].name,
                 sizes[rule.size], sources[rule.size]);
    sizes[rule.size] = rest / rule.scale, sources[rule.size] = tensor_rules[k].name;
  }
  return 0;
}

static int check_layout(handle *h, int k, const dl_tensor *x) {
  const char *name = tensor_rules[k].name;
  if (x->device != DL_CPU) return say(h, FAULT_ARGUMENT, "%s must be on the CPU", name);
  uint64_t count = 1;
  int dense = 1;
  for (int axis = x->rank; axis--; count *= x->shape[axis])
    dense &= !x->strides || x->shape[axis] == 1 || (uint64_t)x->strides[axis] == count;
  if (count && !dense) return say(h, FAULT_ARGUMENT, "%s must be dense, in row-major order", name);
  if (count && ((uintptr_t)x->data + x->offset) % (x->dtype.bits / 8))
    return say(h, FAULT_ARGUMENT, "%s must be aligned for its type", name);
  return 0;
}

/* Writes the sizes and the inputs' addresses. */
static int take_inputs(handle *h, const any *inputs, int64_t *arguments) {
  const char *sources[GIVEN_SIZES + 1] = {0};
  for (int k = 0; k < M->sizes; k++) arguments[k] = size_rules[k].low;
  for (int k = 0, code; k < M->inputs; k++) {
    const dl_tensor *x = tensor_in(inputs[k]);
    if (check_type(h, k, x)) return -1;
    if ((code = solve_sizes(h, k, x, arguments, sources)) || (code = check_layout(h, k, x)))
      return raise_fault(h, code);
    arguments[M->sizes + k] = (intptr_t)x->data + x->offset;
  }
  return 0;
}

/* Allocates the outputs of one role, for their extents as they now are. */
static int new_outputs(handle *h, int role, any *tensors) {
  int64_t all[RESULT_EXTENTS + 1], *shape = all;
  M->extents(h->ctx, all);
  for (int k = M->inputs; k < M->tensors; shape += tensor_rules[k++].rank)
    if ((int)tensor_rules[k].role == role &&
        new_tensor(tensor_types[k].dtype, tensor_rules[k].rank, shape, &tensors[k])) return -1;
  return 0;
}

/* The arguments of `vm.builtin.invoke_closure`: the VM, `execute`, and then its own. */
static __thread any invocation[4];
static __thread int invocation_failed;

/* The team of threads lasts as long as a C function runs, so the bytecode is called from one. */
static int run_bytecode(void *ctx) {
  any result = {0};
  invocation[3] = (any){ANY_INTEGER, 0, (intptr_t)ctx};
  if (tvm.call(tvm.invoke_closure, invocation, 4, &result))
    invocation_failed = 1, fail(ctx, FAULT_MEMORY, -1, 0); /* Any fault undoes the call. */
  return 0;
}

/* Leaves a new tensor for each output in `tensors`, unless it overwrites an input. */
static int compute_outputs(handle *h, const any *given, any *tensors) {
  int64_t arguments[1 + GIVEN_SIZES + TENSORS] = {h->ctx->method = given[3].value}, bytes[TENSORS + 1];
  if (take_inputs(h, given + 4, arguments + 1)) return -1;
  int code = measure_call(h, arguments, bytes);
  if (code) return raise_fault(h, code);
  if (new_outputs(h, GIVEN, tensors)) return -1;
  for (int k = M->inputs; k < M->tensors; k++)
    if (tensor_rules[k].role == GIVEN) arguments[1 + M->sizes + k] = (intptr_t)tensor_in(tensors[k])->data;
  memcpy(invocation, given, 3 * sizeof *given), invocation_failed = 0;
  if ((code = make_call(h, arguments, bytes, run_bytecode)))
    return invocation_failed ? -1 : raise_fault(h, code);
  if (OWNS && new_outputs(h, OWNED, tensors)) return -1;
  for (int k = M->inputs; k < M->tensors; k++)
    if (tensor_rules[k].role == OWNED) COPY(tensor_in(tensors[k])->data, LENT[k].data, LENT[k].bytes);
  return 0;
}

/* Takes the VM, `execute`, the function that runs a block, a method's number, and its inputs.
 * Gives a tuple. */
int __tvm_ffi_roulade_call_model(void *self, const any *given, int32_t count, any *result) {
  (void)self, (void)count;
  handle *h = handle_of(object_in(given[1]));
  if (!h) return -1;
  *h->error = 0;
  any tensors[TENSORS + 1] = {{0}}, results[TENSORS + 1];
  int failed = compute_outputs(h, given, tensors), returned = 0;
  for (int k = M->inputs; k < M->tensors; k++)
    if (tensors[k].type) results[returned++] = tensors[k];
  if (!failed) failed = tvm.call(tvm.make_tuple, results, returned, result);
  while (returned) tvm.drop(object_in(results[--returned]));
  return failed;
}

/* Takes `execute`. */
int __tvm_ffi_roulade_reset_model(void *self, const any *given, int32_t count, any *result) {
  (void)self, (void)count, (void)result;
  handle *h = handle_of(object_in(given[0]));
  return PUBLIC(reset)(h), h ? 0 : -1;
}

int __tvm_ffi_roulade_block(void *, const any *, int32_t, any *) __attribute__((alias("roulade_block")));

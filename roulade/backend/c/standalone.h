/* The functions of NAME.h, which roulade_runtime/header.py describes. PUBLIC gives them long names for
 * `export` to write NAME over. standalone.py has defined what is particular to the model. */
#include "messages.h"

enum { FAULT_INDEX = 1, FAULT_DIVISION = 2, FAULT_ARGUMENT = 5 }; /* As in roulade_runtime/faults.py. */

typedef struct {
  const char *name;
  int64_t low, high;
} size_rule;

typedef struct {
  /* An output is GIVEN room by the caller, or is OWNED by the context, or OVERWRITES an input. */
  enum { INPUT, GIVEN, OWNED, OVERWRITES } role;
  const char *name;
  int rank, input; /* `input` is the one that it overwrites. */
  int written;     /* Whether an output overwrites it. */
} tensor_rule;

typedef struct {
  const size_rule *sizes;
  const tensor_rule *tensors;
  int owns; /* Whether any output is OWNED. */
} method_rule;

static const method_rule method_rules[] = {METHOD_RULES};
static const char *const site_texts[] = {SITE_TEXTS 0};
static const char *const state_texts[] = {STATE_TEXTS 0};

/* What a program knows as NAME_options_t. */
typedef struct {
  int threads;
  _Bool flush_denormals, reserve;
  int64_t largest[1 + NAMED_SIZES];
} options;

/* What a program knows as NAME_t. */
typedef struct {
  context *ctx;
  options options;
  buffer copies[INPUTS + 1];         /* Of inputs that are in the way. */
  buffer lent[METHODS][TENSORS + 1]; /* The owned results of each method's last call. */
  char error[1024];
} handle;

/* Where the caller wants the address and the extents of an owned result. */
typedef struct {
  int tensor, first_extent;
  void *pointer;
  int64_t *shape;
} owned_place;

/* Of the method that has begun. */
#define M (&methods[h->ctx->method])
#define size_rules (method_rules[h->ctx->method].sizes)
#define tensor_rules (method_rules[h->ctx->method].tensors)
#define OWNS (method_rules[h->ctx->method].owns)
#define LENT (h->lent[h->ctx->method])

static int cpu_checked;
static char lacking[100]; /* Why this CPU cannot run the kernels, or "". */

static void check_cpu(void) {
  const char *feature = roulade_missing_feature();
  if (feature) append(lacking, sizeof lacking, "the library uses %s instructions, which this CPU lacks", feature);
#if LEVELS > 1
  else if (!roulade_level())
    append(lacking, sizeof lacking, "ROULADE_MAX_LEVEL must be x86-64, x86-64-v2, x86-64-v3 or x86-64-v4");
#endif
}

/* Adds to the handle's message, and gives `code`. */
#define say(h, code, ...) ({ int said = (code); append((h)->error, sizeof (h)->error, __VA_ARGS__); said; })

static int lacks_memory(handle *h, int64_t bytes) {
  say(h, 0, "there is not enough memory: ");
  if (bytes > LIMIT) return say(h, FAULT_MEMORY, "a tensor is over the limit of 2^40 bytes");
  return say(h, FAULT_MEMORY, "the call needs %" INT64 " more bytes", bytes);
}

/* In the words of roulade_runtime/faults.py. */
static int explain(handle *h) {
  roulade_fault fault = h->ctx->fault;
  if (fault.code == FAULT_MEMORY) return lacks_memory(h, fault.value);
  if (fault.code == FAULT_INDEX)
    say(h, 0, "index %" INT64 " is out of range for an axis of %" INT64, fault.value, fault.limit);
  if (fault.code == FAULT_DIVISION) say(h, 0, "an integer is divided by zero");
  if (fault.site >= 0) say(h, 0, "%s", site_texts[fault.site]);
  else say(h, 0, "%s has an extent of %" INT64 ", which does not fit this call",
           state_texts[-1 - fault.site], fault.value);
  for (int k = 0; fault.code == FAULT_SIZES && k < M->sizes; k++)
    say(h, 0, "; %s is %" INT64, size_rules[k].name, h->ctx->size[k]);
  return fault.code;
}

/* Checks the sizes and sets them, and writes the bytes of each tensor that is not owned. */
static int measure_call(handle *h, const int64_t *call, int64_t *bytes) {
  const int64_t *sizes = call + 1;
  begin(h->ctx, call);
  for (int k = 0; k < M->sizes; k++) {
    size_rule rule = size_rules[k];
    int low = sizes[k] < rule.low;
    if (low || sizes[k] > rule.high)
      return say(h, FAULT_SIZES, "%s must be at %s %" INT64 ", got %" INT64, rule.name,
                 low ? "least" : "most", low ? rule.low : rule.high, sizes[k]);
  }
  M->tensor_bytes(h->ctx, bytes);
  for (int k = 0; k < M->tensors; k++)
    if (tensor_rules[k].role != OWNED && bytes[k] > least(LIMIT, PTRDIFF_MAX))
      return lacks_memory(h, bytes[k]);
  return 0;
}

/* Kernels need all that they write to overlap nothing. That includes the last call's owned results,
 * which a caller may well pass back in. An input in the way gives way to a copy of it. */
static int separate(handle *h, int64_t *at, int64_t *bytes) {
  for (int k = M->inputs; k < M->tensors; k++) {
    if (tensor_rules[k].role == OVERWRITES) at[k] = at[tensor_rules[k].input];
    if (tensor_rules[k].role == OWNED) at[k] = (uintptr_t)LENT[k].data, bytes[k] = LENT[k].bytes;
  }
  for (int k = 0; k < M->tensors; k++) {
    const tensor_rule *own = &tensor_rules[k];
    if (bytes[k] <= 0 || own->written) continue; /* Its output stands for it. */
    if (!at[k]) return say(h, FAULT_ARGUMENT, "%s is NULL", own->name);
    int in_the_way = 0;
    for (int j = most(k + 1, M->inputs); j < M->tensors; j++) {
      if (!at[j] || most(at[j], at[k]) >= least(at[j] + bytes[j], at[k] + bytes[k])) continue;
      const tensor_rule *other = &tensor_rules[j];
      if (own->role == INPUT && other->role != OVERWRITES) in_the_way = 1;
      else if (own->role != OWNED || other->role != OWNED)
        return say(h, FAULT_ARGUMENT, "%s overlaps %s", own->name, other->name);
    }
    if (!in_the_way) continue;
    if (!reserve(h->ctx, &h->copies[k], bytes[k])) return explain(h);
    at[k] = (uintptr_t)memcpy(h->copies[k].data, (char *)(intptr_t)at[k], bytes[k]);
  }
  return 0;
}

static int threads_of(const handle *h) {
  return least(THREADS, h->options.threads ?: THREADS > 1 ? roulade_default_threads() : 1);
}

/* Runs the model after `measure_call`, and leaves its owned results in `lent`. */
static int make_call(handle *h, int64_t *arguments, int64_t *bytes, int (*driver)(void *)) {
  int code = separate(h, arguments + 1 + M->sizes, bytes);
  if (code) return code;
  if (OWNS) memset(LENT, 0, sizeof LENT);
  if (roulade_run_context(h->ctx, arguments, threads_of(h), NULL, driver)) return explain(h);
  if (OWNS) M->tensor_bytes(h->ctx, bytes);
  for (int k = M->inputs; OWNS && k < M->tensors; k++)
    if (tensor_rules[k].role == OWNED) LENT[k] = (buffer){h->ctx->tensor[k], bytes[k]};
  return 0;
}

/* The body of NAME_run, and of each method's function. `owned` ends with a tensor of -1. */
static __attribute__((unused)) int call_method(handle *h, int64_t *arguments, const owned_place *owned) {
  if (!h) return FAULT_ARGUMENT;
  int64_t bytes[TENSORS + 1], all[RESULT_EXTENTS + 1];
  *h->error = 0;
  int code = measure_call(h, arguments, bytes);
  for (const owned_place *x = owned; !code && x->tensor >= 0; x++)
    if (!x->pointer || !x->shape)
      return say(h, FAULT_ARGUMENT, "the place for %s, or for its shape, is NULL",
                 tensor_rules[x->tensor].name);
  if (code || (code = make_call(h, arguments, bytes, NULL))) return code;
  if (OWNS) M->extents(h->ctx, all);
  for (const owned_place *x = owned; x->tensor >= 0; x++) {
    memcpy(x->pointer, &LENT[x->tensor].data, sizeof(void *));
    memcpy(x->shape, all + x->first_extent, tensor_rules[x->tensor].rank * sizeof *all);
  }
  return 0;
}

/* Reserves all that calls within the options' sizes need, with the copies of their inputs. */
static int reserve_calls(handle *h) {
  const int64_t *asked = h->options.largest, largest[] = {LARGEST}, *sizes = largest + 1;
  if (!roulade_configure_context(h->ctx, h->options.flush_denormals, largest)) return 0;
  for (int method = 0; method < METHODS; sizes += methods[method++].sizes) {
    int64_t call[1 + GIVEN_SIZES] = {method}, bytes[TENSORS + 1];
    memcpy(call + 1, sizes, methods[method].sizes * sizeof *sizes);
    begin(h->ctx, call)->tensor_bytes(h->ctx, bytes);
    for (int k = 0; k < M->inputs; k++) {
      if (!reserve(h->ctx, &h->copies[k], bytes[k])) return 0;
      touch(h->copies[k].data, h->copies[k].bytes);
    }
  }
  roulade_prepare_team(threads_of(h));
  return 1;
}

void PUBLIC(destroy)(handle *h) {
  if (!h) return;
  for (int k = 0; k < INPUTS; k++) release(h->copies[k].data);
  roulade_destroy_context(h->ctx);
  free(h);
}

handle *PUBLIC(create_with)(const options *given) {
  roulade_once(&cpu_checked, check_cpu);
  handle *h = *lacking ? NULL : calloc(1, sizeof *h);
  if (!h || !(h->ctx = roulade_create_context())) return free(h), NULL;
  if (given) h->options = *given, h->options.threads = most(given->threads, 0);
  if (h->options.reserve ? reserve_calls(h) : roulade_configure_context(h->ctx, h->options.flush_denormals, NULL))
    return h;
  return PUBLIC(destroy)(h), NULL;
}

handle *PUBLIC(create)(void) { return PUBLIC(create_with)(NULL); }

handle *PUBLIC(clone)(const handle *h) {
  handle *twin = h ? PUBLIC(create_with)(&h->options) : NULL;
  return twin && !copy_state(twin->ctx, h->ctx) ? PUBLIC(destroy)(twin), NULL : twin;
}

const char *PUBLIC(error)(handle *h) {
  roulade_once(&cpu_checked, check_cpu);
  return h ? h->error : *lacking ? lacking : "the context is NULL: was there no memory for it?";
}

#if LEVELS > 1
const char *PUBLIC(cpu_level)(void) { return roulade_missing_feature() ? NULL : roulade_level(); }
#endif

void PUBLIC(reset)(handle *h) {
  if (!h) return;
  memset(h->lent, 0, sizeof h->lent);
  roulade_reset_context(h->ctx);
}

#include "accessors.h"

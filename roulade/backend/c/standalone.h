/* The functions of NAME.h, which runtime/header.py describes. PUBLIC gives them long names for
 * `export` to write NAME over. standalone.py has defined what is particular to the model. */
#include <inttypes.h>
#include <omp.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

enum { FAULT_INDEX = 1, FAULT_DIVISION = 2, FAULT_ARGUMENT = 5 }; /* As in runtime/faults.py. */

typedef struct {
  context *f;
  buffer copies[INPUTS + 1]; /* Of inputs that an output overlaps. */
  char error[1024];
} handle;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static char lacking[100]; /* Why this CPU cannot run the kernels, or "". */
static int used_threads, lost_threads;

/* OpenMP's threads do not survive a fork, and a child that waits for them hangs. */
static void after_fork(void) { lost_threads = used_threads; }

static void start(void) {
  const char *feature = roulade_missing_feature();
  if (feature) sprintf(lacking, "the library uses %s instructions, which this CPU lacks", feature);
  pthread_atfork(NULL, NULL, after_fork);
}

/* Adds to the context's message, and returns `code`. */
static __attribute__((format(printf, 3, 4))) int say(handle *c, int code, const char *format, ...) {
  size_t length = strlen(c->error);
  va_list values;
  va_start(values, format);
  vsnprintf(c->error + length, sizeof c->error - length, format, values);
  va_end(values);
  return code;
}

/* In the words of runtime/contexts.py. */
static int explain(handle *c) {
  roulade_fault fault = c->f->fault;
  if (fault.code == FAULT_MEMORY)
    return say(c, FAULT_MEMORY, "there is not enough memory: the call needs %" PRId64 " more bytes",
               fault.value);
  if (fault.code == FAULT_INDEX)
    say(c, 0, "index %" PRId64 " is out of range for an axis of %" PRId64, fault.value, fault.limit);
  if (fault.code == FAULT_DIVISION) say(c, 0, "an integer is divided by zero");
  say(c, 0, "%s", site_texts[fault.site]);
  for (int k = 0; fault.code == FAULT_SIZES && k < GIVEN_SIZES; k++)
    say(c, 0, "; %s is %" PRId64, size_rules[k].name, c->f->size[k]);
  return fault.code;
}

/* Kernels need outputs that overlap nothing. An input in the way gives way to a copy of it. */
static int separate(handle *c, int64_t *at) {
  int64_t bytes[TENSORS + 1];
  tensor_bytes(c->f, bytes);
  for (int k = 0; k < TENSORS; k++) {
    if (bytes[k] <= 0) continue;
    if (!at[k]) return say(c, FAULT_ARGUMENT, "%s is NULL", tensor_names[k]);
    for (int j = most(k + 1, INPUTS); j < TENSORS; j++) {
      if (!at[j] || most(at[j], at[k]) >= least(at[j] + bytes[j], at[k] + bytes[k])) continue;
      if (k >= INPUTS)
        return say(c, FAULT_ARGUMENT, "%s overlaps %s", tensor_names[k], tensor_names[j]);
      buffer *copy = &c->copies[k];
      if (bytes[k] > copy->bytes && !grow(c->f, copy, bytes[k])) return explain(c);
      at[k] = (intptr_t)memcpy(copy->data, (char *)(intptr_t)at[k], bytes[k]);
    }
  }
  return 0;
}

handle *PUBLIC(create)(void) {
  pthread_once(&once, start);
  handle *c = *lacking ? NULL : calloc(1, sizeof *c);
  if (c && !(c->f = roulade_create_frame())) return free(c), NULL;
  return c;
}

int PUBLIC(run)(handle *c PARAMETERS) {
  if (!c) return FAULT_ARGUMENT;
  int64_t arguments[] = {ARGUMENTS};
  *c->error = 0;
  for (int k = 0; k < GIVEN_SIZES; k++) {
    int low = arguments[k] < size_rules[k].low;
    if (low || arguments[k] > size_rules[k].high)
      return say(c, FAULT_SIZES, "%s must be at %s %" PRId64 ", got %" PRId64, size_rules[k].name,
                 low ? "least" : "most", low ? size_rules[k].low : size_rules[k].high, arguments[k]);
  }
  set_sizes(c->f, arguments);
  int code = separate(c, arguments + GIVEN_SIZES);
  if (code) return code;
  int threads = lost_threads ? 1 : least(THREADS, omp_get_max_threads());
  __atomic_store_n(&used_threads, 1, __ATOMIC_RELAXED);
  return roulade_run_frame(c->f, arguments, threads, NULL, NULL) ? explain(c) : 0;
}

const char *PUBLIC(error)(handle *c) {
  pthread_once(&once, start);
  return c ? c->error : *lacking ? lacking : "the context is NULL: was there no memory for it?";
}

void PUBLIC(reset)(handle *c) {
  if (c) reset_state(c->f);
}

void PUBLIC(destroy)(handle *c) {
  if (!c) return;
  for (int k = 0; k < INPUTS; k++) free(c->copies[k].data);
  roulade_destroy_frame(c->f);
  free(c);
}

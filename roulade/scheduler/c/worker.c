/* The process in which candidates run, so that a crash or a hang costs one trial.
 *
 * It reads commands from its input, and answers each with one number. Files are named relative to
 * its working folder. Two slots hold a kernel each, with operands of their own. The operands of a
 * GPU's kernel are mirrored on the device.
 *
 *   load SLOT LIBRARY THREADS LOOPED FOOTPRINT  N SIZE...  M (KIND BYTES FILE SKEW)...
 *                       KIND is i for an input, c for a constant and o for an output;
 *                       it starts SKEW bytes into a cache line
 *   run SLOT TRIP FILE  runs once on outputs full of junk, and writes them; answers the seconds
 *   time SLOT SECONDS   runs for so long; answers the seconds of one run
 *   fault SLOT          answers the code of the fault in its last run on a CPU, or 0
 *   cores THREADS       answers the share of the time for which so many threads get a core each
 *   cpu FILE            writes a copy of /proc/cpuinfo
 *   end                 ends the line of answers
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "device.h"

enum { LINE = 64, PAGE = 4096, JUNK = 0x5a, STATE_BYTES = 1 << 14 };
#define LONG_RUN 0.02 /* Seconds, after which what was in the cache before no longer matters. */

typedef struct {
  char kind, file[256];
  size_t bytes, offset;
} operand;

typedef struct {
  void *library;
  void (*call)(char **operands, const int64_t *sizes, int64_t trip);
  __typeof__(roulade_with_team) *with_team;
  int threads, looped, count;
  int64_t *sizes, trip;
  operand *operands;
  /* There are `copies` of the constants, `stride` apart, and each run takes the next. So they have
   * left the cache as far as they would have in a model that reads FOOTPRINT bytes. */
  char *activations, *constants, *scratch;
  size_t stride, copies, next;
  double duration, seconds;
  roulade_fault fault; /* Made-up operands may cause one. The kernel still does all its work. */
  const device_functions *device; /* Or NULL. */
  device_queue *queue;
  char *device_activations, *device_constants;
} slot;

static void need(int holds, const char *what) {
  if (holds) return;
  printf("! %s: %s\n", what, strerror(errno));
  fflush(stdout);
  _exit(1);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int64_t integer(void) {
  long long number;
  need(scanf("%lld", &number) == 1, "expected a number");
  return number;
}

static char *word(char text[256]) {
  need(scanf("%255s", text) == 1, "expected a word");
  return text;
}

static void *allocate(size_t bytes) {
  void *memory = aligned_alloc(PAGE, (bytes / PAGE + 1) * PAGE);
  need(memory != NULL, "cannot allocate operands");
  return memory;
}

/* Lets the process grow by so much more, or with 0 as far as it may. */
static void limit_memory(size_t more) {
  struct rlimit limit;
  size_t pages;
  FILE *file = fopen("/proc/self/statm", "r");
  need(file && fscanf(file, "%zu", &pages) == 1 && !getrlimit(RLIMIT_AS, &limit), "no memory size");
  fclose(file);
  rlim_t wanted = pages * getpagesize() + more;
  limit.rlim_cur = more && wanted < limit.rlim_max ? wanted : limit.rlim_max;
  setrlimit(RLIMIT_AS, &limit);
}

static char *address(const slot *s, const operand *x) {
  return (x->kind == 'c' ? s->constants + s->next * s->stride : s->activations) + x->offset;
}

static void fill(slot *s, const operand *x) {
  if (!strcmp(x->file, "-")) {
    memset(address(s, x), 0, x->bytes);
    return;
  }
  FILE *file = fopen(x->file, "rb");
  need(file && fread(address(s, x), 1, x->bytes, file) == x->bytes, "cannot read an operand");
  fclose(file);
}

static void need_of_device(const slot *s, int holds) {
  if (holds) return;
  printf("! %s\n", *s->device->error() ? s->device->error() : "the device has no room");
  fflush(stdout);
  _exit(1);
}

static void await(const slot *s) {
  roulade_fault fault = {0};
  if (s->device) s->device->wait(&fault), need_of_device(s, fault.code != FAULT_DEVICE);
}

static char *mirror(const slot *s, const char *memory, size_t bytes) {
  char *copy = s->device->allocate(bytes);
  need_of_device(s, copy != NULL);
  s->device->copy(copy, memory, bytes);
  return copy;
}

static char *on_device(const slot *s, const operand *x) {
  return (x->kind == 'c' ? s->device_constants + s->next * s->stride : s->device_activations) +
         x->offset;
}

static void call(slot *s);

static void load(slot *s) {
  limit_memory(0);
  if (s->device) {
    s->device->release(s->device_activations), s->device->release(s->device_constants);
    s->device->close();
  }
  if (s->library) dlclose(s->library);
  free(s->sizes), free(s->operands), free(s->activations), free(s->constants), free(s->scratch);
  char path[258] = "./";
  word(path + 2);
  *s = (slot){.library = dlopen(path, RTLD_NOW)};
  need(s->library != NULL, dlerror());
  s->call = dlsym(s->library, "roulade_call");
  s->with_team = dlsym(s->library, "roulade_with_team");
  s->scratch = allocate(((int64_t (*)(void))dlsym(s->library, "roulade_scratch_bytes"))());
  s->threads = integer();
  s->looped = integer();
  size_t footprint = integer(), sizes = integer(), activations = 0;
  s->sizes = calloc(sizes + 1, sizeof *s->sizes);
  for (size_t k = 0; k < sizes; k++) s->sizes[k] = integer();
  s->count = integer();
  s->operands = calloc(s->count, sizeof *s->operands);
  for (operand *x = s->operands; x < s->operands + s->count; x++) {
    x->kind = word(x->file)[0];
    x->bytes = integer();
    word(x->file);
    size_t *end = x->kind == 'c' ? &s->stride : &activations;
    size_t skew = integer();
    x->offset = *end + skew;
    *end += (skew + x->bytes + LINE - 1) / LINE * LINE;
  }
  s->copies = s->stride && footprint > s->stride ? footprint / s->stride : 1;
  s->activations = allocate(activations);
  s->constants = allocate(s->copies * s->stride);
  /* A model's constants are mapped from its library, in small pages. */
  madvise(s->constants, s->copies * s->stride, MADV_NOHUGEPAGE);
  for (int k = 0; k < s->count; k++) fill(s, &s->operands[k]);
  for (size_t k = 1; k < s->copies; k++) {
    memcpy(s->constants + k * s->stride, s->constants, s->stride);
  }
  if (!(s->device = dlsym(s->library, "roulade_device"))) {
    limit_memory((4 + (size_t)s->threads) << 27);
    return;
  }
  need_of_device(s, (s->queue = s->device->open(NULL, 0)) != NULL);
  s->device_activations = mirror(s, s->activations, activations);
  s->device_constants = mirror(s, s->constants, s->copies * s->stride);
  call(s), await(s); /* A driver may compile a kernel only when it first runs. */
}

static void call(slot *s) {
  char *addresses[s->count];
  for (int k = 0; k < s->count; k++) {
    const operand *x = &s->operands[k];
    addresses[k] = s->device ? on_device(s, x) : address(s, x);
    /* The trip before has just written a loop's state, which other cores must then fetch anew. */
    if (s->looped && !s->device && x->kind == 'i' && x->bytes <= STATE_BYTES) {
      volatile char *state = addresses[k];
      for (size_t at = 0; at < x->bytes; at += LINE) state[at] = state[at];
    }
  }
  s->call(addresses, s->sizes, s->trip);
  s->trip += s->looped;
  if (++s->next == s->copies) s->next = 0;
}

/* Runs at least once. The clock is read seldom, since that takes as long as a small kernel. */
static double repeat(slot *s, double duration) {
  double start = now(), elapsed;
  int64_t runs = 0;
  do {
    for (int64_t goal = runs + 1 + runs / 4; runs < goal; runs++) call(s);
    await(s);
    elapsed = now() - start;
  } while (elapsed < duration);
  return elapsed / runs;
}

static int work(void *argument) {
  slot *s = argument;
  if (s->duration && s->seconds < LONG_RUN) repeat(s, s->duration / 4);
  s->seconds = repeat(s, s->duration);
  return 0;
}

static double measure(slot *s, double duration) {
  s->duration = duration;
  s->with_team(s->threads, &s->fault, s->scratch, work, s);
  return s->seconds;
}

static double run(slot *s) {
  char path[256];
  s->trip = integer();
  FILE *file = fopen(word(path), "wb");
  need(file != NULL, "cannot write outputs");
  for (operand *x = s->operands; x < s->operands + s->count; x++) {
    if (x->kind != 'o') continue;
    memset(address(s, x), JUNK, x->bytes);
    if (s->device) s->device->copy(on_device(s, x), address(s, x), x->bytes), await(s);
  }
  double seconds = measure(s, 0);
  for (operand *x = s->operands; x < s->operands + s->count; x++) {
    if (x->kind != 'o') continue;
    if (s->device) s->device->copy(address(s, x), on_device(s, x), x->bytes), await(s);
    need(fwrite(address(s, x), 1, x->bytes, file) == x->bytes, "cannot write outputs");
  }
  need(!fclose(file), "cannot write outputs");
  return seconds;
}

static void *spin(void *start) {
  while (now() - *(double *)start < 2 * LONG_RUN) continue;
  return NULL;
}

static double share_of_cores(int threads) {
#ifdef _OPENMP
  if (threads > omp_get_num_procs()) threads = omp_get_num_procs();
#else
  cpu_set_t cores;
  if (!sched_getaffinity(0, sizeof cores, &cores) && threads > CPU_COUNT(&cores)) threads = CPU_COUNT(&cores);
#endif
  double start = now();
  clock_t used = clock();
#ifdef _OPENMP /* Its threads may be bound to cores. */
#pragma omp parallel num_threads(threads)
  spin(&start);
#else
  pthread_t others[threads];
  for (int k = 1; k < threads; k++) need(!pthread_create(&others[k], NULL, spin, &start), "no thread");
  spin(&start);
  for (int k = 1; k < threads; k++) pthread_join(others[k], NULL);
#endif
  return (double)(clock() - used) / CLOCKS_PER_SEC / (now() - start) / threads;
}

static void describe_cpu(void) {
  char path[256];
  FILE *from = fopen("/proc/cpuinfo", "r"), *to = fopen(word(path), "w");
  need(from && to, "cannot copy /proc/cpuinfo");
  for (int c; (c = getc(from)) != EOF;) putc(c, to);
  fclose(from), fclose(to);
}

/* Ends the process when its parent is gone, even while a candidate hangs. */
static void *watch(void *parent) {
  struct pollfd input = {.fd = 0};
  while (poll(&input, 1, 500) <= 0 && getppid() == (intptr_t)parent) continue;
  _exit(0);
}

int main(void) {
  static slot slots[2];
  pthread_t watcher;
  need(!pthread_create(&watcher, NULL, watch, (void *)(intptr_t)getppid()), "no thread");
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
#ifdef M_MMAP_MAX
  mallopt(M_MMAP_MAX, 0); /* Operands reuse their pages, which cost more to get than to fill. */
  mallopt(M_TRIM_THRESHOLD, 1 << 29);
#endif
  for (char command[256]; scanf("%255s", command) == 1;) {
    double answer = 0;
    if (!strcmp(command, "end")) {
      putchar('\n');
      fflush(stdout);
      continue;
    }
    if (!strcmp(command, "cpu")) {
      describe_cpu();
    } else if (!strcmp(command, "cores")) {
      answer = share_of_cores(integer());
    } else {
      slot *s = &slots[integer() & 1];
      if (s->device) s->device->enter(s->queue, 0, NULL);
      if (!strcmp(command, "load")) load(s);
      if (!strcmp(command, "run")) answer = run(s);
      if (!strcmp(command, "fault")) answer = s->fault.code;
      if (!strcmp(command, "time")) answer = measure(s, atof(word(command)));
    }
    printf("%.9g ", answer);
  }
  return 0;
}

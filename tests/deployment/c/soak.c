/* soak LIBRARY INPUTS OUTPUTS CALLS RIVALS POISON
 *
 * Reads INPUTS floats, and writes the OUTPUTS floats of each call. RIVALS threads fight for the
 * cores. All memory that a call could read before writing it holds the byte POISON, or NaN. */
#include <assert.h>
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int poison;

static void *rival(void *unused) {
  for (;;) __asm__ volatile("");
  return unused;
}

static __attribute__((noinline)) void poison_stack(void) {
  char stack[1 << 20];
  memset(stack, poison, sizeof stack);
  __asm__ volatile("" : : "r"(stack) : "memory");
}

int main(int count, char **words) {
  assert(count == 7);
  size_t inputs = atol(words[2]), outputs = atol(words[3]);
  poison = atoi(words[6]);
  mallopt(M_PERTURB, ~poison & 255); /* malloc fills with the complement. */
  pthread_t thread;
  for (int k = atoi(words[5]); k--;) pthread_create(&thread, NULL, rival, NULL);

  void *library = dlopen(words[1], RTLD_NOW);
  void *net = ((void *(*)(void))dlsym(library, "net_create"))();
  int (*run)(void *, const float *, float *) = dlsym(library, "net_run");
  float *x = malloc(4 * inputs), *y = malloc(4 * outputs), *nan = malloc(4 * inputs);
  assert(fread(x, 4, inputs, stdin) == inputs);
  memset(nan, 255, 4 * inputs);
  for (int calls = atoi(words[4]); calls--;) {
    memset(y, poison, 4 * outputs);
    poison_stack();
    assert(!run(net, x, y) && fwrite(y, 4, outputs, stdout) == outputs);
    /* Only now, so that the first call is also the one that starts OpenMP's threads. */
    assert(!run(net, nan, y));
#pragma omp parallel num_threads(4)
    poison_stack();
  }
}

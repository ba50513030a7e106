/* The few functions of OpenMP that runtime.c uses, on plain threads.
 *
 * ThreadSanitizer cannot see into libgomp. Here it sees the start and the end of a region, which is
 * all the order that OpenMP promises. Whatever lies between is up to runtime.c. */
#include <fenv.h>
#include <pthread.h>

int granted = 256; /* OpenMP may give a region fewer threads than it asks for. */

typedef struct {
  void (*function)(void *), *data;
  int number, count;
} member;

static __thread member self = {.count = 1};

int omp_get_thread_num(void) { return self.number; }
int omp_get_num_threads(void) { return self.count; }
int omp_get_max_threads(void) { return granted; }

static void *take_part(void *place) {
  member outer = self;
  self = *(member *)place;
  if (self.number) fesetenv(FE_DFL_ENV); /* As a thread of a pool that started long ago. */
  self.function(self.data);
  self = outer;
  return 0;
}

void GOMP_parallel(void (*function)(void *), void *data, unsigned asked, unsigned flags) {
  int count = (int)asked < granted ? (int)asked : granted;
  member members[count];
  pthread_t threads[count];
  for (int k = 0; k < count; k++) members[k] = (member){function, data, k, count};
  for (int k = 1; k < count; k++) pthread_create(&threads[k], 0, take_part, &members[k]);
  take_part(&members[0]);
  for (int k = 1; k < count; k++) pthread_join(threads[k], 0);
}

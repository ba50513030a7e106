/* Calls a reserved context where an allocation, a lock or a system call would end the program. */
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "net.h"

enum { ALLOCATED = 10, LOCKED = 11, FAILED = 12 };
static int watching;
static void forbid(int code) {
  if (watching) syscall(SYS_exit, code);
}

/* The program's own definitions come before the C library's, for every library too. */
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);
void *malloc(size_t n) { return forbid(ALLOCATED), __libc_malloc(n); }
void *calloc(size_t n, size_t each) { return forbid(ALLOCATED), __libc_calloc(n, each); }
void *realloc(void *old, size_t n) { return forbid(ALLOCATED), __libc_realloc(old, n); }
void *aligned_alloc(size_t unit, size_t n) { return forbid(ALLOCATED), __libc_memalign(unit, n); }
void free(void *old) { forbid(ALLOCATED), __libc_free(old); }
int pthread_mutex_lock(pthread_mutex_t *lock) { return (void)lock, forbid(LOCKED), 0; }
int pthread_mutex_unlock(pthread_mutex_t *lock) { return (void)lock, 0; }

int main(int count, char **words) {
  net_options_t options = {.threads = 1, .flush_denormals = true, .longest_axis = 400, .max_T = 40};
  options.reserve = count > 1 && !strcmp(words[1], "reserve");
  net_t *net = net_create_with(&options);
  CHECK(net);
  static float x[40 * 8], y[40 * 8], h[8];
  static char snapshot[1 << 16];
  /* From here on the kernel allows only read, write and exit. */
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)) return 77;
  watching = 1;
  int failed = 0;
  for (int round = 0; round < 3; round++) {
    for (int frames = 1; frames <= 40; frames += 3) {
      const float *loud;
      int64_t extent;
      for (int k = 0; k < frames * 8; k++) x[k] = (k + round) % 7 - 3;
      failed |= net_run(net, frames, x, y, &loud, &extent);
      failed |= net_run(net, frames, y, y, &loud, &extent);
      failed |= net_forget(net);
    }
    failed |= net_get_state(net, "h", h, NULL) | net_set_state(net, "h", h, NULL);
    failed |= net_restore(net, snapshot, net_save(net, snapshot, sizeof snapshot));
    net_seed(net, round), net_reset(net);
  }
  syscall(SYS_exit, failed ? FAILED : 0);
}

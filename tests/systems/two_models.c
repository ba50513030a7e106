/* Uses all the C interface of two models, and prints what two_models.py expects. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"
#include "smoother.h"

#define CHECK(x) do if (!(x)) fprintf(stderr, "line %d: %s\n", __LINE__, #x), exit(1); while (0)

static float y[40 * 256];

static const float *ramp(int count, int start) {
  static float x[40 * 16];
  for (int k = 0; k < count; k++) x[k] = ((start + k) * 37 % 23 - 11) / 9.0f;
  return x;
}

static void print(const float *values, int64_t count) {
  for (int64_t k = 0; k < count; k++) printf("%.9g\n", values[k]);
}

static void step(net_t *net, int frames, int start) {
  CHECK(net && !net_run(net, frames, ramp(frames * 16, start), y));
  print(y, frames * 256);
}

static void use_net(void) {
  net_options_t options = {.threads = 2, .flush_denormals = true, .reserve = true, .max_T = 40};
  net_t *net = net_create_with(&options), *other = net_create();
  step(net, 5, 5), step(net, 1, 1), step(net, 40, 40);
  CHECK(net_run(net, -1, y, y) == 3 && strstr(net_error(net), "at least"));
  CHECK(!net_get_state(net, "hidden", y, NULL));
  print(y, 256);

  net_t *clone = net_clone(net);
  int64_t bytes = net_save(net, NULL, 0);
  void *snapshot = malloc(bytes);
  CHECK(net_save(net, snapshot, bytes) == bytes && !net_restore(other, snapshot, bytes));
  step(net, 3, 0), step(clone, 3, 0), step(other, 3, 0);
  memset(y, 0, sizeof y);
  CHECK(!net_set_state(net, "hidden", y, NULL));
  step(net, 2, 0);

  net_reset(net), net_seed(net, 7);
  for (int k = 0; k < 2; k++) {
    CHECK(!net_noise(net, ramp(8, 0), y));
    print(y, 8);
  }
  const float *kept;
  int64_t shape[1];
  CHECK(!net_mixed(net, ramp(12, 0), &kept, shape));
  print(kept, shape[0]);
  free(snapshot), net_destroy(net), net_destroy(other), net_destroy(clone);
}

static void use_smoother(void) {
  smoother_t *smoother = smoother_create();
  const float *ready;
  int64_t shape[3], chunks[] = {1, 7, 3};
  for (int k = 0; k < 3; k++) {
    CHECK(!smoother_run(smoother, chunks[k], ramp(4 * chunks[k], chunks[k]), &ready, shape));
    print(ready, 3 * shape[2]);
  }
  CHECK(!smoother_flush(smoother, &ready, shape));
  print(ready, 3 * shape[2]);
  smoother_destroy(smoother);
}

int main(void) {
  use_net();
  use_smoother();
  return 0;
}

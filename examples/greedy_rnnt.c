/* Decodes the frames on its input with a greedy RNN-T, and prints the tokens. It needs no Python.
 *
 *     python examples/greedy_rnnt.py --export rnnt.so
 *     cc -O2 -I. examples/greedy_rnnt.c ./rnnt.so -o rnnt
 *     ./rnnt < frames.f32        (20 floats to a frame)
 */
#include <inttypes.h>
#include <stdio.h>

#include "rnnt.h"

enum { FEATURES = 20, MOST_FRAMES = 10000 };

int main(void) {
  static float frames[MOST_FRAMES][FEATURES];
  int64_t length = (int64_t)fread(frames, sizeof *frames, MOST_FRAMES, stdin);
  rnnt_t *rnnt = rnnt_create();
  if (!rnnt) {
    fprintf(stderr, "%s\n", rnnt_error(NULL));
    return 1;
  }
  /* Only the call knows how many tokens there are. They belong to the context until its next. */
  const int64_t *tokens;
  int64_t count;
  int failed = rnnt_run(rnnt, length, frames[0], &tokens, &count);
  if (failed) fprintf(stderr, "%s\n", rnnt_error(rnnt));
  for (int64_t k = 0; !failed && k < count; k++) printf("%" PRId64 "\n", tokens[k]);
  rnnt_destroy(rnnt);
  return failed;
}

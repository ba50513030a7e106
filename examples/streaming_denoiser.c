/* Takes the hiss out of a stream of audio, 10 ms at a time, and needs no Python.
 *
 * streaming_denoiser.py trains the model, and writes denoiser.so and denoiser.h:
 *
 *     python examples/streaming_denoiser.py denoiser.so
 *     cc -O2 -I. examples/streaming_denoiser.c ./denoiser.so -o denoise
 *     sox noisy.wav -t f32 -r 16000 -c 1 - | ./denoise | sox -t f32 -r 16000 -c 1 - clean.wav
 */
#include <stdio.h>

#include "denoiser.h"

enum { CHUNK = 160 }; /* Any length will do, and each call may have another. */

int main(void) {
  denoiser_t *denoiser = denoiser_create();
  if (!denoiser) {
    fprintf(stderr, "%s\n", denoiser_error(NULL));
    return 1;
  }
  float noisy[CHUNK];
  const float *clean; /* It lies in the context until the next call. */
  int64_t shape[2];
  int failed;
  size_t count;
  do {
    /* A call gives the samples that are now determined, and the flush gives the rest. */
    count = fread(noisy, sizeof *noisy, CHUNK, stdin);
    failed = count ? denoiser_run(denoiser, (int64_t)count, noisy, &clean, shape)
                   : denoiser_flush(denoiser, &clean, shape);
    if (!failed && shape[1]) fwrite(clean, sizeof *clean, (size_t)shape[1], stdout);
  } while (count && !failed);
  if (failed) fprintf(stderr, "%s\n", denoiser_error(denoiser));
  denoiser_destroy(denoiser);
  return failed;
}

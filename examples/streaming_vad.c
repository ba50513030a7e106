/* Finds the speech in a stream of audio with Silero VAD, 32 ms at a time, and needs no Python.
 *
 * streaming_vad.py says where to get the model, and writes vad.so and vad.h:
 *
 *     python examples/streaming_vad.py silero_vad.onnx --export vad.so
 *     cc -O2 -I. examples/streaming_vad.c ./vad.so -o vad
 *     sox recording.wav -t raw -r 16000 -c 1 -b 16 -e signed - | ./vad
 */
#include <stdio.h>
#include <string.h>

#include "vad.h"

enum {
  RATE = 16000,
  CHUNK = 512,  /* The new samples of each call. */
  CONTEXT = 64, /* The samples before them, which the model sees again. */
};
/* Speech starts above the first probability, and ends below the second. */
static const float START = 0.5f, END = 0.35f;

int main(void) {
  vad_t *vad = vad_create();
  if (!vad) {
    fprintf(stderr, "%s\n", vad_error(NULL));
    return 1;
  }
  float window[CONTEXT + CHUNK] = {0}, state[2 * 128] = {0}, probability;
  int16_t samples[CHUNK];
  bool speaking = false;
  int failed = 0;
  size_t count;
  for (int64_t chunk = 0; (count = fread(samples, sizeof *samples, CHUNK, stdin)); chunk++) {
    memcpy(window, window + CHUNK, CONTEXT * sizeof *window);
    for (size_t k = 0; k < CHUNK; k++) window[CONTEXT + k] = k < count ? samples[k] / 32768.f : 0;
    /* An output may be the same memory as an input. */
    if ((failed = vad_run(vad, window, state, &probability, state))) {
      fprintf(stderr, "%s\n", vad_error(vad));
      break;
    }
    if (speaking ? probability < END : probability > START) {
      speaking = !speaking;
      printf("%7.2f s  speech %s\n", (double)chunk * CHUNK / RATE, speaking ? "starts" : "ends");
      fflush(stdout);
    }
  }
  vad_destroy(vad);
  return failed;
}

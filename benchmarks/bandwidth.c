/* Prints the most bytes a second at which these threads read a buffer: bandwidth BYTES THREADS.
   A core reads faster from several places at once, so it tries from 1 to 8. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef long Line __attribute__((vector_size(64)));

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  long threads = atol(argv[2]), share = atol(argv[1]) / 64 / threads / 8 * 8, sum = 0;
  size_t bytes = share * threads * 64;
  Line *lines;
  if (posix_memalign((void **)&lines, 1 << 21, bytes)) return 1;
  madvise(lines, bytes, MADV_HUGEPAGE);
  memset(lines, 1, bytes);
  double best = 0;
  for (int turn = 0; turn < 12; turn++) {
    long streams = 1 << turn % 4, each = share / streams;
    double start = omp_get_wtime();
#pragma omp parallel for num_threads(threads) reduction(+ : sum)
    for (long t = 0; t < threads; t++) {
      Line total = {0};
      for (long i = 0; i < each; i++)
        for (long s = 0; s < streams; s++) total += lines[t * share + s * each + i];
      for (int k = 0; k < 8; k++) sum += total[k];
    }
    double rate = bytes / (omp_get_wtime() - start);
    if (rate > best) best = rate;
  }
  printf("%.0f %ld\n", best, sum);
}

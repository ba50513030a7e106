/* Sorts and selects with no memory but the result's. See ops/ordering.py.
 *
 * Each index shares a word with the leading bits of its key. So the words are distinct, sorting them
 * is stable, and a comparison is one instruction. Those bits are the whole of a float32. Where they
 * are not, each run of words that agree in them is sorted again by the next bits. */
#include <stdint.h>

typedef struct {
  const uint64_t *keys;
  int64_t kind;
  uint64_t flip, index_mask;
  int key_bits;
} ordering;

/* An unsigned integer that sorts as the key does: -0.0 equals 0.0, and NaN is the largest. */
static inline uint64_t rank_of(uint64_t key, int64_t kind) {
  uint64_t sign = 1ULL << 63, size = key & ~sign;
  if (kind != 'f') return kind == 'u' ? key : key ^ sign;
  return size > 0x7ffULL << 52 ? 0xfffULL << 52 | 1ULL << 51 : key & sign ? sign - size : sign + size;
}

/* Quicksort that leaves alone what lies beyond the `wanted` least. Its partition has no branch, and
 * its pivots lie at scattered places, so that no natural order of the input makes it quadratic. */
static void sort_words(uint64_t *words, int64_t count, int64_t wanted) {
  for (uint64_t seed = count; count > 12 && wanted > 0;) {
    seed = seed * 6364136223846793005ULL + 1442695040888963407ULL;
    int64_t third = count / 3, i = (seed >> 24) % third, j = i + third, k = j + third;
    int low = words[i] < words[j], high = words[j] < words[k];
    int64_t median = low == high ? j : low == (words[i] < words[k]) ? k : i, less = 0;
    uint64_t pivot = words[median];
    words[median] = words[count - 1];
    for (int64_t at = 0; at < count - 1; at++) {
      uint64_t word = words[at];
      words[at] = words[less], words[less] = word, less += word < pivot;
    }
    words[count - 1] = words[less], words[less] = pivot;
    if (2 * less < count) { /* The smaller side recurses, which bounds the stack. */
      sort_words(words, less, wanted);
      words += less + 1, count -= less + 1, wanted -= less + 1;
    } else {
      sort_words(words + less + 1, count - less - 1, wanted - less - 1);
      count = less;
    }
  }
  for (int64_t i = 1, j; i < count && wanted > 0; i++) {
    uint64_t word = words[i];
    for (j = i; j > 0 && words[j - 1] > word; j--) words[j] = words[j - 1];
    words[j] = word;
  }
}

/* Sorts indices whose keys agree in their first `settled` bits. */
static void sort_indices(const ordering *by, uint64_t *words, int64_t count, int64_t wanted,
                         int settled) {
  uint64_t mask = by->index_mask, first = 0, differing = 0;
  for (int64_t i = 0; i < count; i++) {
    uint64_t rank = (rank_of(by->keys[words[i] & mask], by->kind) ^ by->flip) << settled;
    first = i ? first : rank, differing |= rank ^ first;
    words[i] = (rank & ~mask) | (words[i] & mask);
  }
  if (differing && differing <= mask) { /* As with small integers. */
    sort_indices(by, words, count, wanted, settled + by->key_bits);
    return;
  }
  sort_words(words, count, wanted);
  if (!(differing & mask)) return;
  for (int64_t begin = 0, end = 1; begin < wanted && begin < count; begin = end++) {
    for (int64_t i = end; i < count; i++) {
      if ((words[i] ^ words[begin]) > mask) {
        if (i < wanted) break;
        continue; /* The last run goes on somewhere in the part that is not sorted. */
      }
      uint64_t word = words[i];
      words[i] = words[end], words[end++] = word;
    }
    if (end - begin > 1) {
      sort_indices(by, words + begin, end - begin, wanted - begin, settled + by->key_bits);
    }
  }
}

/* Puts in place the first `wanted` indices for one row of a matrix of 64-bit keys, whose kind is
 * NumPy's letter. */
int roulade_argsort(const uint64_t *keys, int64_t *indices, int64_t row, int64_t width,
                    int64_t kind, int64_t descending, int64_t wanted) {
  int key_bits = __builtin_clzll(width | 1);
  ordering by = {keys + row * width, kind, descending ? ~0ULL : 0, ~0ULL >> key_bits, key_bits};
  uint64_t *words = (uint64_t *)indices + row * width;
  for (int64_t i = 0; i < width; i++) words[i] = i;
  sort_indices(&by, words, width, wanted, 0);
  for (int64_t i = 0; i < width; i++) words[i] &= by.index_mask;
  return 0;
}

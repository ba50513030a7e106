/* What features.py asks the CPU with. Every CPU of an architecture can run this. */
#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };

static inline int cpuid(unsigned leaf, unsigned subleaf, int word, int bit) {
  unsigned r[4];
  return __get_cpuid_count(leaf, subleaf, r + EAX, r + EBX, r + ECX, r + EDX) && r[word] >> bit & 1;
}

/* Whether the operating system saves these sets of registers. */
static inline int saves(unsigned sets) {
  unsigned low = 0, high;
  if (cpuid(1, 0, ECX, 27)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & sets) == sets;
}
#else
#include <sys/auxv.h>

static inline int hwcap(unsigned long word, int bit) { return getauxval(word) >> bit & 1; }
#endif

/* What features.py asks the CPU with, and the CPU's floating-point mode.
 * Every CPU of an architecture can run this. */
#pragma once
#include "libc.h"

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
#ifdef __APPLE__
  low |= 0xe0; /* It turns on those of AVX-512 when a thread first uses them. */
#endif
  return (low & sets) == sets;
}

enum { FLUSHING = 0x8040 }; /* Denormals are taken for 0: MXCSR's bits for results and operands. */
static inline uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
static inline void pause_cpu(void) { __builtin_ia32_pause(); }

#elif defined(__aarch64__)
#include "hwcaps.h"

enum { FLUSHING = 1 << 24 }; /* FPCR's FZ. */
static inline uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline void pause_cpu(void) { __asm__ volatile("yield"); }

#else /* WebAssembly has one mode. */

enum { FLUSHING = 0 };
static inline uint64_t float_mode(void) { return 0; }
static inline void set_float_mode(uint64_t mode) { (void)mode; }
static inline void pause_cpu(void) {}

#endif

/* The calling thread's register that says whether denormal numbers are taken for 0. */
#if defined(__x86_64__)
enum { FLUSHING = 0x8040 }; /* MXCSR's bits for results and for operands. */
static inline uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#else
enum { FLUSHING = 1 << 24 }; /* FPCR's FZ. */
static inline uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

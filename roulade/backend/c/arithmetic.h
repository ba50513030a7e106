/* Arithmetic on sizes. A checked operation gives OVERFLOW if it overflows or is given OVERFLOW, so
 * one test of the outcome covers a whole expression. */
#include <stdint.h>

#undef OVERFLOW
#define OVERFLOW INT64_MIN

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
/* They round down. Buffers are measured before a rule can refuse a divisor of 0. */
static inline int64_t modulo(int64_t a, int64_t b) { return b > 0 ? a % b + (a % b < 0) * b : 0; }
static inline int64_t quotient(int64_t a, int64_t b) { return b > 0 ? a / b - (a % b < 0) : 0; }
static inline int64_t aligned(int64_t bytes) { return (most(bytes, 1) + 63) / 64 * 64; }

#define CHECKED(name, overflows)                                       \
  static inline int64_t checked_##name(int64_t a, int64_t b) {         \
    int64_t n;                                                         \
    return a == OVERFLOW || b == OVERFLOW || overflows ? OVERFLOW : n; \
  }
CHECKED(add, __builtin_add_overflow(a, b, &n))
CHECKED(multiply, __builtin_mul_overflow(a, b, &n))
CHECKED(quotient, (n = quotient(a, b), 0))
CHECKED(modulo, (n = modulo(a, b), 0))
CHECKED(least, (n = least(a, b), 0))
CHECKED(most, (n = most(a, b), 0))

/* A checked size as a count: none if it is negative, and more than any limit if it overflowed. */
static inline int64_t saturated(int64_t n) { return n == OVERFLOW ? INT64_MAX : most(n, 0); }

/* Interval arithmetic on sizes, by which host/reserving.py bounds every buffer.
 * A double cannot overflow here, and is exact far beyond the limit on a tensor. */

typedef struct {
  double low, high;
} range;

#define BOUND __attribute__((unused)) const range /* A variable. */
#define RANGE static __attribute__((noinline, unused)) range

RANGE between(double low, double high) { return (range){low, fmax(low, high)}; }
RANGE range_hull(range a, range b) { return (range){fmin(a.low, b.low), fmax(a.high, b.high)}; }
RANGE range_add(range a, range b) { return (range){a.low + b.low, a.high + b.high}; }
RANGE range_least(range a, range b) { return (range){fmin(a.low, b.low), fmin(a.high, b.high)}; }
RANGE range_most(range a, range b) { return (range){fmax(a.low, b.low), fmax(a.high, b.high)}; }
RANGE range_modulo(range a, range b) { return (void)a, between(0, b.high - 1); }

RANGE of_corners(double a, double b, double c, double d) {
  return (range){fmin(fmin(a, b), fmin(c, d)), fmax(fmax(a, b), fmax(c, d))};
}

RANGE range_multiply(range a, range b) {
  return of_corners(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
}

RANGE range_quotient(range a, range b) {
  double low = fmax(b.low, 1), high = fmax(b.high, 1);
  return of_corners(floor(a.low / low), floor(a.low / high), floor(a.high / low), floor(a.high / high));
}

static __attribute__((noinline, unused)) void widen(int64_t *bytes, range needed) {
  *bytes = most(*bytes, fmin(fmax(needed.high, 1), 2.0 * LIMIT));
}

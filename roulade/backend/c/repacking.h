/* Makes a level's packed weights from those that are stored: see host/repacking.py.
 * Like all our C, it is compiled for the oldest CPUs. */
#define REPACKS static __attribute__((unused, noinline))

typedef struct {
  const char *name;
  void (*repack)(char *scratch); /* Fills `repacked`. */
  int64_t bytes, scratch_bytes;
} level_entry;

static int level; /* The one that levels.h has chosen. */
static char *repacked;

/* The grammar of host/moves.py. */
enum { RULE_MOVE, RULE_CLEAR, RULE_PAIR, RULE_REPEAT };

typedef struct {
  int64_t kind, a, b;
} move_rule;

typedef struct {
  char *to;
  const char *from;
  const move_rule *rules;
  int widens; /* From float16 to float32. The rules count bytes of the former. */
} mover;

/* No step meets a denormal float, so the thread's mode makes no difference. */
static inline uint32_t widen_half(uint16_t half) {
  uint32_t size = half & 0x7fff, bits = (size << 13) + ((size < 0x7c00 ? 112u : 224u) << 23);
  if (size < 0x400) memcpy(&bits, &(float){size * 0x1p-24f}, sizeof bits);
  return bits | (uint32_t)(half & 0x8000) << 16;
}

static void follow_rule(mover *m, int64_t number) {
  move_rule rule = m->rules[number];
  if (rule.kind == RULE_PAIR) {
    follow_rule(m, rule.a), follow_rule(m, rule.b);
  } else if (rule.kind == RULE_REPEAT) {
    while (rule.a--) follow_rule(m, rule.b);
  } else {
    char *to = m->to;
    m->to += rule.a << m->widens;
    if (rule.kind == RULE_CLEAR) return (void)memset(to, 0, rule.a << m->widens);
    const char *from = m->from + rule.b;
    m->from = from + rule.a;
    if (!m->widens) return (void)memcpy(to, from, rule.a);
    for (int64_t k = 0; k < rule.a / 2; k++) ((uint32_t *)to)[k] = widen_half(((const uint16_t *)from)[k]);
  }
}

REPACKS void move_weight(char *to, const char *from, const char *rules, int64_t count, int widens) {
  follow_rule(&(mover){to, from, (const move_rule *)rules, widens}, count - 1);
}

/* As `Winograd.pack` does: [panel, plane, n] from the [panel, 9, n] that lie behind it.
 * `matrix` is [plane, 9] in float64. */
REPACKS void transform_weight(char *to, const char *matrix, int planes, int64_t panels, int64_t n) {
  typedef float floats __attribute__((vector_size(16)));
  typedef double doubles __attribute__((vector_size(32)));
  floats *out = (floats *)to;
  const floats *plain = out + panels * planes * (n /= 4);
  for (; panels--; plain += 9 * n)
    for (const double *row = (const double *)matrix; row < (const double *)matrix + 9 * planes; row += 9)
      for (int64_t i = 0; i < n; i++) {
        doubles sum = {0};
        for (int k = 0; k < 9; k++) sum += row[k] * __builtin_convertvector(plain[k * n + i], doubles);
        *out++ = __builtin_convertvector(sum, floats);
      }
}

/* `values` are followed by a byte for the length of each run: of zeros and of values, in turn. */
REPACKS void spread_nonzeros(char *to, const char *values, int64_t count, int64_t runs, int itemsize) {
  const uint8_t *lengths = (const uint8_t *)values + count * itemsize;
  for (int64_t k = 0, bytes; k < runs; k++, to += bytes) {
    bytes = lengths[k] * itemsize;
    if (k % 2) memcpy(to, values, bytes), values += bytes;
    else memset(to, 0, bytes);
  }
}

/* What `Sparse.pack` goes by. See schedules/cpu/matmul/sparse.py for the words. */
typedef struct {
  int64_t k, parts, columns, itemsize; /* Of the dense weight. */
  int64_t run, blocks, kc, panels, vectors, lanes, together, width, window, height;
  int64_t places_at, weights_at;
} sparse_form;

enum { MOST_CHAINS = 16 };

/* The first k from `k` on at which a chain is not all zeros, or `end`. */
static int64_t next_nonzero(const sparse_form *f, const char *chain, int64_t k, int64_t end) {
  for (int64_t bytes = f->width * f->itemsize, pitch = f->parts * f->columns * f->itemsize; k < end; k++)
    for (int64_t j = 0; j < bytes; j++)
      if (chain[k * pitch + j]) return k;
  return end;
}

/* Writes the steps of one group of columns, over `end` rows, as sparse_packing.py has them.
 * Returns how many there are. */
static int64_t pack_steps(const sparse_form *f, const char *group, int64_t end, int64_t shift,
                          uint16_t **places, char **weights) {
  int64_t chains = f->together / f->width, bytes = f->width * f->itemsize, at[MOST_CHAINS];
  for (int c = 0; c < chains; c++) at[c] = next_nonzero(f, group + c * bytes, 0, end);
  for (int64_t steps = 0;; steps++) {
    int64_t first = end;
    for (int c = 0; c < chains; c++) first = least(first, at[c]);
    if (first == end) return steps;
    if (f->window) *(*places)++ = first = least(first + shift, f->kc - f->window);
    for (int c = 0; c < chains; c++, *weights += bytes) {
      int64_t k = at[c] + shift, taken = at[c] < end && (!f->window || k < first + f->window);
      if (f->window) ((uint8_t *)*places)[c] = taken ? k - first : 0;
      else (*places)[c] = (taken ? k : f->kc) * f->height;
      if (!taken) {
        memset(*weights, 0, bytes);
        continue;
      }
      memcpy(*weights, group + at[c] * f->parts * f->columns * f->itemsize + c * bytes, bytes);
      at[c] = next_nonzero(f, group + c * bytes, at[c] + 1, end);
    }
    *places += f->window ? chains / 2 : chains;
  }
}

REPACKS void pack_sparse(char *to, const char *dense, sparse_form f) {
  int64_t *table = (int64_t *)to, span = f.vectors * f.lanes, n = f.parts * f.columns;
  uint16_t *places = (uint16_t *)to + f.places_at;
  char *weights = to + f.weights_at * f.itemsize;
  *table++ = f.places_at, *table++ = f.weights_at, *table = 0;
  for (int64_t outer = 0; outer < f.k; outer += f.run)
    for (int64_t first = 0; first < f.blocks * f.kc; first += f.kc)
      for (int64_t j = 0; j < f.panels * f.parts * span; j += f.together, table++) {
        int64_t vector = least(j / span / f.parts * span + j % span - j % f.lanes, f.columns - f.lanes);
        int64_t column = j / span % f.parts * f.columns + vector + j % f.lanes;
        const char *group = dense + ((outer + first) * n + column) * f.itemsize;
        int64_t end = least(f.kc, f.run - first);
        table[1] = *table + pack_steps(&f, group, end, f.kc - end, &places, &weights);
      }
}

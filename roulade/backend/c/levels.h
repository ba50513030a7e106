/* Picks one of several x86-64 levels, once, and gives it its weights.
 * The generated file has defined `missing_feature`, and `levels`, from the best down. */
#if LEVELS > 1

static const char *const level_names[] = {"x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64", NULL};
static int chosen, has_repacked, cap_is_unknown, contexts;

static int rank_of(const char *name) {
  int k = 0;
  while (level_names[k] && strcmp(name, level_names[k])) k++;
  return k;
}

/* The best that the CPU has and the cap allows, or else the lowest. */
static void choose_level(void) {
  const char *cap = getenv("ROULADE_MAX_LEVEL");
  int best = cap && *cap ? rank_of(cap) : 0;
  cap_is_unknown = !level_names[best];
  while (level < LEVELS - 1 && (rank_of(levels[level].name) < best || missing_feature(level))) level++;
}

/* Its name, or NULL if ROULADE_MAX_LEVEL is no level's. */
const char *roulade_level(void) {
  roulade_once(&chosen, choose_level);
  return cap_is_unknown ? NULL : levels[level].name;
}

static void repack(void) {
  const level_entry *own = &levels[level];
  int64_t unit = own->bytes < ROULADE_HUGE_PAGE ? 64 : ROULADE_HUGE_PAGE;
  char *to = allocate((own->bytes / unit + 1) * unit), *scratch = allocate(own->scratch_bytes + 64);
  if (to && scratch) repacked = to, own->repack(scratch);
  else release(to);
  release(scratch);
}

/* The weights last until the library is unloaded, so that a later context finds them. */
static inline int hold_weights(void) {
  if (!roulade_level()) return 0;
  roulade_once(&has_repacked, repack);
  return repacked && __atomic_add_fetch(&contexts, 1, __ATOMIC_RELAXED);
}

static inline void let_go_of_weights(void) { __atomic_sub_fetch(&contexts, 1, __ATOMIC_RELEASE); }

/* When a process exits, other threads may still be in a call. */
static __attribute__((destructor)) void free_weights(void) {
  if (!__atomic_load_n(&contexts, __ATOMIC_ACQUIRE)) release(repacked), repacked = NULL;
}

const char *roulade_missing_feature(void) { return roulade_level(), missing_feature(level); }

#else

static inline int hold_weights(void) { return 1; }
static inline void let_go_of_weights(void) {}
const char *roulade_missing_feature(void) { return missing_feature(0); }

#endif

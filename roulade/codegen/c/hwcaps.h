/* Whether an AArch64 CPU has the feature that Linux reports in a bit of a word.
 * Other systems are asked in their own terms. What one cannot tell counts as missing. */
enum { AT_HWCAP = 16, AT_HWCAP2 = 26 };
#define CAPABILITY(word, bit) (64 * (word) + (bit))

#if defined(__APPLE__)
int sysctlbyname(const char *, void *, size_t *, void *, size_t);

/* Names are known since macOS 12 and iOS 15. Every Mac has what the M1 has. */
static inline int has_feature(const char *name, int on_m1) {
  int value = 0;
#ifdef __ENVIRONMENT_MAC_OS_X_VERSION_MIN_REQUIRED__
  if (on_m1) return 1;
#endif
  return (void)on_m1, !sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) && value;
}

static inline int hwcap(int word, int bit) {
  switch (CAPABILITY(word, bit)) {
    case CAPABILITY(AT_HWCAP, 8): return has_feature("hw.optional.arm.FEAT_LSE", 1);
    case CAPABILITY(AT_HWCAP, 10): return has_feature("hw.optional.arm.FEAT_FP16", 1);
    case CAPABILITY(AT_HWCAP, 12): return has_feature("hw.optional.arm.FEAT_RDM", 1);
    case CAPABILITY(AT_HWCAP, 14): return has_feature("hw.optional.arm.FEAT_FCMA", 1);
    case CAPABILITY(AT_HWCAP, 15): return has_feature("hw.optional.arm.FEAT_LRCPC", 1);
    case CAPABILITY(AT_HWCAP, 17): return has_feature("hw.optional.arm.FEAT_SHA3", 1);
    case CAPABILITY(AT_HWCAP, 20): return has_feature("hw.optional.arm.FEAT_DotProd", 1);
    case CAPABILITY(AT_HWCAP, 23): return has_feature("hw.optional.arm.FEAT_FHM", 1);
    case CAPABILITY(AT_HWCAP2, 8): return has_feature("hw.optional.arm.FEAT_FRINTTS", 1);
    case CAPABILITY(AT_HWCAP2, 13): return has_feature("hw.optional.arm.FEAT_I8MM", 0);
    case CAPABILITY(AT_HWCAP2, 14): return has_feature("hw.optional.arm.FEAT_BF16", 0);
    case CAPABILITY(AT_HWCAP2, 34): return has_feature("hw.optional.arm.FEAT_CSSC", 0);
  }
  return 0;
}

#elif defined(_WIN32)
int IsProcessorFeaturePresent(unsigned long);

/* The numbers are winnt.h's PF_ARM_*. Where it has none, another feature proves the version. */
static inline int hwcap(int word, int bit) {
  switch (CAPABILITY(word, bit)) {
    case CAPABILITY(AT_HWCAP, 8):
    case CAPABILITY(AT_HWCAP, 12): return IsProcessorFeaturePresent(34); /* Armv8.1. */
    case CAPABILITY(AT_HWCAP, 10): return IsProcessorFeaturePresent(67);
    case CAPABILITY(AT_HWCAP, 14): return IsProcessorFeaturePresent(44); /* Armv8.3. */
    case CAPABILITY(AT_HWCAP, 15): return IsProcessorFeaturePresent(45);
    case CAPABILITY(AT_HWCAP, 17): return IsProcessorFeaturePresent(64);
    case CAPABILITY(AT_HWCAP, 20): return IsProcessorFeaturePresent(43);
    case CAPABILITY(AT_HWCAP, 22): return IsProcessorFeaturePresent(46);
    case CAPABILITY(AT_HWCAP2, 1): return IsProcessorFeaturePresent(47);
    case CAPABILITY(AT_HWCAP2, 13): return IsProcessorFeaturePresent(66);
    case CAPABILITY(AT_HWCAP2, 14): return IsProcessorFeaturePresent(68);
    case CAPABILITY(AT_HWCAP2, 36): return IsProcessorFeaturePresent(48);
  }
  return 0;
}

#else
unsigned long getauxval(unsigned long);

static inline int hwcap(int word, int bit) { return getauxval(word) >> bit & 1; }
#endif

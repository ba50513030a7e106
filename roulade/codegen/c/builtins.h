/* Functions that LLVM calls where an x86 CPU has no instruction, and that a user's toolchain may lack.
 * A library keeps them to itself, like all else. */
#if defined(__x86_64__) && !defined(_OPENMP)

#define BITS(from, to, x) ((union { from a; to b; }){x}.b)

/* A float16 is passed in the low bits of a vector register, but on macOS as an integer. TVM's weak
 * definitions of these overlook that. */
#ifdef __APPLE__
typedef uint32_t half;
#else
typedef float half;
#endif

float __extendhfsf2(half x) {
  uint32_t bits = BITS(half, uint32_t, x), size = bits & 0x7fff;
  if (size < 0x400) size = BITS(float, uint32_t, size * 0x1p-24f);
  else size = (size << 13) + ((size < 0x7c00 ? 127 - 15 : 255 - 31) << 23);
  return BITS(uint32_t, float, (bits & 0x8000) << 16 | size);
}

half __truncdfhf2(double x) {
  uint64_t bits = BITS(double, uint64_t, x), digits = (bits & ((1ULL << 52) - 1)) | 1ULL << 52;
  int exponent = (int)(bits >> 52 & 0x7ff) - (1023 - 15), dropped = exponent < 1 ? 43 - exponent : 42;
  uint32_t size = x != x ? 0x7e00 : exponent > 30 ? 0x7c00 : 0;
  if (!size && dropped <= 53) { /* Ties go to even, and a carry goes into the exponent. */
    digits = (digits + (1ULL << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
    size = digits + (exponent < 1 ? 0 : (exponent - 1) << 10);
  }
  return BITS(uint32_t, half, (bits >> 48 & 0x8000) | size);
}

half __truncsfhf2(float x) { return __truncdfhf2(x); }

static double nearest(double x) {
  double size = __builtin_fabs(x);
  if (!(size < 0x1p52)) return x;
  int64_t whole = size;
  return __builtin_copysign(whole + (size - whole > 0.5 || (size - whole == 0.5 && whole % 2)), x);
}

/* Only glibc has these, since 2.25. If one called the other, clang would make it call itself. */
double roundeven(double x) { return nearest(x); }
float roundevenf(float x) { return nearest(x); }

#ifdef _WIN32
/* Touches each page of a new frame of %rax bytes, and changes no register. MSVC has another name. */
__asm__(".text\n.globl ___chkstk_ms\n___chkstk_ms:\n"
        "  push %rcx\n  xor %ecx, %ecx\n"
        "1:sub $4096, %rcx\n  add %rax, %rcx\n  jle 2f\n"
        "  sub %rax, %rcx\n  testb $0, 16(%rsp, %rcx)\n  jmp 1b\n"
        "2:mov %rax, %rcx\n  neg %rcx\n  testb $0, 16(%rsp, %rcx)\n"
        "  pop %rcx\n  ret\n");
#endif

#endif

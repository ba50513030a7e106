/* Puts the weights and the description into sections of the object file.
 * The weights lie last, so that at any size they leave the code's addresses near. */
#define WEIGHTS(label) ".balign 64\n" label ": .incbin \"constants.bin\"\n"
#define DESCRIPTION ".incbin \"description.json\"\n"

#if defined(__wasm__) /* Both are added to the module once it is linked. */
#elif defined(__APPLE__)
__asm__(".section __TEXT,__roulade,regular,no_dead_strip\n" DESCRIPTION
        ".section __TEXT,__weights\n" WEIGHTS("_constants") ".text\n");
#elif defined(_WIN32)
__asm__(".section .roulade,\"dr\"\n" DESCRIPTION ".section .weights,\"dr\"\n" WEIGHTS("constants") ".text\n");
#else
#ifdef __clang__
#define RETAINED "R" /* Its linker may drop a section that nothing refers to. */
#else
#define RETAINED
#endif
__asm__(".pushsection .lrodata,\"a\"\n" WEIGHTS("constants") ".popsection\n"
        ".pushsection .roulade,\"a" RETAINED "\"\n" DESCRIPTION ".popsection\n");
#endif
#undef WEIGHTS
#undef DESCRIPTION

extern __attribute__((visibility("hidden"))) char constants[];

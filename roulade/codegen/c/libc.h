/* What we use of standard C's library. There are no headers for Android or iOS here, and those of
 * glibc would tie a static library to it, so only the compiler's own are included. */
#pragma once
#include <stddef.h>
#include <stdint.h>

void *malloc(size_t), *calloc(size_t, size_t), *realloc(void *, size_t), free(void *);
void *(memcpy)(void *, const void *, size_t), *(memset)(void *, int, size_t);
size_t strlen(const char *);
int memcmp(const void *, const void *, size_t);
int strcmp(const char *, const char *), atoi(const char *);
char *getenv(const char *);
double fmin(double, double), fmax(double, double), floor(double);

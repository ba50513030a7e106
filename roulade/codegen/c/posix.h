/* What we use of Linux, Android and Apple's systems, declared here for the reasons in libc.h.
 * Every structure but one is opaque, and has more room than any of them needs. */
#pragma once
#include "libc.h"

typedef struct { long seconds, nanoseconds; } posix_time;
typedef struct { _Alignas(16) char bytes[128]; } posix_mutex, posix_condition;
typedef void *posix_thread;

#ifdef __APPLE__
enum { POSIX_MONOTONIC = 6 };
typedef unsigned long posix_key;
int sysctlbyname(const char *, void *, size_t *, void *, size_t);
#else
enum { POSIX_MONOTONIC = 1, POSIX_CLOSE_ON_EXEC = 02000000, POSIX_HUGE_PAGES = 14 };
typedef unsigned posix_key;
int sched_getaffinity(int, size_t, void *), madvise(void *, size_t, int);
#endif

int clock_gettime(int, posix_time *), nanosleep(const posix_time *, posix_time *);
int getpid(void), sched_yield(void);
void *aligned_alloc(size_t, size_t);
int posix_memalign(void **, size_t, size_t);

int pthread_create(posix_thread *, const void *, void *(*)(void *), void *);
int pthread_join(posix_thread, void **);
int pthread_mutex_init(posix_mutex *, const void *), pthread_mutex_destroy(posix_mutex *);
int pthread_mutex_lock(posix_mutex *), pthread_mutex_unlock(posix_mutex *);
int pthread_cond_init(posix_condition *, const void *), pthread_cond_destroy(posix_condition *);
int pthread_cond_wait(posix_condition *, posix_mutex *), pthread_cond_signal(posix_condition *);
int pthread_key_create(posix_key *, void (*)(void *)), pthread_key_delete(posix_key);
int pthread_setspecific(posix_key, const void *);
void *pthread_getspecific(posix_key);

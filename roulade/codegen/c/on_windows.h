/* The clock, memory and threads of Windows. See runtime.c, and on_posix.h for what each does. */
#define WIN32_LEAN_AND_MEAN
#undef _CRTIMP
#define _CRTIMP /* The program may link its C library statically. */
#include <malloc.h>
#include <windows.h>

char *roulade_allocate(int64_t bytes) { return _aligned_malloc(bytes, 64); }
void roulade_release(void *data) { _aligned_free(data); }

double roulade_seconds(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return (double)ticks.QuadPart / rate.QuadPart;
}

static inline void yield_core(void) { SwitchToThread(); }
static inline int this_process(void) { return 0; } /* Nothing forks. */
static inline int thread_quota(void) { return ROULADE_THREAD_LIMIT; }

static inline int count_cores(void) {
  DWORD_PTR mask = 0, all;
  GetProcessAffinityMask(GetCurrentProcess(), &mask, &all);
  return mask ? __builtin_popcountll(mask) : (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

/* No thread can start or end while a DLL is being unloaded, so none can be joined then. Instead each
 * keeps the DLL loaded for as long as it lives, and ends by itself if it has long had no work. */
enum { IDLE_MILLISECONDS = 3000, JOINING_MILLISECONDS = 250 };

typedef struct {
  void (*body)(void *), *argument;
  HANDLE handle, bell;
} thread;

static HMODULE own_module(DWORD flags) {
  HMODULE module = NULL;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags, (LPCWSTR)(void *)own_module, &module);
  return module;
}

static DWORD WINAPI thread_main(void *t) {
  ((thread *)t)->body(((thread *)t)->argument);
  FreeLibraryAndExitThread(own_module(GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT), 0);
}

static int start_thread(thread *t) {
  if (!(t->bell = CreateEventW(NULL, FALSE, FALSE, NULL))) return 0;
  HMODULE module = own_module(0);
  if (module && (t->handle = CreateThread(NULL, 0, thread_main, t, 0, NULL))) return 1;
  if (module) FreeLibrary(module);
  return CloseHandle(t->bell), 0;
}

static int sleep_thread(thread *t) { return WaitForSingleObject(t->bell, IDLE_MILLISECONDS) == WAIT_OBJECT_0; }
static void ring_thread(thread *t) { SetEvent(t->bell); }
static int await_thread(thread *t) { return WaitForSingleObject(t->handle, JOINING_MILLISECONDS) == WAIT_OBJECT_0; }
static void forget_thread(thread *t) { CloseHandle(t->handle), CloseHandle(t->bell); }

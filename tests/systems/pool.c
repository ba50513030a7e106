/* Loads the library of a model that doubles 2^18 floats on THREADS threads of its own, and puts it
 * through one scenario. With PLUG_IN, this is a library that destroys its context as it is unloaded. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define CHECK(x) do if (!(x)) fprintf(stderr, "line %d: %s\n", __LINE__, #x), _Exit(1); while (0)
enum { LENGTH = 1 << 18, THREADS = 3, CALLERS = 4 };

#ifdef _WIN32
#include <windows.h>
#include <tlhelp32.h>

typedef HANDLE thread;
static void *load(const char *path) { return LoadLibraryA(path); }
static void *find(void *library, const char *name) { return GetProcAddress(library, name); }
static void unload(void *library) { FreeLibrary(library); }
static int is_loaded(const char *path) { return !!GetModuleHandleA(path); }
static void nap(int milliseconds) { Sleep(milliseconds); }
static thread start(void *(*f)(void *), void *x) { return CreateThread(NULL, 0, (void *)f, x, 0, NULL); }
static void join(thread t) { WaitForSingleObject(t, INFINITE); }

static int count_threads(void) {
  HANDLE all = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
  THREADENTRY32 entry = {sizeof entry};
  int count = 0;
  for (int more = Thread32First(all, &entry); more; more = Thread32Next(all, &entry))
    count += entry.th32OwnerProcessID == GetCurrentProcessId();
  return CloseHandle(all), count;
}

static double cpu_seconds(void) {
  FILETIME unused, kernel, user;
  GetProcessTimes(GetCurrentProcess(), &unused, &unused, &kernel, &user);
  return 1e-7 * (kernel.dwLowDateTime + user.dwLowDateTime);
}
#else
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef pthread_t thread;
static void *load(const char *path) { return dlopen(path, RTLD_NOW); }
static void *find(void *library, const char *name) { return dlsym(library, name); }
static void unload(void *library) { dlclose(library); }
static void nap(int milliseconds) { usleep(1000 * milliseconds); }
static void join(thread t) { pthread_join(t, NULL); }
static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

static int is_loaded(const char *path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
  return library && !dlclose(library);
}

static thread start(void *(*f)(void *), void *x) {
  thread t;
  CHECK(!pthread_create(&t, NULL, f, x));
  return t;
}

static int count_threads(void) {
  DIR *all = opendir("/proc/self/task");
  int count = -2;
  while (readdir(all)) count++;
  return closedir(all), count;
}
#endif

#ifdef PLUG_IN
static net_t *own;
static __attribute__((destructor)) void unloading(void) { net_destroy(own); }

void play(void) {
  static float x[LENGTH], y[LENGTH];
  CHECK(!net_run(own = net_create_with(&(net_options_t){.threads = THREADS}), x, y));
}
#else

#define NET(verb) ((__typeof__(net_##verb) *)find(library, "net_" #verb))
/* Gives threads a minute to get there. */
#define SOON(x) for (int waits = 0; !(x); nap(10)) CHECK(++waits < 6000 && #x)

static void *library;
static float x[LENGTH];

static net_t *create(void) { return NET(create_with)(&(net_options_t){.threads = THREADS}); }

static net_t *call(net_t *net) {
  static _Thread_local float *y;
  if (!y) y = malloc(sizeof x);
  memset(y, 0, sizeof x);
  CHECK(!NET(run)(net, x, y));
  for (int k = 0; k < LENGTH; k++) CHECK(y[k] == 2 * k);
  return net;
}

static void *come_and_go(void *unused) {
  for (int k = 0; k < 30; k++) NET(destroy)(call(call(create())));
  return unused;
}

static void *call_forever(void *net) {
  for (;;) call(net);
}

static int is_idle(void) {
  double before = cpu_seconds();
  return nap(300), cpu_seconds() - before < 0.001;
}

int main(int count, char **words) {
  const char *path = words[1], *scenario = words[count - 1];
  int before = count_threads();
  for (int k = 0; k < LENGTH; k++) x[k] = k;
  CHECK(library = load(path));
#define IF(name) if (!strcmp(scenario, name))
  IF("share") { /* Contexts share threads, which sleep, and end with the last context. */
    net_t *first = call(create()), *second = call(create());
    CHECK(count_threads() == before + THREADS - 1);
    SOON(is_idle());
    NET(destroy)(first), NET(destroy)(call(second));
    SOON(count_threads() == before);
  }
  IF("at-once") {
    thread callers[CALLERS];
    for (int k = 0; k < CALLERS; k++) callers[k] = start(come_and_go, NULL);
    for (int k = 0; k < CALLERS; k++) join(callers[k]);
    SOON(count_threads() == before);
  }
  IF("reserve") {
    NET(create_with)(&(net_options_t){.threads = THREADS, .reserve = 1});
    CHECK(count_threads() == before + THREADS - 1);
  }
  IF("unload") {
    for (int k = 0; k < 10; k++, library = load(path)) {
      net_t *net = call(create());
      if (k) NET(destroy)(net); /* The first is forgotten. */
      unload(library);
      SOON(!is_loaded(path) && count_threads() == before);
    }
  }
  IF("plug-in") {
    ((void (*)(void))find(library, "play"))();
    CHECK(count_threads() > before);
    unload(library);
    SOON(!is_loaded(path) && !is_loaded("net.dll") && count_threads() == before);
  }
  IF("exit") {
    call(create()), start(call_forever, call(create())), start(call_forever, call(create()));
    nap(100);
  }
#ifdef _WIN32
  IF("retire") { /* Threads that have long had no work end, and a call starts new ones. */
    net_t *net = call(create());
    SOON(count_threads() == before);
    call(net);
    SOON((call(net), count_threads() == before + THREADS - 1));
    NET(destroy)(net);
  }
#else
  IF("fork") {
    net_t *net = call(create());
    start(call_forever, call(create()));
    for (int k = 0, status; k < 20; k++) {
      if (!fork()) {
        alarm(60);
        if (k % 2) call(net), call(create());
        if (k % 2) CHECK(count_threads() == THREADS);
        exit(0);
      }
      CHECK(wait(&status) > 0 && status == 0);
    }
  }
  IF("no-threads") { /* There is no room for their stacks. */
    net_t *net = create();
    call(NET(create_with)(&(net_options_t){.threads = 1}));
    struct rlimit limit, usual;
    getrlimit(RLIMIT_AS, &usual), limit = usual, limit.rlim_cur = 1;
    CHECK(!setrlimit(RLIMIT_AS, &limit));
    call(net);
    CHECK(!setrlimit(RLIMIT_AS, &usual) && count_threads() == before);
    SOON((call(net), count_threads() == before + THREADS - 1));
  }
#endif
  return !printf("%s", scenario);
}
#endif

/* See device.h. The generated file defines DRIVER, KERNELS and `kernel_names` before it includes
 * this one, and then a function for each kernel, which calls `enqueue`. */
#include "device.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct device_queue {
  void *own, *stream, *kernels[KERNELS + 1];
  char *fault;   /* A roulade_fault on the device. */
  int unchecked; /* Whether a kernel that can fail has run since that was read. */
  int failed;
};

__asm__(".pushsection .rodata\n.balign 64\n"
        "image: .incbin \"kernels.image\"\n.byte 0\n.popsection\n");
extern __attribute__((visibility("hidden"))) const char image[];

char *device_constants;
__thread int64_t device_site;
/* Python may close one queue, when it collects garbage, in the midst of work on another. */
static __thread device_queue *current, *former;
static __thread char message[2048];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static int queues; /* The kernels and the constants last as long as there is one. */
static pid_t owner;
static const roulade_fault no_fault;

static __attribute__((format(printf, 1, 2))) int refuse(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (!current->failed) vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  current->failed = 1;
  return 0;
}

/* A driver is found at run time, so that a library builds and loads where there is none. */
#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
#define FIND(result, name, ...) \
  if (!(name = dlsym(driver, #name))) return refuse("the driver is too old: it has no " #name);
#define OPEN_DRIVER(file, what, functions)                           \
  void *driver = dlopen(file, RTLD_NOW | RTLD_NODELETE);             \
  if (!driver) return refuse("there is no " what ": %s", dlerror()); \
  functions(FIND)

#include DRIVER

static void device_copy(void *to, const void *from, int64_t bytes) {
  if (!current->failed && bytes > 0 && to != from) driver_copy(to, from, bytes);
}

static char *device_allocate(int64_t bytes) {
  return current->failed ? NULL : driver_allocate(bytes > 0 ? bytes : 1);
}

static void device_release(char *address) {
  if (address && owner == getpid()) driver_wait(), driver_release(address);
}

static int device_wait(roulade_fault *fault) {
  roulade_fault found = no_fault;
  if (current->unchecked) device_copy(&found, current->fault, sizeof found);
  driver_wait();
  if (found.code) device_copy(current->fault, &no_fault, sizeof no_fault), driver_wait();
  current->unchecked = current->failed;
  if (current->failed) found = (roulade_fault){.code = FAULT_DEVICE};
  if (!fault->code) *fault = found;
  return !fault->code;
}

static char *filled(const void *from, int64_t bytes) {
  char *address = device_allocate(bytes);
  if (!address) refuse("the device has no room for %lld bytes", (long long)bytes);
  device_copy(address, from, bytes);
  return address;
}

static void close_queue(void) {
  if (current->own) {
    device_release(current->fault);
    if (queues == 1) device_release(device_constants), device_constants = NULL;
  }
  driver_close_queue();
  if (!--queues) driver_close();
  free(current);
  current = NULL;
}

static device_queue *device_open(const char *constants, int64_t bytes) {
  if (!(current = calloc(1, sizeof *current))) return strcpy(message, "out of memory"), NULL;
  pthread_mutex_lock(&opening);
  owner = getpid(), *message = 0;
  if ((queues++ || driver_open()) && driver_open_queue()) {
    if (queues == 1) device_constants = filled(constants, bytes);
    current->fault = filled(&no_fault, sizeof no_fault);
    driver_wait();
  }
  if (current->failed) close_queue();
  pthread_mutex_unlock(&opening);
  return current;
}

static void device_enter(device_queue *queue, int borrow, void *stream) {
  former = current, current = queue;
  queue->failed = 0;
  queue->stream = borrow ? stream : queue->own;
}

static void device_close(void) {
  if (owner == getpid()) { /* A driver does not survive a fork. */
    pthread_mutex_lock(&opening);
    close_queue();
    pthread_mutex_unlock(&opening);
  }
  current = former;
}

static const char *device_error(void) { return message; }

/* `arguments` are `pointers` addresses, and then integers. Each kernel's last address is the
 * fault's, and its last integer is the site. */
static __attribute__((unused)) void enqueue(int kernel, int64_t groups, int items, int fallible,
                                            int pointers, int count, int64_t *arguments) {
  if (groups > INT32_MAX) refuse("a kernel needs %lld work groups", (long long)groups);
  if (current->failed || groups <= 0) return;
  arguments[pointers - 1] = (intptr_t)current->fault;
  arguments[count - 1] = device_site;
  current->unchecked |= fallible;
  driver_launch(current->kernels[kernel], groups, items, pointers, count, arguments);
}

const device_functions roulade_device = {device_open,    device_enter, device_close, device_allocate,
                                         device_release, device_copy,  device_wait,  device_error};

/* A GPU, as entry code and the tuner's worker see it. device.c has it for CUDA and for OpenCL.
 *
 * Work goes to the calling thread's current queue, and runs in order. The first error stays on the
 * queue, and all later work is skipped, so only `wait` needs checking. Addresses on the device may
 * be added to, but not read. */
#pragma once
#include "runtime.h"

typedef struct device_queue device_queue;

typedef struct {
  /* A new queue, which becomes the current one. The first of a library loads its kernels and
   * copies its constants. NULL on failure. */
  device_queue *(*open)(const char *constants, int64_t bytes);
  /* Makes a queue current. With `borrow`, work goes to the CUDA stream `stream`. */
  void (*enter)(device_queue *, int borrow, void *stream);
  void (*close)(void);
  char *(*allocate)(int64_t bytes); /* NULL if there is no room. */
  void (*release)(char *);          /* Waits first. */
  /* Either side may be the host's, and must then last until `wait`. */
  void (*copy)(void *to, const void *from, int64_t bytes);
  /* Returns whether all went well. If not, and `fault` holds no fault yet, it says why. */
  int (*wait)(roulade_fault *fault);
  const char *(*error)(void); /* This thread's last. */
} device_functions;

enum { FAULT_DEVICE = 6 }; /* As in roulade_runtime/faults.py. */

extern const device_functions roulade_device;
extern char *device_constants;
extern __thread int64_t device_site; /* What the next kernel reports its fault with. */

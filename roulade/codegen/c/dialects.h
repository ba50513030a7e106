/* What makes the text of printing.py both CUDA and OpenCL C, and the functions that it calls. */
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16, f16;
typedef int i32;
typedef unsigned int u32;
typedef long i64;
typedef unsigned long u64;
typedef float f32;

#ifdef __CUDACC__

typedef double f64;
#define KERNEL(items) extern "C" __global__ void __launch_bounds__(items)
#define FUNCTION static __device__ inline
#define GLOBAL
#define SHARED(array) __shared__ __align__(16) array
#define work_group() ((i64)blockIdx.x)
#define work_item() ((i64)threadIdx.x)
#define work_items() ((i64)blockDim.x)
#define synchronise() __syncthreads()
#define synchronise_globally() __syncthreads()
#define compare_and_swap atomicCAS
#define as_f32(x) __uint_as_float((u32)(x))
#define as_u32(x) __float_as_uint(x)
#define as_f64(x) __longlong_as_double((i64)(x))
#define as_u64(x) ((u64)__double_as_longlong(x))
FUNCTION f32 from_f16(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
FUNCTION f16 to_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
FUNCTION f16 f64_to_f16(f64 x) { f16 y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y; }

#else

#pragma OPENCL FP_CONTRACT OFF
#define KERNEL(items) __kernel __attribute__((reqd_work_group_size(items, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED(array) __local array __attribute__((aligned(16)))
#define work_group() ((i64)get_group_id(0))
#define work_item() ((i64)get_local_id(0))
#define work_items() ((i64)get_local_size(0))
#define synchronise() barrier(CLK_LOCAL_MEM_FENCE)
#define synchronise_globally() barrier(CLK_GLOBAL_MEM_FENCE)
#define compare_and_swap atomic_cmpxchg
#define as_f32(x) as_float((u32)(x))
#define as_u32(x) as_uint(x)
#define as_f64(x) as_double((u64)(x))
#define as_u64(x) as_ulong(x)
FUNCTION f32 from_f16(f16 x) { return vload_half(0, (half *)&x); }
FUNCTION f16 to_f16(f32 x) { f16 y; vstore_half_rte(x, 0, (half *)&y); return y; }
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
FUNCTION f16 f64_to_f16(f64 x) { f16 y; vstore_half_rte(x, 0, (half *)&y); return y; }
#endif

#endif

#define IN(type) GLOBAL const type *__restrict__
#define OUT(type) GLOBAL type *

/* Records the call's first fault, as the roulade_fault of runtime.h. */
#define roulade_fail(code, value, limit) record_fault(fault, code, value, limit, site)
FUNCTION i64 record_fault(OUT(i64) fault, i64 code, i64 value, i64 limit, i64 site) {
  if (compare_and_swap((GLOBAL i32 *)fault, 0, (i32)code) == 0) {
    fault[1] = value, fault[2] = limit, fault[3] = site;
  }
  return 0;
}

/* As in runtime.c. */
FUNCTION i64 roulade_power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent; exponent >>= 1, square *= square) {
    if (exponent & 1) result *= square;
  }
  return result;
}

/* An unsigned integer that sorts as the key does: -0.0 equals 0.0, and NaN is the largest. */
FUNCTION u64 rank_of(u64 key, i64 kind) {
  u64 sign = 1UL << 63, size = key & ~sign;
  if (kind != 'f') return kind == 'u' ? key : key ^ sign;
  return size > 0x7ffUL << 52 ? ~0UL : key & sign ? sign - size : sign + size;
}

/* A work group sorts one row with a bitonic network. Every exchange puts the lower element first,
 * so those beyond the row's end can be left out. */
#define roulade_argsort(keys, indices, row, width, kind, descending) \
  sort_row((GLOBAL const u64 *)keys + row * width, indices + row * width, width, kind, descending)
FUNCTION void sort_row(GLOBAL const u64 *keys, OUT(i64) indices, i64 width, i64 kind, i64 descending) {
  for (i64 i = work_item(); i < width; i += work_items()) indices[i] = i;
  for (i64 run = 1, gap = 1; run < width; gap = gap > 1 ? gap / 2 : (run *= 2)) {
    synchronise_globally();
    for (i64 low = work_item(); low < width; low += work_items()) {
      i64 high = low ^ (gap == run ? 2 * run - 1 : gap);
      if (high < low || high >= width) continue;
      i64 i = indices[low], j = indices[high];
      u64 a = rank_of(keys[i], kind), b = rank_of(keys[j], kind);
      if (a == b ? i > j : (a > b) != descending) indices[low] = j, indices[high] = i;
    }
  }
}

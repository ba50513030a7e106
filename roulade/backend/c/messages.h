/* Formats messages. The C library's printf would be the largest part of a small model's code. */
#include <stdarg.h>

#if defined(__linux__) && defined(__LP64__)
#define INT64 "ld"
#else
#define INT64 "lld"
#endif

/* Adds to a text as much as fits in its room. It knows %s, %d and INT64, and no flags. */
static __attribute__((format(printf, 3, 4))) void append(char *text, size_t room, const char *format, ...) {
  char *next = text + strlen(text), *last = text + room - 1;
  va_list values;
  va_start(values, format);
  for (; *format; format++) {
    char digits[22] = {*format}, *start = digits;
    const char *piece = digits;
    if (*format == '%' && *++format == 's') {
      piece = va_arg(values, const char *);
    } else if (*digits == '%') {
      int64_t n = *format == 'd' ? va_arg(values, int) : va_arg(values, int64_t);
      while (*format != 'd') format++;
      uint64_t size = n < 0 ? -(uint64_t)n : (uint64_t)n;
      start += sizeof digits - 1;
      do *--start = '0' + size % 10; while (size /= 10);
      if (n < 0) *--start = '-';
      piece = start;
    }
    while (*piece && next < last) *next++ = *piece++;
  }
  *next = 0;
  va_end(values);
}

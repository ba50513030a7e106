/* What Linux says of this process. roulade_runtime/threads.py finds the same for Python. */
#include "posix.h"

int open(const char *, int, ...), close(int);
long read(int, void *, size_t);
int(snprintf)(char *, size_t, const char *, ...), sscanf(const char *, const char *, ...);
char *(strchr)(const char *, int), *(strrchr)(const char *, int), *strsep(char **, const char *);

enum { LONGEST_PATH = 4096 };
enum { FORKED_WITHOUT_EXEC = 0x40 }; /* PF_FORKNOEXEC. */

/* The start of a small file, or "". */
static char *read_text(char *text, int room, const char *folder, const char *name) {
  char path[LONGEST_PATH + 64];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  int file = open(path, POSIX_CLOSE_ON_EXEC), length = 0;
  for (long more; file >= 0 && (more = read(file, text + length, room - 1 - length)) > 0;) length += more;
  if (file >= 0) close(file);
  text[length] = 0;
  return text;
}

/* Whether this process is a copy of its parent. A hook would miss a fork before we were loaded. */
static inline int is_forked(void) {
  char text[256], *fields = strrchr(read_text(text, sizeof text, "/proc/self", "stat"), ')');
  unsigned flags = 0;
  if (fields) sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return !!(flags & FORKED_WITHOUT_EXEC);
}

/* Lowers `cores` to one cgroup's quota, rounded up. No quota is "max", or -1. */
static int within_quota(int cores, const char *folder, int version) {
  char text[64];
  long long quota = 0, period = 0;
  const char *name = version == 2 ? "cpu.max" : "cpu.cfs_quota_us";
  sscanf(read_text(text, sizeof text, folder, name), "%lld %lld", &quota, &period);
  if (version == 1) sscanf(read_text(text, sizeof text, folder, "cpu.cfs_period_us"), "%lld", &period);
  return quota > 0 && period > 0 && quota / period < cores ? (quota + period - 1) / period : cores;
}

/* Lowers `cores` to the quotas of the process's cgroups, whose files lie under `root`. A cgroup is
 * also bound by those above it, and a container may see its own at the top, whatever its path. */
static int within_quotas(int cores, const char *root) {
  char text[2 * LONGEST_PATH], folder[LONGEST_PATH];
  char *rest = read_text(text, sizeof text, root, "proc/self/cgroup");
  for (char *path; (path = strsep(&rest, "\n"));) {
    strsep(&path, ":");
    char *controllers = strsep(&path, ":");
    if (!path) continue;
    int version = *controllers ? 0 : 2;
    for (char *name; !version && (name = strsep(&controllers, ","));) version = !strcmp(name, "cpu");
    for (char *end = strchr(path, 0); version && end; end = strrchr(path, '/')) {
      *end = 0;
      snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, version == 1 ? "/cpu" : "", path);
      cores = within_quota(cores, folder, version);
    }
  }
  return cores;
}

/* What Linux says of this process. roulade_runtime/threads.py finds the same for Python. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

enum { FORKED_WITHOUT_EXEC = 0x40 }; /* PF_FORKNOEXEC. */

/* The start of a small file, or "". */
static char *read_text(char *text, int room, const char *folder, const char *name) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  text[file ? fread(text, 1, room - 1, file) : 0] = 0;
  if (file) fclose(file);
  return text;
}

/* Whether this process is a copy of its parent. A hook would miss a fork before we were loaded. */
static int is_forked(void) {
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
  char text[2 * PATH_MAX], folder[PATH_MAX], *rest = read_text(text, sizeof text, root, "proc/self/cgroup");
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

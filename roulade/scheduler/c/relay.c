/* Lets a plain TVM RPC server run the worker, as a child: a crash of the server's own session
 * would end the server. Both files are uploaded to the session's folder, its working folder. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* TVM's TVMFFIAny, holding an integer. */
typedef struct {
  int32_t type, padding;
  int64_t value;
} any;
enum { INTEGER = 1 };
/* Any other result is the worker's exit code, or minus its signal. */
enum { ANSWERED = 1000, LATE };

static pid_t worker;
static int commands, answers;

static int start(void) {
  int in[2], out[2];
  if (chmod("worker", 0700) || pipe2(in, O_CLOEXEC) || pipe2(out, O_CLOEXEC)) return 0;
  worker = fork();
  if (worker == 0) {
    dup2(in[0], 0), dup2(out[1], 1);
    execl("./worker", "roulade-worker", NULL);
    _exit(127);
  }
  close(in[0]), close(out[1]);
  commands = in[1], answers = out[0];
  return worker > 0;
}

static int stop(void) {
  int status = 0;
  if (worker <= 0) return 0;
  kill(worker, SIGKILL);
  waitpid(worker, &status, 0);
  close(commands), close(answers);
  worker = 0;
  return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

static int pass_on(FILE *request, FILE *reply, int milliseconds) {
  char buffer[4096];
  for (ssize_t count; (count = fread(buffer, 1, sizeof buffer, request)) > 0;) {
    if (write(commands, buffer, count) != count) return stop();
  }
  while (poll(&(struct pollfd){answers, POLLIN}, 1, milliseconds) > 0) {
    ssize_t count = read(answers, buffer, sizeof buffer);
    if (count <= 0) return stop();
    fwrite(buffer, 1, count, reply);
    if (buffer[count - 1] == '\n') return ANSWERED;
  }
  stop();
  return LATE;
}

/* ask(milliseconds): sends the file `request` to the worker, and writes its answers to `reply`. */
int __tvm_ffi_ask(void *self, const any *arguments, int32_t count, any *result) {
  FILE *request = fopen("request", "re"), *reply = fopen("reply", "we");
  int ready = request && reply && (worker > 0 || start());
  *result = (any){INTEGER, 0, ready ? pass_on(request, reply, arguments[0].value) : 127};
  if (request) fclose(request);
  if (reply) fclose(reply);
  return 0;
}

int __tvm_ffi_stop(void *self, const any *arguments, int32_t count, any *result) {
  *result = (any){INTEGER, 0, stop()};
  return 0;
}

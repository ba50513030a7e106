"""Builds and runs C programs that use exported libraries."""

import os
import platform
import shutil
import subprocess

import numpy as np
import pytest

STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"
# Where addresses are very random, a position-independent program may land in the sanitizer's heap.
SANITIZED = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-no-pie"
# `CHECK` is `assert` that says what the library says.
PRELUDE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define CHECK(x) do if (!(x)) fprintf(stderr, "line %d: %s\n", __LINE__, #x), exit(1); while (0)
"""


def needs(*programs):
    """CI sets ROULADE_TEST_ALL, so that a missing tool fails there."""
    missing = [name for name in programs if not shutil.which(name)]
    skip = platform.machine() != "x86_64" or (missing and not os.getenv("ROULADE_TEST_ALL"))
    return pytest.mark.skipif(bool(skip), reason=f"needs {programs} on x86-64")


def run(folder, *command, **options):
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode()


def build(folder, source, *options, compiler="cc"):
    (folder / "main.c").write_text(PRELUDE + source)
    run(folder, compiler, "-O1", "-Wall", "-Werror", "main.c", *options, "-o", "main")


def call(folder, model, sizes, inputs, like, compiler="cc", launcher=()):
    """Exports a model, and makes one call from C. The results are shaped `like` these arrays."""
    model.export(folder / "net.so")
    arrays = [*inputs, *map(np.zeros_like, like)]
    (folder / "tensors").write_bytes(b"".join(x.tobytes() for x in arrays))
    arguments = "".join(f", {n}" for n in [*sizes, *(f"t[{k}]" for k in range(len(arrays)))])
    source = f"""#include "net.h"
    int main(void) {{
      size_t bytes[] = {{{", ".join(str(x.nbytes) for x in arrays)}}};
      void *t[{len(arrays)}];
      FILE *file = fopen("tensors", "r+");
      for (int k = 0; k < {len(arrays)}; k++)
        CHECK(fread(t[k] = malloc(bytes[k]), 1, bytes[k], file) == bytes[k]);
      net_t *net = net_create();
      if (net_run(net{arguments})) return fputs(net_error(net), stderr), 1;
      rewind(file);
      for (int k = 0; k < {len(arrays)}; k++) fwrite(t[k], 1, bytes[k], file), free(t[k]);
      net_destroy(net);
      return fclose(file);
    }}"""
    build(folder, source, "./net.so", compiler=compiler)
    run(folder, *launcher, "./main")
    with (folder / "tensors").open("rb") as file:
        read = [np.frombuffer(file.read(x.nbytes), x.dtype).reshape(x.shape) for x in arrays]
    return read[len(inputs) :]

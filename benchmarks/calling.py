"""The cost of a call from Python, over that of the same call from C.

    python benchmarks/calling.py MODEL.onnx ... [--check]

The models are streaming ones, such as the two of breizhn/DTLN. Their state is bound as `roulade
inspect` suggests. The target is 1.5 for DTLN.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import roulade
from roulade.checking.inputs import made_up
from roulade.frontend.onnx.pairing import likely_pairs
from roulade_runtime.header import c_sizes

# For each line that it reads, it makes so many calls from the first state. It answers with the
# seconds of one, and the first number of the last result.
CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "net.h"

static double now(void) {{
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}}

int main(void) {{
  size_t bytes[] = {{{bytes}}};
  void *t[{count}];
  FILE *file = fopen("tensors", "r");
  for (int k = 0; k < {count}; k++)
    if (fread(t[k] = malloc(bytes[k]), 1, bytes[k], file) != bytes[k]) return 1;
  net_t *net = net_create_with(&(net_options_t){{.threads = {threads}}});
  for (int calls; scanf("%d", &calls) == 1; fflush(stdout)) {{
    net_reset(net);
    double start = now();
    for (int k = 0; k < calls; k++)
      if (net_run(net, {arguments})) return 1;
    printf("%g %.9g\\n", (now() - start) / calls, *(float *)t[{count} - 1]);
  }}
}}
"""


def c_caller(model, feeds, folder):
    model.export(folder / "net.so")
    tensors = [*feeds.values(), *model.run(feeds).values()]
    (folder / "tensors").write_bytes(b"".join(x.tobytes() for x in tensors))
    sizes = [model.description["sizes"][k]["typical"] for k in c_sizes(model.description)]
    source = CALLER.format(
        bytes=", ".join(str(x.nbytes) for x in tensors),
        count=len(tensors),
        threads=model.contexts.threads,
        arguments=", ".join([*map(str, sizes), *(f"t[{k}]" for k in range(len(tensors)))]),
    )
    (folder / "main.c").write_text(source)
    subprocess.run(["cc", "-O2", "main.c", "./net.so", "-o", "main"], cwd=folder, check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen("./main", cwd=folder, **pipes)


def from_python(model, inputs, calls):
    model.reset()
    start = time.perf_counter()
    for _ in range(calls):
        result = model(*inputs)
    last = result[-1] if isinstance(result, tuple) else result
    return (time.perf_counter() - start) / calls, last.flat[0]


def from_c(caller, calls):
    print(calls, file=caller.stdin, flush=True)
    return map(float, caller.stdout.readline().split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--check", action="store_true", help="only compare the results")
    options = parser.parse_args()
    rounds, calls = (1, 3) if options.check else (21, 3000)
    for path in options.models:
        pairs = likely_pairs(onnx.load(path).graph)
        model = roulade.compile(path, state=pairs, threads=options.threads)
        feeds, times = made_up(model.description, {}), []
        with (
            tempfile.TemporaryDirectory() as folder,
            c_caller(model, feeds, Path(folder)) as caller,
        ):
            for _ in range(rounds):
                python, expected = from_python(model, list(feeds.values()), calls)
                c, result = from_c(caller, calls)
                assert np.float32(result) == expected, "C and Python differ"
                times.append((python, c, python / c))
        python, c, ratio = map(statistics.median, zip(*times, strict=True))
        figures = f"Python {python * 1e6:.1f} us, C {c * 1e6:.1f} us, ratio {ratio:.2f}"
        print(f"{path.name}: {'the results agree' if options.check else figures}")


if __name__ == "__main__":
    main()

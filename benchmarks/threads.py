"""The same kernels on OpenMP's threads and on our own: a shared library against a static one.

python benchmarks/threads.py [--threads 2] [--check]
"""

import argparse
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from calling import CALLER, from_c
from torch import nn

import roulade

MODELS = {
    "LSTM": (nn.LSTM(256, 256), (50, 1, 256)),
    "stacked GRU": (nn.GRU(128, 128, num_layers=3), (100, 1, 128)),
    "matmul": (nn.Linear(512, 512), (16, 512)),
    "convolution": (nn.Conv2d(128, 128, 3, padding=1), (1, 128, 28, 28)),
}


def first_result(layer):
    return layer if isinstance(layer, nn.Linear | nn.Conv2d) else lambda x: layer(x)[0]


def c_caller(model, x, folder, static):
    library, threads = "./net.a" if static else "./net.so", model.description["threads"]
    model.export(folder / library, static=static)
    tensors = x.numpy(), model(x.numpy())
    (folder / "tensors").write_bytes(b"".join(t.tobytes() for t in tensors))
    sizes = ", ".join(str(t.nbytes) for t in tensors)
    source = CALLER.format(bytes=sizes, count=2, threads=threads, arguments="t[0], t[1]")
    (folder / "main.c").write_text(source)
    command = "cc", "-O2", "main.c", library, "-lm", "-lpthread", "-o", "main"
    subprocess.run(command, cwd=folder, check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen("./main", cwd=folder, **pipes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--check", action="store_true", help="only compare the results")
    options = parser.parse_args()
    rounds, calls = (1, 3) if options.check else (15, 500)
    for name, (layer, shape) in MODELS.items():
        x, times = torch.randn(shape), []
        model = roulade.compile(first_result(layer.eval()), (x,), threads=options.threads)
        with ExitStack() as stack:
            folders = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
            callers = [
                stack.enter_context(c_caller(model, x, f, k > 0)) for k, f in enumerate(folders)
            ]
            for _ in range(rounds):
                (openmp, expected), (own, result) = (from_c(caller, calls) for caller in callers)
                assert result == expected, "the libraries differ"
                times.append((openmp, own, own / openmp))
        openmp, own, ratio = map(statistics.median, zip(*times, strict=True))
        figures = f"OpenMP {openmp * 1e6:.1f} us, our own {own * 1e6:.1f} us, ratio {ratio:.2f}"
        print(f"{name}: {'the results agree' if options.check else figures}")


if __name__ == "__main__":
    main()

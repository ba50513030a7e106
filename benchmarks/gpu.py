"""Roulade on a GPU, tuned and untuned, against PyTorch's cuDNN. Tensors stay on the device."""

import argparse
import statistics
import tempfile
import time

import torch
from results import milliseconds, show
from workloads import RECURRENT, WORKLOADS, workload

import roulade


def first(result):
    return result[0] if isinstance(result, tuple) else result


def measure(name, options):
    (model, x), device = workload(name), "cuda" if options.target == "cuda" else "cpu"
    expected, engines = first(model(x)), {}
    with tempfile.TemporaryDirectory() as cache:
        builds = {"untuned": None}
        if options.seconds:
            builds["tuned"] = roulade.Tuning(seconds=options.seconds)
        for label, tune in builds.items():
            engines[label] = roulade.compile(
                model, (x,), target=options.target, tune=tune, cache_dir=cache
            )
    engines["PyTorch"], x = model.to(device), x.to(device)
    times = {label: [] for label in engines}
    for label, engine in engines.items():
        error = (first(engine(x)).cpu() - expected).abs().max().item()
        assert error <= 1e-3, f"{name} is off by {error} on {label}"
    for _ in range(options.rounds):  # In turns, so that a change of clock speed meets them all.
        for label, engine in engines.items():
            start = time.perf_counter()
            engine(x)
            if device == "cuda":
                torch.cuda.synchronize()
            times[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(rounds) for label, rounds in times.items()}
    cells = {label: milliseconds(seconds) for label, seconds in medians.items()}
    ratios = {f"{k} vs PyTorch": f"{medians['PyTorch'] / medians[k]:.2f}x" for k in builds}
    return {"workload": name} | cells | ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(RECURRENT), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=60, help="of tuning each; 0 for none")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument(
        "--target", default="cuda", choices=("cuda", "opencl"), help="opencl meets PyTorch's CPU"
    )
    options = parser.parse_args()
    if options.target == "cuda" and not torch.cuda.is_available():
        raise SystemExit("this needs a GPU, and a build of PyTorch for CUDA")
    # Both sides compute in float32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    where = torch.cuda.get_device_name() if options.target == "cuda" else "OpenCL"
    show(f"Milliseconds on {where}.", [measure(name, options) for name in options.workloads])


if __name__ == "__main__":
    main()

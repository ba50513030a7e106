"""Roulade, tuned and untuned, against other engines."""

import argparse
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from engines import first_output, side_by_side
from workloads import RECURRENT, WORKLOADS, workload

import roulade

PEERS = ["eager", "onnxruntime", "openvino"]
TOLERANCE = 1e-4


def prepare(name, folder, options):
    """Writes what each engine loads, and returns the engines."""
    model, x = workload(name)
    np.save(folder / "input.npy", x.numpy())
    np.save(folder / "expected.npy", first_output(model(x)))
    engines = {p: (p, name if p == "eager" else folder / "model.onnx") for p in options.peers}
    if set(options.peers) - {"eager"}:
        # The older exporter is the one that keeps a recurrent layer as one ONNX node.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), folder / "model.onnx", dynamo=False, opset_version=17)
    budgets = {"untuned": None}
    if options.seconds:
        budgets["tuned"] = roulade.Tuning(seconds=options.seconds)
    for label, tune in budgets.items():
        engines[label] = "roulade", folder / f"{label}.so"
        roulade.compile(model, (x,), tune=tune, cache_dir=folder).export(engines[label][1])
    return engines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(RECURRENT), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=60, help="of tuning each; 0 for none")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    ours = ["untuned", "tuned"] if options.seconds else ["untuned"]
    pairs = [(label, against) for label in ours for against in ("eager", "best peer")]
    pairs = [pair for pair in pairs if pair[1] != "eager" or "eager" in options.peers]
    heads = ["workload", *options.peers, *ours, *(f"{a} vs {b}" for a, b in pairs)]
    print("Milliseconds: the median of the rounds, and half their range.\n")
    print("|", " | ".join(heads), "|\n" + "| --- " * len(heads) + "|", flush=True)
    ratios = []
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            times, errors = side_by_side(
                folder, prepare(name, Path(folder), options), options.rounds
            )
        assert all(error <= TOLERANCE for error in errors.values()), f"{name} is wrong: {errors}"
        median = {label: statistics.median(rounds) for label, rounds in times.items()}
        cells = [
            f"{median[label] * 1e3:.3g} ±{(max(rounds) - min(rounds)) / 2 / median[label]:.0%}"
            for label, rounds in times.items()
        ]
        median["best peer"] = min(median[peer] for peer in options.peers)
        ratios.append([median[against] / median[label] for label, against in pairs])
        print("|", " | ".join([name, *cells, *(f"{r:.2f}x" for r in ratios[-1])]), "|", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
    print("| geometric mean |" + " |" * len(times), " | ".join(means), "|")


if __name__ == "__main__":
    main()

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
# The largest error that an engine may have. Peers in int8 are only shown.
TOLERANCES = {"float16": 1e-3, "int8": 2e-2, "onnxruntime int8": np.inf}


def prepare(name, folder, options):
    """Writes what each engine loads. Returns the engines, and the tuner's estimate if any."""
    (model, x), onnx_file = workload(name), folder / "model.onnx"
    np.save(folder / "input.npy", x.numpy())
    np.save(folder / "expected.npy", first_output(model(x)))
    # The older exporter is the one that keeps a recurrent layer as one ONNX node.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), onnx_file, dynamo=False, opset_version=17)
    engines = {peer: (peer, name if peer == "eager" else onnx_file) for peer in PEERS}
    builds = {"untuned": {}}
    if options.weights:
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(onnx_file, folder / "int8.onnx")
        engines["onnxruntime int8"] = "onnxruntime", folder / "int8.onnx"
        builds |= {storage: {"weights": storage} for storage in ("float16", "int8")}
    if options.seconds:
        builds["tuned"] = {"tune": roulade.Tuning(seconds=options.seconds)}
    for label, settings in builds.items():
        engines[label] = "roulade", folder / f"{label}.so"
        compiled = roulade.compile(model, (x,), cache_dir=folder, **settings)
        compiled.export(engines[label][1])
    return engines, compiled.report.estimated_latency


def measure(name, options):
    """A row of the table: its cells of text, and its ratios."""
    with tempfile.TemporaryDirectory() as folder:
        engines, estimate = prepare(name, Path(folder), options)
        times, errors = side_by_side(folder, engines, options.rounds)
    cells, median = {"workload": name}, {k: statistics.median(v) for k, v in times.items()}
    for label, rounds in times.items():
        assert errors[label] <= TOLERANCES.get(label, 1e-4), f"{name} is wrong: {errors}"
        spread = (max(rounds) - min(rounds)) / 2 / median[label]
        error = f", error {errors[label]:.0e}" if label in TOLERANCES else ""
        cells[label] = f"{median[label] * 1e3:.3g} ±{spread:.0%}{error}"
    ours = [label for label, engine in engines.items() if engine[0] == "roulade"]
    best = min(median[peer] for peer in PEERS)
    ratios = {f"{ours[-1]} vs eager": median["eager"] / median[ours[-1]]}
    ratios |= {f"{label} vs best": best / median[label] for label in ours}
    if estimate:
        cells["estimate"] = f"{estimate * 1e3:.3g}"
    return cells, ratios


def show(cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(RECURRENT), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=60, help="of tuning each; 0 for none")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--weights", action="store_true", help="add float16 and int8 weights")
    options, rows = parser.parse_args(), []
    for name in options.workloads:
        cells, ratios = measure(name, options)
        if not rows:
            print("Milliseconds: the median of the rounds, and half their range.\n")
            show([*cells, *ratios])
            show(["---"] * (len(cells) + len(ratios)))
        rows.append(ratios.values())
        show([*cells.values(), *(f"{ratio:.2f}x" for ratio in rows[-1])])
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows, strict=True))
    show(["geometric mean", *[""] * (len(cells) - 1), *means])


if __name__ == "__main__":
    main()

"""This checkout against another, such as the last release: untuned, side by side.

    git worktree add ../release a2040fa && python benchmarks/release.py ../release

Each version builds its own libraries, and calls them with its own runtime.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import results
import torch
from engines import side_by_side, write_case
from workloads import WORKLOADS, silero_vad, workload

HERE = Path(__file__).parents[1]
JOBS = [*WORKLOADS, "silero-vad", "cache-row", "growing-cache"]


class Cache(torch.nn.Module):
    """Writes one row of 16,384, and reads another."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(16384, 512))

    def forward(self, row, place):
        self.rows.index_copy_(0, place, row)
        return self.rows[place - 1] + row


# Appends 512 times to a carried tensor of [batch, heads, time, width], and reads its end.
APPENDING = """
<ir_version: 8, opset_import: ["": 17]>
appending (float[1, 8, 1, 64] x) => (float[1, 8, N, 64] y)
<int64 trips = {512}, int64[1] last = {-1}> {
    y = Loop(trips, "", x) <body = step (int64 t, bool on, float[1, 8, ?, 64] keys)
    => (bool more, float[1, 8, ?, 64] longer) {
        more = Identity(on)
        end = Gather<axis = 2>(keys, last)
        mixed = Add(end, x)
        row = Tanh(mixed)
        longer = Concat<axis = 2>(keys, row)
    }>
}
"""


def prepared(name, folder):
    """The model, its inputs, the options of `compile`, and a function that gives its result."""
    torch.manual_seed(0)
    if name == "silero-vad":
        path, rate = silero_vad(folder), {"sr": np.array(16000)}
        feeds = {"input": torch.randn(1, 576) / 10, "state": torch.randn(2, 1, 128) / 10}
        feeds = {key: x.numpy() for key, x in feeds.items()}
        options = {"shapes": {key: x.shape for key, x in feeds.items()}, "constants": rate}
        run = onnxruntime.InferenceSession(path).run
        return path, list(feeds.values()), options, lambda: run(None, feeds | rate)
    if name == "growing-cache":
        model, x = onnx.parser.parse_model(APPENDING), torch.randn(1, 8, 1, 64).numpy()
        run = onnxruntime.InferenceSession(model.SerializeToString()).run
        return model, [x], {}, lambda: run(None, {"x": x})
    if name == "cache-row":
        model, inputs = Cache(), (torch.randn(1, 512), torch.tensor([9]))
    elif ":" in name:
        script, _, own = name.partition(":")
        model, inputs = importlib.import_module(script).case(own)
    else:
        model, *inputs = workload(name)
    return model, inputs, {"args": tuple(inputs)}, lambda: model(*inputs)


def build(folder, label, names):
    """Runs in a process that imports the version to be built with."""
    import roulade

    for name in names:
        model, inputs, options, expected = prepared(name, folder)
        roulade.compile(model, **options).export(folder / f"{name}-{label}.so")
        if not (folder / f"{name}.npz").exists():
            write_case(folder / f"{name}.npz", inputs, expected())


def compare(folder, name, checkouts, rounds):
    case = folder / f"{name}.npz"
    engines = {
        label: (case, checkout.resolve(), folder / f"{name}-{label}.so")
        for label, checkout in checkouts.items()
    }
    found = side_by_side(engines, rounds)
    assert all(engine["error"] <= 1e-4 for engine in found.values()), "wrong results"
    times = {label: engine["times"] for label, engine in found.items()}
    ratios = sorted(old / new for old, new in zip(*times.values(), strict=True))
    row = {label: results.milliseconds(statistics.median(x)) for label, x in times.items()}
    quarter = len(ratios) // 4
    spread = f"{ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f}"
    return {
        "Workload": name,
        **row,
        "Ratio": f"{statistics.median(ratios):.2f}x",
        "Quartiles": spread,
        "Peak MB": " and ".join(f"{engine['memory'] / 1e6:.0f}" for engine in found.values()),
    }


def main(jobs=JOBS):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("jobs", nargs="*", default=jobs, help=" ".join(jobs))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--keep", type=Path, help="a folder whose libraries are not built again")
    parser.add_argument("--build", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.build:
        return build(options.keep, options.build, options.jobs)
    checkouts = {"other": options.checkout, "this": HERE}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        for label, checkout in checkouts.items():
            if names := [x for x in options.jobs if not (folder / f"{x}-{label}.so").exists()]:
                command = [sys.executable, __file__, checkout, *names, "--keep", folder]
                settings = {"PYTHONPATH": str(checkout), "ROULADE_CACHE": scratch}
                subprocess.run([*command, "--build", label], env=os.environ | settings, check=True)
        rows = [
            compare(folder, x, checkouts, options.rounds) for x in options.jobs if options.rounds
        ]
    results.show("Milliseconds, and the other's time over this one's", rows)
    if rows:
        mean = statistics.geometric_mean(float(row["Ratio"][:-1]) for row in rows)
        print(f"\nGeometric mean: {mean:.2f}x")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main()

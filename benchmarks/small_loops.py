"""Small recurrent layers, which gain by running side by side, against another version of Roulade.

    git worktree add ../release a2040fa && python benchmarks/small_loops.py ../release

Both are tuned for the same time. Each ratio is against the faster of the other one's two builds.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import results
import torch
from engines import ratio, side_by_side, write_case
from torch import nn

HERE = Path(__file__).parents[1]

# Name: how to make the model, and its input's time, batch and features.
SMALL = {
    "bilstm-128": (lambda: nn.LSTM(64, 128, bidirectional=True), (400, 1, 64)),
    "gru-96x2": (lambda: nn.GRU(96, 96, 2), (500, 1, 96)),
    "lstm-40x2": (lambda: nn.LSTM(40, 40, 2), (2000, 1, 40)),
}
OTHERS = {
    "bigru-64x2": (lambda: nn.GRU(40, 64, 2, bidirectional=True), (300, 1, 40)),
    "lstm-64x3": (lambda: nn.LSTM(64, 64, 3), (500, 1, 64)),
    "gru-160x2": (lambda: nn.GRU(160, 160, 2), (300, 1, 160)),
    "bilstm-192": (lambda: nn.LSTM(64, 192, bidirectional=True), (200, 1, 64)),
    "lstm-48x2-batch-8": (lambda: nn.LSTM(48, 48, 2), (300, 8, 48)),
}


def case(name):
    make, shape = (SMALL | OTHERS)[name]
    torch.manual_seed(0)
    return make().eval().requires_grad_(False), (torch.randn(shape),)


def build(folder, version, names, seconds):
    """Runs in a process that imports the version to be built with."""
    import roulade

    logging.getLogger("roulade").setLevel(logging.WARNING)
    for name, kind in product(names, kinds(seconds)):
        model, args = case(name)
        tuning = roulade.Tuning(seconds=seconds) if kind == "tuned" else None
        compiled = roulade.compile(model, args, tune=tuning, cache_dir=folder / version / name)
        compiled.export(folder / f"{name}-{version}-{kind}.so")
        write_case(folder / f"{name}.npz", args, model(*args))
        for group in getattr(compiled.report, "groups", ()):
            print(f"{name}, {kind}: {group.schedule}")


def kinds(seconds):
    return ["untuned", "tuned"] if seconds else ["untuned"]


def compare(folder, name, checkouts, seconds, rounds):
    """The cells of a row, and the ratios in it."""
    expected = folder / f"{name}.npz"
    engines = {
        f"{version} {kind}": (expected, checkout, folder / f"{name}-{version}-{kind}.so")
        for (version, checkout), kind in product(checkouts.items(), kinds(seconds))
    }
    found = side_by_side(engines, rounds)
    assert all(engine["error"] <= 1e-4 for engine in found.values()), f"wrong results: {found}"
    times = {label: statistics.median(engine["times"]) for label, engine in found.items()}
    other = found[min((f"other {kind}" for kind in kinds(seconds)), key=times.get)]
    ratios = {f"{kind} ratio": ratio(other, found[f"this {kind}"]) for kind in kinds(seconds)}
    return {"Workload": name} | {k: results.milliseconds(x) for k, x in times.items()}, ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*", default=list(SMALL), help=" ".join(SMALL | OTHERS))
    parser.add_argument("--seconds", type=float, default=60, help="of tuning for each; 0 for none")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--build", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names, seconds = options.names, options.seconds
    if options.build:
        return build(Path(options.build[0]), options.build[1], names, seconds)
    checkouts = {"other": options.checkout.resolve(), "this": HERE.resolve()}
    with tempfile.TemporaryDirectory() as folder:
        for version, checkout in checkouts.items():
            command = [sys.executable, __file__, checkout, *names, f"--seconds={seconds}"]
            environment = os.environ | {"PYTHONPATH": str(checkout)}
            subprocess.run([*command, "--build", folder, version], env=environment, check=True)
        rows = [compare(Path(folder), x, checkouts, seconds, options.rounds) for x in names]
    means = {head: statistics.geometric_mean(x[head] for _, x in rows) for head in rows[0][1]}
    rows.append(({"Workload": "geometric mean"}, means))
    table = [cells | {head: f"{x:.2f}x" for head, x in ratios.items()} for cells, ratios in rows]
    results.show("Milliseconds, and the other's time over this one's", table)


if __name__ == "__main__":
    main()

"""Single operators against PyTorch: the ten kinds that Ansor was judged on (OSDI 2020, 7.1)."""

import argparse
import importlib
import logging
import statistics
import tempfile
from functools import partial
from pathlib import Path

import results
import torch
from engines import ratio, side_by_side, write_case
from torch.nn import functional as F


def capsule(x, w):
    """A convolution of stride 2 over a grid of 4x4 matrices."""
    return torch.einsum("nhwcabij,ijcobd->nhwoad", x.unfold(1, 3, 2).unfold(2, 3, 2), w)


def layer(function, x, weight, **options):
    """A kind is a function, the shapes of its arguments, and that of a weight if it has one."""
    return partial(function, **options), [x], weight


KINDS = {
    "conv1d": layer(F.conv1d, (1, 64, 2000), (128, 64, 5), stride=2, padding=2),
    "conv2d": layer(F.conv2d, (1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    "conv3d": layer(F.conv3d, (1, 16, 8, 28, 28), (32, 16, 3, 3, 3), padding=1),
    "matmul": (torch.bmm, [(12, 197, 64), (12, 64, 197)], None),
    "grouped": layer(F.conv2d, (1, 128, 28, 28), (128, 4, 3, 3), padding=1, groups=32),
    "dilated": layer(F.conv1d, (1, 16, 8000), (16, 16, 3), dilation=64),
    "depthwise": layer(F.conv2d, (1, 144, 56, 56), (144, 1, 5, 5), padding=2, groups=144),
    "transposed": layer(F.conv_transpose1d, (1, 256, 200), (256, 128, 16), stride=8, padding=4),
    "capsule": layer(capsule, (1, 15, 15, 16, 4, 4), (3, 3, 16, 16, 4, 4)),
    "norm": (torch.linalg.matrix_norm, [(1, 1024, 1024)], None),
}
# The same kinds at other sizes, and their neighbours, so that no default fits one case alone.
OTHERS = {
    "conv1d-wide": layer(F.conv1d, (2, 256, 333), (256, 256, 3), padding=1),
    "matmul-small": (torch.bmm, [(64, 50, 32), (64, 32, 50)], None),
    "grouped-8": layer(F.conv2d, (1, 256, 14, 14), (256, 32, 3, 3), padding=1, groups=8),
    "depthwise-strided": layer(
        F.conv2d, (1, 96, 112, 112), (96, 1, 3, 3), stride=2, padding=1, groups=96
    ),
    "depthwise-1d": layer(F.conv1d, (1, 256, 500), (256, 1, 31), padding=15, groups=256),
    "transposed-2d": layer(
        F.conv_transpose2d, (1, 64, 32, 32), (64, 32, 4, 4), stride=2, padding=1
    ),
    "max-pool": (partial(F.max_pool2d, kernel_size=3, stride=2), [(1, 64, 112, 112)], None),
    "column-sums": (partial(torch.sum, dim=0), [(4096, 300)], None),
}


def case(name):
    """A function and its arguments, the same in every process."""
    function, shapes, weight = (KINDS | OTHERS)[name]
    torch.manual_seed(0)
    weights = [torch.randn(weight) / 20] if weight else []
    return lambda *args: function(*args, *weights), tuple(map(torch.randn, shapes))


def against_pytorch(module, name, seconds, rounds):
    """The cells of a row, and the ratios in it. `module` has a function `case`, as this one has."""
    import roulade

    function, args = importlib.import_module(module).case(name)
    budgets = {"Untuned": None} | ({"Tuned": roulade.Tuning(seconds=seconds)} if seconds else {})
    with tempfile.TemporaryDirectory() as folder:
        expected = write_case(Path(folder, "case.npz"), args, function(*args))
        engines = {"PyTorch": (expected, "eager", f"{module}:{name}")}
        for label, budget in budgets.items():
            compiled = roulade.compile(function, args, tune=budget, cache_dir=folder)
            compiled.export(library := Path(folder, f"{label}.so"))
            engines[label] = expected, "roulade", library
        found = side_by_side(engines, rounds)
    assert all(engine["error"] <= 1e-4 for engine in found.values()), f"wrong results: {found}"
    ratios = {label: ratio(found["PyTorch"], found[label]) for label in budgets}
    cells = {k: results.milliseconds(statistics.median(x["times"])) for k, x in found.items()}
    cells |= {f"{label} ratio": f"{value:.2f}x" for label, value in ratios.items()}
    if searches := sorted({task.search for task in compiled.report.tasks if task.search}):
        cells["Found by"] = ", ".join(searches)
    return {"Operator": name} | cells, ratios


def table(module, names, seconds, rounds):
    rows, ratios = zip(*(against_pytorch(module, x, seconds, rounds) for x in names), strict=True)
    mean = {f"{k} ratio": statistics.geometric_mean(x[k] for x in ratios) for k in ratios[0]}
    last = {"Operator": "geometric mean"} | {head: f"{x:.2f}x" for head, x in mean.items()}
    results.show("Milliseconds, and PyTorch's time over ours", [*rows, last])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(KINDS | OTHERS))
    parser.add_argument("--others", action="store_true", help="other sizes of the same kinds")
    parser.add_argument("--seconds", type=float, default=45, help="of tuning for each; 0 for none")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.getLogger("roulade").setLevel(logging.WARNING)
    names = options.names or (OTHERS if options.others else KINDS)
    table("operators", names, options.seconds, options.rounds)


if __name__ == "__main__":
    main()

"""Reductions that are no matmul and have twice its arithmetic, against a matmul of their extents.

They are bare tensor expressions, with no schedule. Each should end within 3 times the matmul, which
is the faster of Roulade's untuned one and PyTorch's.
"""

import argparse
import logging
import tempfile
from functools import partial

import numpy as np
import results
import torch
from results import milliseconds
from scheduler import in_turns
from tvm import te

import roulade

# The term and the reduction: as tensor expressions, and for NumPy.
REDUCTIONS = {
    "L1 distance": (lambda a, b: te.abs(a - b), te.sum, lambda a, b: abs(a - b).sum(-1)),
    "Squared distance": (
        lambda a, b: (a - b) * (a - b),
        te.sum,
        lambda a, b: ((a - b) ** 2).sum(-1),
    ),
    "Max-plus": (lambda a, b: a + b, te.max, lambda a, b: (a + b).max(-1)),
}


def pairwise(term, reduce, m, k, n):
    a, b = te.placeholder((m, k), name="a"), te.placeholder((n, k), name="b")
    axis = te.reduce_axis((0, k))
    result = te.compute((m, n), lambda i, j: reduce(term(a[i, axis], b[j, axis]), axis))
    return roulade.from_te([a, b], result)


def row(name, extents, seconds):
    (m, k, n), (term, reduce, reference) = extents, REDUCTIONS[name]
    a, b = torch.randn(m, k).numpy(), torch.randn(n, k).numpy()
    with tempfile.TemporaryDirectory() as cache:
        build = partial(roulade.compile, cache_dir=cache)
        ours = {"Untuned": build(pairwise(term, reduce, *extents))}
        ours["Tuned"] = build(
            pairwise(term, reduce, *extents), tune=roulade.Tuning(seconds=seconds)
        )
        matmul = build(pairwise(lambda a, b: a * b, te.sum, *extents))
    expected = np.array([reference(x, b) for x in a])
    for compiled in ours.values():
        np.testing.assert_allclose(compiled(a, b), expected, rtol=1e-4, atol=1e-4)
    engines = {key: lambda x, f=f: f(*x) for key, f in (ours | {"matmul": matmul}).items()}
    times = in_turns(engines, (a, b), 1)
    times |= in_turns({"torch": lambda x: x[0] @ x[1].T}, tuple(map(torch.from_numpy, (a, b))), 0.3)
    yardstick = min(np.median(times[key]) for key in ("matmul", "torch"))
    task = max(ours["Tuned"].report.tasks, key=lambda task: task.flops)
    cells = {"Work": f"{name}, {m}x{k}x{n}", "Matmul": milliseconds(yardstick)}
    for key in ours:
        own = np.median(times[key])
        cells[key] = f"{milliseconds(own)} ({own / yardstick:.2f}x)"
    return cells | {"Trials": str(task.trials), "Found by": task.search or "-"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of tuning for each")
    parser.add_argument("--extents", type=int, nargs=3, default=(512, 256, 512), help="m, k and n")
    options = parser.parse_args()
    logging.getLogger("roulade").setLevel(logging.WARNING)
    torch.manual_seed(0)
    rows = [row(name, options.extents, options.seconds) for name in REDUCTIONS]
    results.show("Milliseconds, and times the matmul's.", rows)


if __name__ == "__main__":
    main()

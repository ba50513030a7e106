"""Sparse weights against dense PyTorch, its CSR and SciPy, and a pruned LSTM against itself."""

import argparse
import logging
import warnings

import numpy as np
import results
import scipy.sparse
import torch
from builds import Lowered
from results import milliseconds
from scheduler import in_turns
from torch import nn
from torch.nn.utils import prune

from roulade import Tuning

SIDE = 986


def builds(model, x, seconds):
    lowered = Lowered(model, x)
    tuned = {"tuned": lowered.tune(Tuning(seconds=seconds))[0]} if seconds else {}
    return {"untuned": lowered.build(lowered.defaults())} | tuned


def row(name, engines, x):
    """The first engine is the yardstick."""
    times = in_turns(engines, x, 4)
    yardstick = next(iter(times.values()))
    return {"Work": name} | {
        engine: f"{milliseconds(np.median(own))} ({np.median(yardstick / own):.2f}x)"
        for engine, own in times.items()
    }


def product(density, seconds, left):
    x, weight = torch.randn(SIDE, SIDE), torch.randn(SIDE, SIDE) / SIDE**0.5
    weight *= torch.rand(SIDE, SIDE) < density
    csr, matrix = weight.to_sparse_csr(), scipy.sparse.csr_array(weight.numpy())

    def times(w):
        return (lambda x: w @ x) if left else (lambda x: nn.functional.linear(x, w))

    engines = {"dense PyTorch": times(weight), "PyTorch's CSR": times(csr)}
    engines["SciPy"] = lambda x: matrix @ (x.numpy() if left else x.numpy().T)
    ours = builds(times(csr), x, seconds)
    for compiled in ours.values():
        torch.testing.assert_close(compiled(x), times(weight)(x), atol=1e-4, rtol=1e-4)
    return row(f"{'W @ x' if left else 'x @ W.T'}, density {density}", engines | ours, x)


def lstm(seconds):
    model, x = nn.LSTM(240, 1024).eval().requires_grad_(False), torch.randn(316, 1, 240)
    dense = builds(model, x, 0)["untuned"]
    for name in "weight_ih_l0", "weight_hh_l0":
        prune.l1_unstructured(model, name, 0.9)
    ours = builds(model, x, seconds)
    for compiled in ours.values():
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
    return row("LSTM of 1,024, pruned by 90%", {"dense Roulade": dense} | ours, x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45, help="of tuning for each; 0 for none")
    parser.add_argument("--left", action="store_true", help="puts the weight on the left")
    options = parser.parse_args()
    logging.getLogger("roulade").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "Sparse")
    torch.manual_seed(0)
    rows = [product(density, options.seconds, options.left) for density in (0.8, 0.2, 0.03)]
    results.show("Milliseconds, and dense PyTorch's time over each.", rows)
    results.show("The same against its dense self.", [lstm(options.seconds)])


if __name__ == "__main__":
    main()

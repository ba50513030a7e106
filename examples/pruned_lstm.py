"""Prunes nine in ten of an LSTM's weights, and times it beside its dense self."""

import timeit

import torch
from torch.nn.utils import prune

import roulade


def main(width: int = 1024) -> None:
    model, x = torch.nn.LSTM(width, width).eval(), torch.randn(100, 1, width)
    dense = roulade.compile(model, (x,))

    for name in "weight_ih_l0", "weight_hh_l0":
        prune.l1_unstructured(model, name, amount=0.9)
    sparse = roulade.compile(model, (x,))  # The zeros are found unasked.
    print(sparse.report)

    with torch.no_grad():
        torch.testing.assert_close(sparse(x), model(x), atol=1e-4, rtol=1e-4)
    before, after = (min(timeit.repeat(lambda f=f: f(x), number=1)) for f in (dense, sparse))
    print(f"dense {before * 1e3:.2f} ms, pruned {after * 1e3:.2f} ms")


if __name__ == "__main__":
    main()

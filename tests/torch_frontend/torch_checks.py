"""Compares compiled models with eager PyTorch."""

import pytest
import torch
from torch.utils import _pytree as pytree

import roulade

both_executors = pytest.mark.parametrize("executor", ["graph", "vm"])


def assert_same(got, want, tolerance=1e-4, label="result"):
    """The nesting, shapes, dtypes and values agree, and a NaN is matched by a NaN."""
    got_leaves, want_leaves = pytree.tree_leaves(got), pytree.tree_leaves_with_path(want)
    assert len(got_leaves) == len(want_leaves), label
    for mine, (path, theirs) in zip(got_leaves, want_leaves, strict=True):
        inexact = isinstance(theirs, torch.Tensor) and theirs.is_floating_point()
        torch.testing.assert_close(
            mine,
            theirs,
            rtol=tolerance * inexact,
            atol=tolerance * inexact,
            equal_nan=True,
            msg=lambda text, path=path: f"{label}{pytree.keystr(path)}: {text}",
        )


def check(model, *args, tolerance=1e-4, also=(), **options):
    """Compiles for `args`, and compares on them and on each tuple of arguments in `also`."""
    compiled = roulade.compile(model, args, **options)
    for call in (args, *also):
        with torch.no_grad():
            assert_same(compiled(*call), model(*call), tolerance)
    return compiled


def check_table(table, *args, **options):
    """Compiles a dict of functions as one model, since each compile has a fixed cost."""
    return check(lambda *xs: {name: f(*xs) for name, f in table.items()}, *args, **options)


def randn(*shape, dtype=torch.float32):
    seed = sum((k + 1) * extent for k, extent in enumerate(shape))
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs).eval()


class Net(torch.nn.Module):
    """A module made of a function `step(self, *args)`, its buffers, and its other attributes."""

    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.step(self, *args)

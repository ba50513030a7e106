"""Feeds a streamed model in random chunks, and compares it with the offline one."""

import numpy as np
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import roulade


def streamed(model, x, axis, *others, **options):
    """The first argument arrives along `axis`."""
    stream = ({axis: Dim("T")}, *[None] * len(others))
    return roulade.compile(model, (x, *others), stream=stream, **{"check": False} | options)


def random_chunks(length, rng):
    counts = []
    while (left := length - sum(counts)) > 0:
        counts.append(min(left, int(rng.choice([0, 1, 1, 2, 3, 8, length // 3]))))
    return counts


def joined(compiled, calls):
    """A result that has no time axis is the last call's."""
    axes, columns = compiled.report.time_axes, zip(*map(tree_leaves, calls), strict=True)
    return [
        torch.cat(list(map(torch.as_tensor, parts)), axes[name]) if name in axes else parts[-1]
        for name, parts in zip(compiled.output_names, columns, strict=True)
    ]


def assert_streams(compiled, model, x, axis, *others, seed=0):
    chunks = x.split(random_chunks(x.shape[axis], np.random.default_rng(seed)), axis)
    calls = [compiled(chunk, *others) for chunk in chunks]
    with torch.no_grad():
        expected = tree_leaves(model(x, *others))
    got = joined(compiled, [*calls, compiled.flush()])
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-4)


def assert_streams_at(lengths, compiled, model, shape, axis, *others):
    for n in lengths:
        x = torch.randn(*shape[:axis], n, *shape[axis + 1 :])
        assert_streams(compiled, model, x, axis, *others, seed=n)

"""Sorting, selecting, searching and `nonzero`."""

import math

import pytest
import torch
from torch.export import Dim
from torch_checks import check, check_table, randn

import roulade

LENGTH = ({1: Dim("n")},)


def awkward(length):
    """Rows with ties, NaN, both zeros and infinities, in order and against it."""
    x = randn(5, length)
    x[1], x[2], x[3] = (x[1] * 2).round(), x[2].sort()[0], x[3].sort(descending=True)[0].round()
    x[4, ::7], x[4, 1::7], x[4, 2::7], x[4, 3::7] = math.nan, -0.0, 0.0, -math.inf
    return x


def nearly_all_nan(length):
    """The least are infinities and NaN, which lie in different blocks."""
    x = torch.full((5, length), math.nan)
    x[1, -1], x[2, length // 2], x[3, -3:], x[4] = math.inf, -math.nan, math.inf, -math.inf
    return x


KEYS = {
    "float32": lambda x: x,
    "last bits of float64": lambda x: x.sign().double() + x.double().mul(9).round() * 2**-50,
    "bytes": lambda x: x.nan_to_num(9, 9, 0).mul(90).clamp(0, 255).byte(),
    "small integers": lambda x: x.nan_to_num(0, 0, 0).mul(40).long(),
    "wide integers": lambda x: x.nan_to_num(0, 0, 0).long() * 2**60 + x.gt(0.5),
}


def test_sorting_is_stable_at_any_length():
    table = {
        f"{name} {down}": lambda x, key=key, down=down: key(x).argsort(stable=True, descending=down)
        for name, key in KEYS.items()
        for down in (False, True)
    }
    also = [(awkward(n),) for n in (1, 2, 13, 3000)]
    check(lambda x: [f(x) for f in table.values()], awkward(50), also=also, dynamic_shapes=LENGTH)


@pytest.mark.parametrize("lengths", [(2000,), (300, 5, 64, 65, 4001)])
def test_top_k_is_the_start_of_a_stable_sort(lengths):
    def model(x):
        return [key(x).topk(5, largest=up)[1] for key in KEYS.values() for up in (False, True)]

    shapes = ({1: Dim("n", min=5)},) if len(lengths) > 1 else None
    compiled = roulade.compile(model, (awkward(lengths[0]),), dynamic_shapes=shapes, check=False)
    assert any("argselect" in task.name for task in compiled.report.tasks)
    for x in (make(n) for n in lengths for make in (awkward, nearly_all_nan)):
        keys = [(key(x), up) for key in KEYS.values() for up in (False, True)]
        for got, (key, up) in zip(compiled(x), keys, strict=True):
            assert got.equal(key.argsort(stable=True, descending=up)[:, :5])


@pytest.mark.parametrize("lengths", [(37,), (37, 1, 2, 64, 1000)])
def test_binary_search(lengths):
    def model(x):
        edges = x.sort()[0]
        return (
            *(torch.searchsorted(edges, x, right=right) for right in (False, True)),
            torch.bucketize(x, edges[1], out_int32=True),
            torch.searchsorted(edges[0], 0.25),
        )

    first, *also = ((awkward(n),) for n in lengths)
    check(model, *first, also=also, dynamic_shapes=LENGTH if also else None)


def test_nonzero_of_few_and_of_many():
    table = {f"{low}": lambda x, low=low: (x > low).nonzero() for low in (-9, 0, 2.5, math.inf)}
    check_table(table, awkward(700))
    also = [(awkward(n),) for n in (1, 7, 32, 999)]
    check(lambda x: [f(x) for f in table.values()], awkward(9), also=also, dynamic_shapes=LENGTH)


def test_threads_share_a_scatter_only_where_their_rows_lie_apart():
    def model(x, places, y):
        return x.scatter_add(0, places, y), x.scatter(0, places, y)

    x, y = torch.zeros(9000), torch.arange(60_001.0) % 7
    shapes = None, {0: (n := Dim("n"))}, {0: n}
    rising = torch.arange(60_001) // 7
    compiled = roulade.compile(model, (x, rising, y), dynamic_shapes=shapes, threads=2)
    apart = torch.cat([rising[:30_000].flip(0), rising[30_000:] + 1])
    for places in apart, rising, rising % 3, rising[:1], rising[:0]:
        args = x, places, y[: len(places)]
        assert all(map(torch.equal, compiled(*args), model(*args)))
    with pytest.raises(roulade.InputError, match="9001"):
        compiled(x, apart.index_fill(0, torch.tensor(40_003), 9001), y)

"""Sums of very many numbers keep their accuracy. Like numbers are the worst: all round one way."""

import numpy as np
import pytest
import torch
from graphs import B, T, any_knobs, compiled, normal

import roulade
from roulade import ops
from roulade.ops.reductions import SHORT
from roulade.schedules.segments import SEGMENT

LONG = 200_003  # One running sum would be 2e-3 off.


def alike(*shape):
    """All about 0.1, and different enough that a lost or doubled element shows in its column."""
    steps = np.arange(shape[-1]) % 7
    return np.broadcast_to(0.1 + steps / 64, shape).astype("f")


def whole_numbers(*shape, seed=0):
    """Their sums are exact in any order."""
    return np.round(normal(*shape, seed=seed) * 2)


def assert_accurate(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5)


def gram(x):
    return ops.matmul(ops.swap_axes(x), x)


@pytest.mark.parametrize("length", [T, 10**6], ids=str)
def test_a_million_rows(length):
    x = alike(10**6, 2)
    assert_accurate(compiled(gram, (length, 2))(x), x.T.astype("d") @ x)


@pytest.mark.parametrize("seed", range(4))
def test_any_schedule_at_lengths_around_the_segments(seed):
    knobs = any_knobs(np.random.default_rng(seed))
    model = compiled(ops.matmul, (2, 7, T), (2, T, B), knobs=knobs, typical=300)
    for k, n in (1, 3), (SHORT, 19), (SHORT + 1, 19), (10 * SEGMENT, 3), (20 * SEGMENT - 1, 35):
        a, b = whole_numbers(2, 7, k), whole_numbers(2, k, n)
        np.testing.assert_array_equal(model(a, b), a @ b)
    a, b = alike(2, 7, LONG), alike(2, LONG, 17)
    assert_accurate(model(a, b), a.astype("d") @ b)


@pytest.mark.parametrize("run", [3, SEGMENT + 8, B], ids=str)
def test_a_sum_over_axes_that_are_no_neighbours(run):
    def function(x):
        rows = ops.transpose(x, (1, 0, 2))
        return ops.contraction.contract(rows, ops.transpose(x, (0, 2, 1)))

    model = compiled(function, (T, 5, run), knobs=any_knobs(np.random.default_rng(1)), typical=70)
    width = run if isinstance(run, int) else 40
    for x in whole_numbers(2, 5, width), whole_numbers(2 * SHORT // width, 5, width):
        np.testing.assert_array_equal(model(x), np.einsum("tab,tcb->ac", x, x))
    x = alike(LONG // width, 5, width)
    assert_accurate(model(x), np.einsum("tab,tcb->ac", x, x, dtype="d"))


@pytest.mark.parametrize(("rows", "seed"), [(1, 0), (1, 1), (19, 2), (19, 3)])
def test_a_sparse_weight(rows, seed):
    draw = any_knobs(np.random.default_rng(seed))

    def sparse(template):
        return next(k for k in iter(lambda: draw(template), None) if k.get("sparse", 1))

    weight = alike(LONG // 2, 16) * (normal(LONG // 2, 16) > 0.5)
    x = alike(rows, 1).repeat(len(weight), 1)
    model = compiled(lambda x: ops.matmul(x, ops.constant(weight)), x, knobs=sparse)
    np.testing.assert_allclose(model(x), x.astype("d") @ weight, rtol=4e-5)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_packed_weight(weights):
    weight, x = np.full((LONG, 16), 127 / 128, "f"), np.full((2, LONG), 0.1, "f")
    model = compiled(lambda x: ops.matmul(x, ops.constant(weight)), x, weights=weights)
    assert_accurate(model(x), x.astype("d") @ weight)


def test_a_convolution_of_very_many_channels():
    window = ops.Window((3, 3), (1, 1), [(0, 0)] * 2, (1, 1))
    weight, x = np.full((16, 20_000, 3, 3), 0.1, "f"), np.full((1, 20_000, 4, 4), 0.1, "f")
    model = compiled(lambda x: ops.conv(x, ops.constant(weight), None, window), x)
    assert_accurate(model(x), np.full((1, 16, 2, 2), 180_000 * float(x.flat[0]) ** 2))


def test_an_infinity_stays_one():
    x = alike(3 * SHORT, 2)
    x[5, 0] = np.inf
    assert_accurate(compiled(gram, (T, 2))(x), x.T.astype("d") @ x)


def test_reductions_and_running_totals():
    table = torch.from_numpy(alike(LONG, 2))

    def function(x):
        totals = x.cumsum(0), (1 + x / 1e4).cumprod(0), x.logcumsumexp(0)
        return *totals, x.mean(0), x.norm(dim=0), x.logsumexp(0), x[0] * table.sum(0)

    length = ({0: torch.export.Dim.AUTO},)
    model = roulade.compile(function, (table[:50].clone(),), dynamic_shapes=length)
    expected = list(function(table.double()))
    expected[1] = (1 + table / 1e4).double().cumprod(0)  # Of the factors as they were rounded.
    for actual, wanted in zip(model(table), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)


def test_a_running_log_sum_of_infinities():
    x = torch.tensor([[-np.inf, -np.inf, 1, 90], [0, np.inf, np.inf, 1], [1, np.nan, 2, 3]])
    model = roulade.compile(lambda x: x.logcumsumexp(1), (x,))
    torch.testing.assert_close(model(x), x.logcumsumexp(1), equal_nan=True)

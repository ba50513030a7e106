"""Every schedule in a template's space gives the right result, at awkward sizes too."""

import platform
from functools import reduce

import numpy as np
import pytest
import torch
from graphs import B, T, any_knobs, close, compiled, normal
from torch.nn import functional as F

from roulade import ops
from roulade.ir import Value

TARGETS = ["cpu"] + [{"kind": "llvm", "mcpu": "x86-64"}] * (platform.machine() == "x86_64")


def gated(x, weight):
    a, b, c = ops.split(ops.matmul(x, weight), -1, 3)
    return ops.tanh(a) * b + c


def gated_in_numpy(x, weight):
    a, b, c = np.split(x @ weight, 3, -1)
    return np.tanh(a) * b + c


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_matmuls(seed, target):
    rng = np.random.default_rng(seed)
    m, k, n = (int(rng.choice(sizes)) for sizes in ([1, 5, 37], [3, 67, 136], [2, 17, 48, 83]))
    x, weight, right = normal(m, k), normal(k, 3 * n) / 4, normal(2, k, n)

    def function(x, rows, right):
        packed = ops.constant(weight)
        return gated(x, packed), gated(rows, packed), ops.matmul(x, right)

    model = compiled(function, x, (T, k), right, target=target, knobs=any_knobs(rng))
    assert len(model.report.kernels) == 3
    for length in 1, 2, 7, 20, 61:
        rows = normal(length, k)
        close(
            model(x, rows, right),
            (gated_in_numpy(x, weight), gated_in_numpy(rows, weight), x @ right),
        )


def test_a_wide_right_operand_is_packed_as_the_matmul_runs():
    def default(template):
        assert template.target.device or template.copies(template.default())
        return template.default()

    model = compiled(ops.matmul, (2, T, 301), (2, 301, B), knobs=default, typical=400)
    for rows, columns in (1, 3), (7, 16), (203, 275):
        x, right = normal(2, rows, 301), normal(2, 301, columns) / 8
        close(model(x, right), x @ right)


@pytest.mark.parametrize("seed", range(3))
def test_attention_over_symbolic_lengths(seed):
    shape = (B, 2, T, 24)
    model = compiled(
        ops.attention, shape, shape, shape, knobs=any_knobs(np.random.default_rng(seed)), typical=70
    )
    for batch, length in (1, 1), (2, 5), (1, 16), (3, 77):
        operands = [normal(batch, 2, length, 24, seed=k) for k in range(3)]
        close(
            model(*operands), F.scaled_dot_product_attention(*map(torch.tensor, operands)).numpy()
        )


@pytest.mark.parametrize(("seed", "groups"), [(0, 1), (1, 1), (2, 2), (3, 20)])
def test_convolutions(seed, groups):
    weight, bias = normal(40, 20 // groups, 3, 2) / 4, normal(40)
    window = ops.Window((3, 2), (2, 1), [(1, 1), (2, 2)], (1, 2))

    def function(x):
        y = ops.relu(ops.conv(x, ops.constant(weight), ops.constant(bias), window, groups))
        return ops.max_pool(y, ops.Window((2, 2), (2, 2), [(1, 1), (0, 0)], (1, 1)))

    model = compiled(function, (2, 20, T, 9), knobs=any_knobs(np.random.default_rng(seed)))
    for length in 1, 6, 23:
        x = normal(2, 20, length, 9)
        y = F.conv2d(*map(torch.tensor, (x, weight, bias)), (2, 1), (1, 2), (1, 2), groups).relu()
        close(model(x), F.max_pool2d(y, 2, 2, (1, 0)).numpy())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(3, 37, 50), (T, 37, B)], ids=str)
def test_reductions_along_every_set_of_axes(shape, seed):
    choices = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]

    def function(x):
        return [ops.sum_of(x, a) for a in choices] + [x - ops.max_of(x, a, True) for a in choices]

    model = compiled(function, shape, knobs=any_knobs(np.random.default_rng(seed)))
    for t, b in [(3, 50)] if shape[0] == 3 else [(1, 1), (3, 50), (70, 5)]:
        x = normal(t, 37, b)
        close(
            model(x),
            [x.sum(a, "d") for a in choices] + [x - x.max(a, keepdims=True) for a in choices],
        )


def test_long_sums_do_not_drift():
    x = np.full((3_000_000, 2), 0.1, "float32")
    model = compiled(lambda x: (ops.sum_of(x), ops.sum_of(x, 0)), x)
    close(model(x), (x.sum(dtype="d"), x.sum(0, dtype="d")), 1e-6)


def test_a_concatenation_on_the_last_axis():
    model = compiled(lambda a, b: ops.exp(ops.concat([a, b, a], 1)), (3, 21), (3, T))
    for length in 1, 16, 45:
        a, b = normal(3, 21), normal(3, length)
        close(model(a, b), np.exp(np.concatenate([a, b, a], 1)))


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "erf"])
def test_vector_functions_are_accurate_everywhere(name):
    edges = [np.nan, np.inf, -np.inf, 0, 1e-30, -1e-30, 1e30, -1e30, 88.7, 88.8]
    x = np.concatenate(
        [np.linspace(-110, 110, 100_001), np.geomspace(1e-8, 12, 5000), edges]
    ).astype("f")
    expected = getattr(torch, name)(torch.tensor(x).double()).float().numpy()
    actual = compiled(lambda x: ops.apply(name, x), x)(x)
    np.testing.assert_allclose(actual, expected, rtol=8e-7, atol=2e-38)
    assert name == "exp" or np.nanmax(np.abs(actual)) == 1


def test_gelu_keeps_its_negative_tail():
    x = np.linspace(-8, 8, 10_001, dtype="f")
    expected = (
        torch.tensor(x).double() / 2 * torch.erfc(torch.tensor(x).double() / -(2**0.5))
    ).numpy()
    np.testing.assert_allclose(compiled(ops.gelu, x)(x), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap(dtype):
    limits = np.iinfo(dtype)
    x = np.array([0, 1, 5, 7, limits.max, limits.max - 1, limits.min, limits.min + 1], dtype)

    def function(x, maximum=ops.maximum):
        return maximum(6 - maximum(x, 0), 0), x + 1 > x, x * x > 0, x - 1 < x, -x, x * 3 + x

    np.testing.assert_array_equal(compiled(function, x)(x), function(x, np.maximum))


def test_extents_of_zero():
    weight = normal(2, 20)

    def function(x):
        rows = ops.slice_axis(ops.tanh(x), 0, -4, None, -3)
        gram = ops.matmul(ops.swap_axes(rows), rows)
        lost = ops.apply("lgamma", ops.slice_axis(x, 1, 0, 0))
        return (
            rows,
            ops.softmax(ops.matmul(rows, ops.constant(weight)), 0),
            ops.sum_of(rows),
            gram,
            lost,
        )

    model = compiled(function, (T, 2))
    for length in 1, 3, 4, 11:
        x = normal(length, 2)
        rows = np.tanh(x)[-4::-3]
        shares = torch.tensor(rows @ weight).softmax(0).numpy()
        close(model(x), (rows, shares, rows.sum(), rows.T @ rows, x[:, :0]))


def test_a_nan_survives_a_product_with_zero():
    x = np.array([np.nan, np.inf, 1], "float32")
    close(compiled(lambda x: (x * 0, x - x), x)(x), [[np.nan, np.nan, 0]] * 2)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
def test_transposing_copies(dtype):
    orders = (0, 2, 3, 1), (0, 3, 1, 2), (3, 0, 2, 1)
    model = compiled(
        lambda x: [ops.transpose(ops.slice_axis(x, 3, 1), order) for order in orders],
        Value((2, T, 3, 38), dtype),
        knobs=any_knobs(np.random.default_rng(len(dtype))),
    )
    for length in 1, 16, 53:
        x = (normal(2, length, 3, 38) * 3).astype("int8").astype(dtype)
        for result, order in zip(model(x), orders, strict=True):
            np.testing.assert_array_equal(result, x[..., 1:].transpose(order))


@pytest.mark.parametrize(("side", "kernels"), [(40, 1), (260, 2)])
def test_a_large_transposed_operand_is_copied_first(side, kernels):
    x, weight = normal(side, side + 1), normal(side, side) / 16
    model = compiled(lambda x: ops.matmul(ops.swap_axes(x), ops.constant(weight)), x)
    close(model(x), x.T @ weight)
    assert len(model.report.kernels) == kernels


def test_a_row_prefetches_its_streams_only_among_more_weights_than_a_cache_holds():
    weights = [normal(1024, 1024, seed=k) / 32 for k in range(17)]
    for count, wanted in (2, 0), (17, 2):
        fetches, x = set(), normal(1, 1024)

        def default(template, fetches=fetches):
            fetches.add(template.default()["fetch_weights"])
            return template.default()

        def chain(x, count=count):
            return reduce(ops.matmul, map(ops.constant, weights[:count]), x)

        close(compiled(chain, (1, 1024), knobs=default)(x), reduce(np.matmul, weights[:count], x))
        assert fetches == {wanted}


def test_the_positions_of_an_argmax_are_not_stored():
    def argmax(x):
        return ops.arg_reduce("max", x, -1)

    x, operands = normal(2, 5000), []
    model = compiled(argmax, x, knobs=lambda t: operands.extend(t.task.constants) or t.default())
    assert model(x).tolist() == x.argmax(-1).tolist() and not operands

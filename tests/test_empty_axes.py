"""Every schedule is right where a size turns out 0, on memory that an earlier call has filled."""

import numpy as np
import pytest
from graphs import any_knobs, close, compiled, normal

from roulade import ops
from roulade.ir import Symbol

K, M = Symbol("K", 0).size, Symbol("M", 0).size


@pytest.mark.parametrize("seed", [None, *range(2)])
def test_matmuls_and_reductions_with_no_terms(seed):
    def function(a, b):
        joined = ops.concat([b, ops.constant(normal(2, 70))], 0)
        attended = ops.matmul(ops.softmax(a, 1), b)
        sums = ops.sum_of(a, 1), ops.sum_of(b, 0), ops.sum_of(a), ops.max_of(b, 0)
        return ops.tanh(ops.matmul(a, b) + 1), attended, ops.reshape(joined, (-1,)), *sums

    def in_numpy(a, b):
        joined = np.concatenate([b, normal(2, 70)])
        attended = np.exp(a) / np.exp(a).sum(1, keepdims=True) @ b
        sums = a.sum(1), b.sum(0), a.sum(), b.max(0, initial=-np.inf)
        return np.tanh(a @ b + 1), attended, joined.ravel(), *sums

    knobs = None if seed is None else any_knobs(np.random.default_rng(seed))
    model = compiled(function, (M, K), (K, 70), knobs=knobs, typical=3000)
    for m, k in (90, 40), (90, 0), (1, 0), (0, 5), (0, 0), (3, 1):
        a, b = normal(m, k), normal(k, 70)
        close(model(a, b), in_numpy(a, b))


@pytest.mark.parametrize("seed", [None, 0])
def test_a_padded_convolution_of_an_empty_image(seed):
    weight, bias = normal(32, 32, 3, 3) / 8, normal(32)
    window = ops.Window((3, 3), (1, 1), [(2, 2), (1, 1)], (1, 1))
    knobs = None if seed is None else any_knobs(np.random.default_rng(seed))

    def function(x):
        return ops.conv(x, ops.constant(weight), ops.constant(bias), window)

    model = compiled(function, (M, 32, K, 16), knobs=knobs)
    model(normal(2, 32, 9, 16))
    close(model(normal(2, 32, 0, 16)), np.broadcast_to(bias[:, None, None], (2, 32, 2, 16)))
    assert model(normal(0, 32, 4, 16)).shape == (0, 32, 6, 16)

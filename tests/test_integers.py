"""Matmuls with int8 weights that are summed in integers."""

import numpy as np
import pytest
import torch
from graphs import T, any_knobs, compiled, normal, program_of
from torch.nn import functional as F

from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.schedules import template_for

pytestmark = pytest.mark.skipif("avx2" not in make_target().features, reason="needs x86 with AVX2")


def exact(*shape):
    """A weight that int8 holds as it is, so that all error is the sum's own."""
    weight = np.random.default_rng(shape).integers(-127, 128, shape).astype("f")
    weight[..., 0, :] = 127
    return weight


def in_integers(function, *inputs, seed=0, **options):
    draw, drawn = any_knobs(np.random.default_rng(seed)), []

    def pick(template):
        while (knobs := draw(template)).get("integers") == 0:
            pass
        drawn.append(knobs.get("integers"))
        return knobs

    model = compiled(function, *inputs, knobs=pick, weights="int8", **options)
    assert 1 in drawn
    return model


def assert_near(actual, expected):
    """Within 3e-4 of a typical element of its row. Weights that are rounded err by 4e-3."""
    typical = np.sqrt(np.mean(expected**2, -1, keepdims=True))
    assert (np.abs(actual - expected) <= 3e-4 * typical).all()


@pytest.mark.parametrize("target", ["cpu", "x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize(("k", "n"), [(7, 1201), (256, 48), (257, 83), (791, 17)])
def test_any_sizes_with_a_gate_behind(k, n, target):
    weight = exact(k, 2 * n)

    def function(x):
        a, b = ops.split(ops.matmul(x, ops.constant(weight)), -1, 2)
        return a - b

    model = in_integers(function, (T, k), seed=k + len(target), target=target, typical=6)
    for rows in 1, 2, 13:
        x = normal(rows, k)
        assert_near(model(x), np.subtract(*np.split(x.astype("d") @ weight, 2, -1)))


def test_a_batch_of_weights_and_a_transposed_left_operand():
    weight, x = exact(3, 301, 40), normal(3, 301, 5)
    model = in_integers(lambda x: ops.matmul(ops.swap_axes(x), ops.constant(weight)), x)
    assert_near(model(x), x.swapaxes(1, 2).astype("d") @ weight)


def test_a_convolution():
    weight, x = exact(3 * 70, 90).T.reshape(90, 70, 3), normal(2, 70, 6)
    window = ops.Window((3,), (1,), [(1, 1)], (1,))
    model = in_integers(lambda x: ops.conv(x, ops.constant(weight), None, window), x)
    expected = F.conv1d(torch.tensor(x).double(), torch.tensor(weight).double(), padding=1)
    assert_near(model(x).swapaxes(1, 2), expected.numpy().swapaxes(1, 2))


def test_each_row_has_a_scale_of_its_own_and_the_largest_sum_fits():
    weight = exact(1024, 32)
    weight[:, :2] = 127, -127
    x = np.concatenate([normal(4, 1024), np.ones((1, 1024), "f")])
    x *= np.array([[1e-32], [1e30], [0], [1], [-3]], "f")
    model = in_integers(lambda x: ops.matmul(x, ops.constant(weight)), x)
    assert_near(model(x), x.astype("d") @ weight)


def test_nan_and_infinity_give_what_they_do_in_floats():
    weight, x = exact(601, 32), normal(5, 601)
    weight[301, 7] = 0
    x[0, 301], x[1, 600], x[2, 2], x[2, 515] = np.inf, np.nan, -np.inf, np.inf
    actual = in_integers(lambda x: ops.matmul(x, ops.constant(weight)), x)(x)
    with np.errstate(invalid="ignore"):
        expected = (x.astype("d")[:, :, None] * weight).sum(1)
    np.testing.assert_array_equal(actual[:3], expected[:3])
    assert_near(actual[3:], expected[3:])


@pytest.mark.parametrize(
    ("rows", "cpu", "integers"),
    [(1, "haswell", 1), (3, "haswell", 1), (200, "haswell", 0), (200, "cascadelake", 1)],
)
def test_the_default_goes_by_the_rows_and_the_instructions(rows, cpu, integers):
    program = program_of(lambda x: ops.matmul(x, ops.constant(exact(256, 128))), (rows, 256))
    (task,) = pipeline.lower(program, "int8")
    template = template_for(task, make_target({"kind": "llvm", "mcpu": cpu}))
    assert template.default()["integers"] == integers
    assert [template.valid(seed) for seed in template.seeds()] == [True, True]

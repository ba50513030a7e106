"""Matmuls that read a quantised weight as it is stored."""

import numpy as np
import pytest
import torch
from graphs import T, any_knobs, compiled, normal, program_of
from torch.nn import functional as F

from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.ir import Value
from roulade.ops.quantized import (
    block_matmul,
    block_weight,
    centred,
    dequantize,
    quantize_dynamically,
)
from roulade.schedules import template_for

TARGETS = ["cpu"]
if "avx2" in make_target().features:
    TARGETS += ["x86-64-v3", "x86-64"]


def codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def matmuls(model):
    return [
        kernel.name.partition("matmul")[0]
        for kernel in model.report.kernels
        if "matmul" in kernel.name
    ]


@pytest.mark.parametrize(
    ("k", "n", "left", "right", "target"),
    [
        (7, 5, "uint8", "int8", TARGETS[0]),
        (258, 83, "int8", "uint8", TARGETS[0]),
        (300, 290, "uint8", "uint8", TARGETS[len(TARGETS) // 2]),
        (65, 18, "int8", "int8", TARGETS[-1]),
    ],
)
def test_integers_are_exact_with_any_schedule(k, n, left, right, target):
    weight, zeros = codes(right, k, 2 * n), codes(right, 2 * n)
    weight[:, 0], weight[:, 1] = np.iinfo(right).min, np.iinfo(right).max

    def function(x, zero):
        y = ops.matmul(centred(x, zero), centred(ops.constant(weight), ops.constant(zeros)))
        a, b = ops.split(y, -1, 2)
        return a - b

    knobs = any_knobs(np.random.default_rng(k))
    model = compiled(function, Value((T, k), left), Value((), left), target=target, knobs=knobs)
    assert matmuls(model) == ["int8_"]
    for rows in 1, 6, 47:
        x, zero = codes(left, rows, k), codes(left, seed=rows)
        x[0] = np.iinfo(left).max  # What saturates some of x86's instructions.
        whole = (x.astype("int64") - zero) @ (weight.astype("int64") - zeros)
        np.testing.assert_array_equal(model(x, zero), np.subtract(*np.split(whole, 2, -1)))


@pytest.mark.parametrize(("channels", "groups", "dtype"), [(3, 1, "uint8"), (20, 2, "int8")])
def test_a_convolution_is_padded_with_its_zero_point(channels, groups, dtype):
    weight, x = codes("uint8", 40, channels // groups, 3, 3), codes(dtype, 2, channels, 9, 8)
    window, zero = ops.Window((3, 3), (2, 1), [(1, 1), (2, 2)], (1, 2)), np.array(77, dtype)

    def function(x, zero):
        w = centred(ops.constant(weight), ops.constant(131, "uint8"))
        return ops.conv(centred(x, zero), w, None, window, groups)

    model = compiled(function, x, zero)
    a, b = torch.tensor(x).double() - 77, torch.tensor(weight).double() - 131
    np.testing.assert_array_equal(
        model(x, zero), F.conv2d(a, b, None, (2, 1), (1, 2), (1, 2), groups)
    )
    assert matmuls(model) == ["int8_"]


def in_blocks(bits, size, k, n, zero, scale):
    rng, count = np.random.default_rng([bits, size, k]), -(-k // size)
    whole = rng.integers(0, 1 << bits, (k, n), "uint8")
    scales = rng.uniform(-0.1, 0.1, (count, n)).astype(scale).astype("f")
    zeros = rng.uniform(0, 1 << bits, (count, n)).astype(zero or "f").astype("f")
    zeros = zeros if zero else np.full_like(zeros, 1 << bits - 1)
    blocks, weight = block_weight(bits, size, whole, scales, zeros)
    assert (blocks.zero, blocks.scale) == (zero, scale)
    wide = (whole - zeros.repeat(size, 0)[:k]) * scales.repeat(size, 0)[:k]
    np.testing.assert_array_equal(blocks.decode(weight.data, k), wide)
    return blocks, weight, wide.astype("d")


@pytest.mark.parametrize(
    ("bits", "size", "k", "n", "zero", "scale", "rounds", "target"),
    [
        (4, 32, 96, 64, "", "float16", True, TARGETS[0]),
        (4, 16, 75, 21, "uint8", "float32", True, TARGETS[0]),
        (4, 128, 130, 9, "float32", "float16", True, TARGETS[len(TARGETS) // 2]),
        (4, 32, 70, 33, "", "float32", False, TARGETS[0]),
        (4, 8, 21, 3, "float32", "float32", False, TARGETS[0]),
        (8, 64, 191, 17, "uint8", "float16", False, TARGETS[-1]),
    ],
)
def test_blocks_with_any_schedule(bits, size, k, n, zero, scale, rounds, target):
    blocks, weight, wide = in_blocks(bits, size, k, 2 * n, zero, scale)

    def function(x):
        a, b = ops.split(block_matmul(x, blocks, weight, rounds=rounds), -1, 2)
        return a - b

    model = compiled(function, (T, k), target=target, knobs=any_knobs(np.random.default_rng(k)))
    for rows in 1, 6, 47:
        x = normal(rows, k)
        if rounds:  # Inputs that rounding leaves as they are, with a step for each row.
            x = codes("int8", rows, k).clip(-127).astype("f")
            x[:, ::size] = 127
            x *= np.logspace(-20, 20, rows, dtype="f")[:, None]
        expected = np.subtract(*np.split(x @ wide, 2, -1))
        assert (abs(model(x) - expected) <= 1e-5 * abs(expected).max(-1, keepdims=True)).all()


@pytest.mark.parametrize(
    ("bits", "size", "k", "zero", "rows", "target"),
    [
        (4, 32, 1000, "", T, TARGETS[0]),
        (4, 16, 75, "float32", 70, TARGETS[len(TARGETS) // 2]),
        (8, 256, 600, "uint8", 64, TARGETS[-1]),
    ],
    ids=str,
)
def test_many_rows_share_the_decoding_of_blocks(bits, size, k, zero, rows, target):
    blocks, weight, wide = in_blocks(bits, size, k, 2 * 53, zero, "float16")

    def function(x):
        a, b = ops.split(block_matmul(x, blocks, weight), -1, 2)
        return a - b

    def knobs(template):
        assert template.decodes
        return template.default() if rows is T else any_knobs(np.random.default_rng(k))(template)

    model = compiled(function, (rows, k), typical=128, target=target, knobs=knobs)
    for x in (normal(n, k) for n in ((1, 23, 24, 131) if rows is T else (rows,))):
        expected = np.subtract(*np.split(x @ wide, 2, -1))
        assert (abs(model(x) - expected) <= 1e-5 * abs(expected).max()).all()


def test_a_rounded_row_with_nan_or_infinity_gives_nan_and_spares_the_others():
    blocks, weight, wide = in_blocks(4, 32, 64, 16, "", "float16")
    x = normal(4, 64)
    x[0, 3], x[1, 40], x[2] = np.nan, np.inf, 0
    y = compiled(lambda x: block_matmul(x, blocks, weight, rounds=True), x)(x)
    assert not np.isfinite(y[:2]).any() and not y[2].any()
    np.testing.assert_allclose(y[3], x[3] @ wide, atol=0.05)


@pytest.mark.parametrize("scales", [(), (300,), (260, 1)], ids=["tensor", "column", "row"])
def test_a_dequantised_weight_in_a_loop(scales):
    weight, scale = codes("int8", 260, 300), abs(normal(*scales)) / 3000

    def function(x, h):
        def step(state, rows):
            wide = dequantize(ops.constant(weight), ops.constant(scale), ops.constant(3, "int8"))
            return [ops.tanh(ops.narrow(ops.matmul(state[0], wide), 1, 0, 260) + rows[0])], []

        return ops.scan(step, [h], [x], x.shape[0])[0][0]

    x, h = normal(5, 2, 260), normal(2, 260)
    model, expected = compiled(function, (T, 2, 260), h), h
    for row in x:
        expected = np.tanh((expected @ ((weight.astype("f") - 3) * scale))[:, :260] + row)
    np.testing.assert_allclose(model(x, h), expected, atol=1e-5)
    # A scale for each row of k fits no block. The weight is then widened once, while compiling.
    assert matmuls(model) == ["" if scales == (260, 1) else "block8_"]
    assert not any("cast" in kernel.name for kernel in model.report.kernels)


def test_a_quantised_table_stays_small():
    table, scales = codes("uint8", 700, 100), normal(700, 1)

    def function(i):
        wide = dequantize(ops.constant(table), ops.constant(scales), ops.constant(9, "uint8"))
        return ops.take(wide, i)

    i = np.array([[3, -1], [0, 5]])
    np.testing.assert_array_equal(compiled(function, i)(i), ((table.astype("f") - 9) * scales)[i])
    program = program_of(function, i)
    pipeline.lower(program)
    assert sum(x.nbytes for x in program.graph.captures()) < 1.1 * table.nbytes


def test_a_small_grouped_matmul_in_a_loop_stays_in_integers():
    weight = codes("int8", 4, 24, 24)

    def function(h):
        def step(_, carried):
            y = ops.matmul(centred(carried[0], None), centred(ops.constant(weight), None))
            return [ops.cast(y / 512, "uint8")], [y]

        return ops.for_loop(step, [h], 20)[1][0]

    h = codes("uint8", 4, 1, 24)
    for y in compiled(function, h)(h):
        np.testing.assert_array_equal(y, h.astype("int64") @ weight)
        h = np.trunc(y / 512).astype("int64").astype("uint8")


@pytest.mark.parametrize(
    ("function", "rows", "stored"), [("sin", T, 1), ("sin", 4, 0), ("abs", T, 0)]
)
def test_a_costly_tensor_is_computed_once_to_be_quantised(function, rows, stored):
    program = program_of(lambda x: quantize_dynamically(ops.apply(function, x) * x), (rows, 64))
    names = [task.name for task in pipeline.lower(program, None, make_target())]
    assert sum(function in name for name in names) == 1
    assert len(names) == 1 + 2 * stored


def test_merged_heads_are_quantised_in_vectors():
    def function(heads):
        return quantize_dynamically(ops.reshape(ops.swap_axes(heads, 0, 1), (T, 96)))

    target = make_target("cpu", 2)
    for task in pipeline.lower(program_of(function, (3, T, 32)), None, target):
        assert template_for(task, target).periods == [32]
    model = compiled(function, (3, T, 32), typical=400)
    for rows in 1, 7, 401:
        x = normal(3, rows, 32)
        scale = (x.max() - x.min()) / np.float32(255)
        zero = np.rint(-x.min() / scale)
        want = (np.rint(x / scale) + zero).clip(0, 255).swapaxes(0, 1).reshape(rows, 96)
        for result, wanted in zip(model(x), (want, scale, zero), strict=True):
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("rounds", [True, False], ids=["integers", "blocks"])
def test_layers_that_share_a_weight_store_it_once(rounds):
    weight = codes("int8", 300, 300)

    def function(x):
        for zero in 0, 0, 0, 1:  # With another zero point, it is another weight.
            if rounds:
                x = dequantize(*quantize_dynamically(x))
            step = ops.constant(1e-3, "float32")
            x = ops.matmul(x, dequantize(ops.constant(weight), step, ops.constant(zero, "int8")))
        return x

    program = program_of(function, (2, 300))
    pipeline.lower(program, None, make_target())
    assert sum(x.nbytes >= weight.nbytes for x in program.graph.captures()) == 2

"""Whatever schedules the levels have, each makes its weights from the one copy that is stored."""

import numpy as np
import pytest
import torch
from deployment.c_programs import needs
from graphs import T, any_knobs, close, normal, program_of
from levels import LEVELS, V1, V2, V3, V4, at_level, built_for, runnable, weight_bytes
from test_schedules import gated, gated_in_numpy
from test_sparse_schedules import any_sparse, pruned
from torch.nn import functional as F

from roulade import ops

pytestmark = needs()


def at_each_level(model, folder):
    return [at_level(model, level, folder) for level in runnable(model.report.levels)]


@pytest.mark.parametrize(("seed", "m"), list(enumerate([1, 9])))
def test_dense_panels(seed, m, tmp_path):
    weight, x = normal(301, 3 * 333) / 16, normal(m, 301)
    program = program_of(lambda x: gated(x, ops.constant(weight)), (T, 301), typical=m)
    model = built_for(program, LEVELS, any_knobs(np.random.default_rng(seed)))
    assert weight_bytes(model) < 1.2 * weight.nbytes
    for capped in at_each_level(model, tmp_path):
        close(capped(x), gated_in_numpy(x, weight))


def test_integers_and_floats_take_an_int8_weight_from_each_other(tmp_path):
    codes, x = np.random.default_rng(0).integers(-127, 128, (601, 600)), normal(1, 601)
    codes[0] = 127
    program = program_of(lambda x: ops.matmul(x, ops.constant(codes / 127, "float32")), x)

    def knobs(template):
        own = {"integers": int(template.target.level != V3)}
        return template.default() | (own if "integers" in template.space() else {})

    model = built_for(program, LEVELS, knobs, "int8")
    assert weight_bytes(model) < 1.2 * codes.size
    for capped in at_each_level(model, tmp_path):
        close(capped(x), x @ codes / 127, 5e-3)


@pytest.mark.parametrize("sides", [(0, 2, 4), (4, 0, 2)])
def test_each_level_has_its_own_winograd(sides, tmp_path):
    weight, x = normal(70, 67, 3, 3) / 25, normal(1, 67, 9, 10)
    window, side = (
        ops.Window((3, 3), (1, 1), [(1, 1)] * 2, (1, 1)),
        dict(zip([V4, V3, V2], sides, strict=True)),
    )

    def knobs(template):
        forms = (x for x in template.seeds() if x["winograd"] == side[template.target.level])
        return next(forms, template.default())

    def program():
        return program_of(lambda x: ops.conv(x, ops.constant(weight), None, window), x)

    model = built_for(program(), [V4, V3, V2], knobs)
    assert weight_bytes(model) < 1.1 * weight_bytes(built_for(program(), [V4], knobs))
    for capped in at_each_level(model, tmp_path):
        close(capped(x), F.conv2d(torch.tensor(x), torch.tensor(weight), padding=1))


@pytest.mark.parametrize(("seed", "m"), list(enumerate([1, 1, 3, 37])))
def test_any_sparse_format(seed, m, tmp_path):
    k, n = [(451, 83), (200, 170)][seed % 2]
    weight, x = pruned(k, 3 * n, density=0.1, seed=seed), normal(m, k)
    weight[5:9], weight[:, 7], weight[:, 9], weight[30:32] = 0, -0.0, 0.1, 0.1
    program = program_of(lambda x: gated(x, ops.constant(weight)), x)
    model = built_for(program, LEVELS, any_sparse(seed))
    assert weight_bytes(model) < 6 * np.count_nonzero(weight)
    for capped in at_each_level(model, tmp_path):
        close(capped(x), gated_in_numpy(x, weight))


@pytest.mark.parametrize(("weights", "depth"), [(None, 0), ("float16", 48), ("int8", 128)])
def test_sparse_windows_beside_a_dense_level(weights, depth, tmp_path):
    weight, x = np.sign(pruned(301, 210, density=0.1)), normal(1, 301)

    def knobs(template):
        windows, dense = template.space()["window"][1:], template._formats[0]
        own = {"sparse": 1, "together": template.lanes, "depth": depth}
        return dense | own | {"window": windows[-1]} if windows else dense

    program = program_of(lambda x: ops.matmul(x, ops.constant(weight)), x)
    model = built_for(program, [V4, V3, V1], knobs, weights)
    assert weight_bytes(model) < 8 * np.count_nonzero(weight)
    for capped in at_each_level(model, tmp_path):
        close(capped(x), x @ weight)


def test_a_sparse_convolution(tmp_path):
    weight, x = pruned(24, 20, 3, 2, density=0.1), normal(2, 20, 9, 7)
    window = ops.Window((3, 2), (2, 1), [(1, 1), (0, 0)], (1, 1))
    program = program_of(lambda x: ops.conv(x, ops.constant(weight), None, window), x)
    for capped in at_each_level(built_for(program, [V3, V2], any_sparse(0)), tmp_path):
        close(capped(x), F.conv2d(torch.tensor(x), torch.tensor(weight), None, (2, 1), (1, 0)))


def test_every_float16_is_widened_exactly(tmp_path):
    """A level with no instruction for that reads float32, as it would alone."""
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    weight = np.where(np.isnan(halves), 1, halves).astype("float32")[None]
    program = program_of(lambda x: ops.matmul(x, ops.constant(weight.repeat(2, 0))), (1, 2))
    model = built_for(program, [V3, V2], lambda template: template.default())
    assert weight_bytes(model) < 1.1 * weight.nbytes
    for capped in at_each_level(model, tmp_path):
        np.testing.assert_array_equal(capped(np.ones((1, 2), "float32")), 2 * weight)
        (stored,) = capped.report.weights
        assert stored.storage == ("float32" if capped.report.level == V2 else "float16")

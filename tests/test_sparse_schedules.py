"""Every format of a sparse weight gives the dense result, and the rule picks a sensible one."""

import numpy as np
import pytest
import torch
from graphs import T, any_knobs_where, close, compiled, normal, program_of
from test_schedules import TARGETS, gated, gated_in_numpy
from torch.nn import functional as F

from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.schedules import template_for


def pruned(*shape, density, seed=0, block=1):
    chance = np.random.default_rng(seed).random((*shape[:-1], shape[-1] // block))
    return normal(*shape, seed=seed) * np.repeat(chance < density, block, -1)


def any_sparse(seed):
    return any_knobs_where(seed, "sparse", bool)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(("seed", "m"), list(enumerate([1, 1, 3, 37, 70])))
def test_any_format(seed, m, target):
    k, n = [(150, 16), (67, 83), (200, 17)][seed % 3]
    weight, x, knobs = pruned(k, 3 * n, density=0.2, seed=seed), normal(m, k), any_sparse(seed)
    weight[5], weight[:, 7], weight[:, 9] = 0, 0, 0.1

    def function(x, rows, columns):
        packed = ops.constant(weight)
        return gated(x, packed), gated(rows, packed), gated(ops.swap_axes(columns), packed)

    model = compiled(function, x, (T, k), (k, m), target=target, knobs=knobs, typical=m)
    assert len(knobs.drawn) == len(model.report.tasks) and all(knobs.drawn)
    for length in 1, 6, 45:
        rows = normal(length, k)
        close(model(x, rows, x.T.copy()), [gated_in_numpy(a, weight) for a in (x, rows, x)])


@pytest.mark.parametrize(("m", "sparse"), [(5, True), (40, True), (150, True), (40, False)])
def test_a_weight_on_the_left_needs_no_copy(m, sparse):
    weight, bias, x = pruned(40, 70, density=0.1), normal(40, 1), normal(70, m)

    def function(x, square):
        y = ops.relu(ops.matmul(ops.constant(weight), x) + ops.constant(bias))
        z = ops.copy(ops.matmul(ops.constant(weight[:, :40]), square))
        return y, z * square

    knobs = any_sparse(m) if sparse else lambda t: t._formats[0]
    model = compiled(function, x, x[:40], knobs=lambda t: knobs(t) if t.seeds() else t.default())
    close(model(x, x[:40]), (np.maximum(weight @ x + bias, 0), weight[:, :40] @ x[:40] * x[:40]))
    assert len(model.report.kernels) == 3


@pytest.mark.parametrize("seed", range(2))
def test_a_pruned_convolution(seed):
    weight, x, knobs = pruned(24, 20, 3, 2, density=0.1), normal(2, 20, 9, 7), any_sparse(seed)
    window = ops.Window((3, 2), (2, 1), [(1, 1), (0, 0)], (1, 1))
    model = compiled(lambda x: ops.conv(x, ops.constant(weight), None, window), x, knobs=knobs)
    close(model(x), F.conv2d(torch.tensor(x), torch.tensor(weight), None, (2, 1), (1, 0)))
    assert any(knobs.drawn)


@pytest.mark.parametrize("m", [1, 40])
def test_csr_keeps_nan_from_the_columns_that_skip_it(m):
    weight, x = pruned(64, 32, density=0.1), normal(m, 64)
    x[0, 0], x[0, 63] = np.nan, np.inf
    model = compiled(
        lambda x: ops.matmul(x, ops.constant(weight)),
        x,
        knobs=lambda t: t.default() | {"sparse": 1, "window": 0},
    )
    with np.errstate(invalid="ignore"):
        close(model(x), np.where(weight != 0, x[:, :, None] * weight, 0).sum(1))


@pytest.mark.parametrize(("k", "density", "depth"), [(32, 0.5, 0), (151, 0.1, 48), (300, 0.01, 0)])
@pytest.mark.parametrize("widest", [False, True])
def test_a_single_row_picks_from_windows(k, density, depth, widest):
    weight, x = pruned(k, 3 * 21, density=density), normal(1, k)
    weight[:, :16], weight[-1, 20] = 0, 1

    def knobs(template):
        if not (windows := template.space()["window"][1:]):
            pytest.skip("this CPU has no instruction to pick by")
        own = {"sparse": 1, "together": template.lanes, "window": windows[-widest], "depth": depth}
        assert template.valid(template.default() | own)
        return template.default() | own

    model = compiled(lambda x: gated(x, ops.constant(weight)), x, knobs=knobs)
    close(model(x), gated_in_numpy(x, weight))


def task_of(weight, m=200):
    (task,) = pipeline.lower(
        program_of(lambda x: ops.matmul(x, ops.constant(weight)), (m, len(weight)))
    )
    return task


def test_the_key_covers_the_pattern_and_not_the_values():
    weight = pruned(64, 64, density=0.8)
    assert task_of(weight).key == task_of(weight * 2).key != task_of(weight[::-1]).key
    assert task_of(normal(64, 64)).key == task_of(pruned(64, 64, density=0.99)).key


@pytest.mark.parametrize("m", [1, 200])
@pytest.mark.parametrize(
    ("density", "block", "formats"), [(0.8, 1, {0}), (0.03, 1, {1, 2, 4, 8}), (0.1, 16, {4, 8, 16})]
)
def test_the_rule_chooses_the_format(m, density, block, formats):
    task = task_of(pruned(512, 512, density=density, block=block), m)
    assert template_for(task, make_target("cpu", 2)).default()["sparse"] in formats

"""A loop whose channels do not mix is one kernel, under any knobs and at any length."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from graphs import B, T, any_knobs, built, close, compiled, normal, program_of

import roulade
from roulade import ops, pipeline
from roulade.controlflow.channels import Channels
from roulade.ir import Loop, Value
from roulade.ir.sizes import evaluate
from roulade.ops.primitive import Kind
from roulade.partition import Kernel


class Graphs:
    """The cells below are written once, for graphs and for PyTorch."""

    exp, tanh, sigmoid, where = map(staticmethod, (ops.exp, ops.tanh, ops.sigmoid, ops.where))
    maximum, matmul, concat = map(staticmethod, (ops.maximum, ops.matmul, ops.concat))
    unsqueeze, narrow, flip = map(staticmethod, (ops.unsqueeze, ops.narrow, ops.flip))
    sum, amax, swapaxes = map(staticmethod, (ops.sum_of, ops.max_of, ops.swap_axes))
    tensor, reshape = map(staticmethod, (ops.constant, ops.reshape))


def selective(m, h, step, u, b):
    keep = m.exp(m.unsqueeze(m.sigmoid(step), -1) * m.tensor(-abs(normal(1, 37, 5))))
    h = keep * h + m.unsqueeze(u, -1) * m.unsqueeze(b, 1)
    return [h], [m.sum(h * m.unsqueeze(b, 1), -1)]


def rwkv(m, a, b, top, k, v):
    most = m.maximum(top, k + 0.3)
    old, new = m.exp(top - most), m.exp(k + 0.3 - most)
    y, most = (old * a + new * v) / (old * b * b + new), m.maximum(top - 0.5, k)
    old, new = m.exp(top - 0.5 - most), m.exp(k - most)
    return [old * a + new * v, m.tanh(old * b + new), most], [y]


def delta_rule(m, state, seen, k, v):
    row = m.unsqueeze(k * 0.2, -2)
    state, seen = state * 0.9, seen * 0.5 + k
    state = state + m.matmul(m.swapaxes(row, -1, -2), m.unsqueeze(v, -2) - m.matmul(row, state))
    scale = m.unsqueeze(m.unsqueeze(m.sum(seen * seen, -1), -1), -1)
    return [state, seen], [m.matmul(row, state) / (scale + 1), seen]


def spiking(m, voltage, x):
    voltage = voltage * 0.75 + x
    fires = voltage > 1
    return [m.where(fires, voltage - 1, voltage)], [fires]


def swapping(m, a, b, c, x):
    return [b, a + x, m.flip(c, [-1]) * 0.5 + m.unsqueeze(a, -1)], [a, x]


def filtering(m, taps, x):
    y = m.unsqueeze(x + m.sum(taps * m.tensor(normal(3) / 4), -1), -1)
    return [m.concat([y, m.narrow(taps, -1, 0, 2)], -1)], [y]


def normalized(m, h, x):
    h = h + x
    return [h / m.unsqueeze(m.sum(h * h, -1) + 1, -1)], [m.amax(h, -1)]


def viterbi(m, best, x):
    best = m.amax(m.unsqueeze(best, -1) + m.tensor(normal(21, 21)), -2) + x
    return [best], [best]


def heads(m, h, x):
    h = m.tanh(m.matmul(h, m.tensor(normal(3, 19, 19) / 4)) + x)
    return [h], [h]


def unrelated(m, a, b, x, y):
    return [a * 0.5 + x, b * 0.25 + y], []


def lstm(m, h, c, x):
    gates = m.matmul(h, m.tensor(normal(12, 36) / 3)) + x
    i, f, o = (m.narrow(gates, -1, 12 * k, 12) for k in range(3))
    c = m.sigmoid(f) * c + m.tanh(i)
    return [m.sigmoid(o) * m.tanh(c), c], [c]


# The shapes of the carried values, and of the rows.
CELLS = {
    selective: ([(B, 37, 5)], [(B, 37), (B, 37), (B, 5)]),
    rwkv: ([(B, 50)] * 3, [(B, 50)] * 2),
    delta_rule: ([(2, 3, 20, 40), (2, 3, 20)], [(2, 3, 20), (2, 3, 40)]),
    spiking: ([(B, 3, 7)], [(B, 3, 7)]),
    swapping: ([(35,), (35,), (35, 3)], [(35,)]),
    filtering: ([(B, 3)], [(B,)]),
    normalized: ([(B, 300)], [(B, 300)]),
    viterbi: ([(21,)], [(21,)]),
    heads: ([(3, 1, 19)], [(3, 1, 19)]),
    unrelated: ([(40,), (40,)], [(40,), (40,)]),
}
LSTM = [(B, 12), (B, 12)], [(B, 36)]


def looped(cell, shapes, reverse=False):
    states, rows = shapes

    def function(*inputs):
        carried, scanned = inputs[: len(states)], inputs[len(states) :]
        last, stacked = ops.scan(lambda h, x: cell(Graphs, *h, *x), carried, scanned, T, reverse)
        return *last, *stacked

    return function, *states, *((T, *shape) for shape in rows)


def check(model, cell, shapes, reverse, length, batch):
    states, rows = ([[batch if n == B else n for n in x] for x in some] for some in shapes)
    first = [normal(*shape, seed=k) for k, shape in enumerate(states)]
    scanned = [normal(length, *shape, seed=k + 5) for k, shape in enumerate(rows)]
    carried, ys = list(map(torch.tensor, first)), []
    for t in range(length)[:: -1 if reverse else 1]:
        carried, y = cell(torch, *carried, *(torch.tensor(x[t]) for x in scanned))
        ys.insert(0 if reverse else t, y)
    results = model(*first, *scanned)
    close(results[: len(first)], [x.numpy() for x in carried])
    for k, found in enumerate(results[len(first) :]):
        assert len(found) == length
        close(list(found), [y[k].numpy() for y in ys])


def scans_of(program):
    kernels = (node.op for node in program.graph.walk() if isinstance(node.op, Kernel))
    return [op.task for op in kernels if op.task.kind is Kind.SCAN]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.__name__)
def test_a_scan_is_one_kernel(cell, seed):
    knobs, reverse = seed and any_knobs(np.random.default_rng(seed)), bool(seed)
    program = program_of(*looped(cell, CELLS[cell], reverse))
    model = built(program, knobs=knobs)
    assert len(scans_of(program)) == len(model.report.loops) == 1
    assert not any(isinstance(node.op, Loop) for node in program.graph.walk())
    for length, batch in (1, 1), (2, 3), (11, 70):
        check(model, cell, CELLS[cell], reverse, length, batch)


def test_a_cell_with_a_weight_for_all_channels_stays_a_loop():
    program = program_of(*looped(lstm, LSTM))
    pipeline.lower(program)
    assert not scans_of(program)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "uint8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_cumulative_sums(dtype, axis):
    model = compiled(lambda x: ops.cumulative("sum", x, axis), Value((T, B), dtype), typical=300)
    assert [kernel.name[:4] for kernel in model.report.kernels].count("scan") == 1
    for shape in (1, 1), (2100, 3), (5, 70):
        x = np.abs(normal(*shape) * 2).astype("int32").astype(dtype)
        wide = np.cumsum(x, axis, "float64" if "float" in dtype else dtype)
        np.testing.assert_array_equal(model(x), wide.astype(dtype))


class Selective(torch.nn.Module):
    """What feeds the loop is computed before it, for all steps."""

    def __init__(self):
        super().__init__()
        self.decay = torch.nn.Parameter(-torch.rand(48, 8))

    def forward(self, h, step, b):
        keep = torch.exp(self.decay[None, :, None] * step.abs()[..., None])
        add, ys = step[..., None] * b[:, None], [h.new_zeros(2, 48)]
        for t in range(step.shape[2]):
            h = keep[:, :, t] * h + add[:, :, t]
            ys.append((h @ b[:, t, :, None])[:, :, 0])
        return h, torch.stack(ys, -1)


class Stacking(Selective):
    """The states are stacked too, and read out after the loop."""

    def forward(self, h, step, b):
        step, states = step.transpose(1, 2)[..., None], []
        keep, add = torch.exp(self.decay * step.abs()), step * b[:, :, None]
        for t in range(b.shape[1]):
            h = keep[:, t] * h + add[:, t]
            states.append(h)
        states = torch.stack(states, 1)
        return states[:, -1], (states @ b[..., None])[..., 0], (states.tanh() * step).amax(-1)


@pytest.mark.parametrize(("kind", "shortest"), [(Selective, 0), (Stacking, 1)])
def test_nothing_is_stored_for_all_steps_and_states(kind, shortest, monkeypatch):
    graphs, find = [], pipeline.find_scans
    monkeypatch.setattr(pipeline, "find_scans", lambda *args: graphs.append(args[0]) or find(*args))

    def inputs(length):
        return torch.randn(2, 48, 8), torch.randn(2, 48, length), torch.randn(2, length, 8)

    length = torch.export.Dim("length", min=shortest)
    module, shapes = kind().requires_grad_(False), ({}, {2: length}, {1: length})
    model = roulade.compile(module, inputs(9), dynamic_shapes=shapes)
    for x in (x for node in graphs[0].walk() for x in node.outputs):
        assert evaluate(x.count, defaultdict(lambda: 1000)) <= 2 * 48 * 1001
    for args in map(inputs, (shortest, 2, 33)):
        torch.testing.assert_close(model(*args), module(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("readout", "stored"),
    [
        (lambda m, totals, x: m.sum(totals * m.flip(x, [0]), -1), False),
        (lambda m, totals, x: m.sum(m.flip(totals, [0]) * x, -1), True),
        (lambda m, totals, x: m.sum(totals * x, 0), True),
        (lambda m, totals, x: m.sum(totals * m.unsqueeze(m.sum(totals, -1), -1), -1), True),
    ],
    ids=["its own step", "another step", "all steps", "a sum of a sum"],
)
def test_only_a_readout_of_one_step_moves_into_the_loop(readout, stored):
    program = program_of(lambda x: readout(Graphs, ops.cumulative("sum", x, 0), x), (T, 20, 6))
    model, x = built(program), torch.tensor(normal(7, 20, 6))
    (scan,) = scans_of(program)
    assert any(y.shape[1:] == (20, 6) for y in scan.graph.outputs) == stored
    close(model(x.numpy()), readout(torch, x.cumsum(0), x).numpy())


def einsums(m, state, k, v):
    """As `einsum` has it, with the batch and the heads merged."""
    column, row = m.reshape(k, (6, 5, 1)), m.reshape(v, (6, 1, 20))
    state = state * 0.5 + m.reshape(m.matmul(column, row), (2, 3, 5, 20))
    y = m.matmul(m.swapaxes(column, 1, 2), m.reshape(state, (6, 5, 20)))
    return [state], [m.reshape(y, (2, 3, 20))]


def test_merged_axes_stay_channels_and_rows_are_written_where_they_are_wanted():
    shapes = [(2, 3, 5, 20)], [(2, 3, 5), (2, 3, 20)]
    function, *inputs = looped(einsums, shapes)
    program = program_of(lambda *xs: ops.swap_axes(function(*xs)[1], 0, 1), *inputs)
    model, (scan,) = built(program), scans_of(program)
    assert len(model.report.kernels) == 1
    assert Channels(scan.graph.nodes[-1]).extents == (2, 3, 20)
    state, k, v = normal(2, 3, 5, 20), normal(4, 2, 3, 5), normal(4, 2, 3, 20)
    found = model(state, k, v)
    for t in range(4):
        state = state * 0.5 + k[t, ..., None] * v[t, :, :, None]
        close(found[:, t], np.einsum("bhk,bhkv->bhv", k[t], state))


def layers(m, a, b, c, x):
    a = m.tanh(a * 0.5 + x)
    b = m.tanh(b * 0.5 + m.matmul(a, m.tensor(normal(9, 9) / 3)))
    c = c * 0.5 + m.matmul(b, m.tensor(normal(9, 4))) + m.narrow(a + x, -1, 0, 4)
    return [a, b, c], [c, a]


def fed_back(m, a, b, c, x):
    return layers(m, a + b, b, c, x)


@pytest.mark.parametrize(("cell", "scans"), [(layers, 3), (fed_back, 0)])
def test_layers_that_only_feed_forward_are_a_scan_each(cell, scans):
    shapes = [(2, 9), (2, 9), (2, 4)], [(2, 9)]
    program = program_of(*looped(cell, shapes, reverse=True))
    model = built(program)
    assert len(model.report.loops) == max(scans, 1)
    assert len(scans_of(program)) >= scans
    check(model, cell, shapes, True, 6, 2)

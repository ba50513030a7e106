"""Branches, loops, state, and sizes that depend on data."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch_checks import assert_same, both_executors, check, check_table, randn, seeded

import roulade


@both_executors
def test_cond_with_layers_in_its_branches(executor):
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(3, 4), nn.GRU(3, 4)

        def forward(self, x):
            return torch.cond(
                x.sum() > 0, lambda x: self.lstm(x)[0], lambda x: self.gru(x)[0], (x,)
            )

    model, x = seeded(Either), randn(5, 2, 3).abs()
    compiled = roulade.compile(model, (x,), dynamic_shapes=({0: Dim("T")},), executor=executor)
    assert_same(compiled(x), model.lstm(x)[0])
    assert_same(compiled(-x[:1]), model.gru(-x[:1])[0])


def test_cond_on_a_size():
    def model(x):
        return torch.cond(x.shape[0] > 3, torch.sin, torch.cos, (x,))

    compiled = roulade.compile(model, (randn(5),), dynamic_shapes=({0: Dim("T")},))
    assert_same(compiled(randn(4)), randn(4).sin())
    assert_same(compiled(randn(3)), randn(3).cos())


@both_executors
def test_while_loop_with_a_layer_in_its_body(executor):
    gru = seeded(nn.GRU, 3, 3)

    def body(trip, y):
        return trip + 1, gru(y)[0] + trip

    def model(x, limit):
        return torch.while_loop(lambda trip, y: trip < limit, body, (torch.tensor(0), x))

    compiled = roulade.compile(model, (randn(4, 1, 3), torch.tensor(2)), executor=executor)
    for limit in 0, 3:
        want = torch.tensor(0), randn(4, 1, 3)
        for _ in range(limit):
            want = body(*want)
        assert_same(compiled(randn(4, 1, 3), torch.tensor(limit)), want)


def test_a_python_counter_indexes_rows():
    def model(x):
        def body(k, total):
            torch._check(k >= 0)
            torch._check(k < x.shape[0])
            return k + 1, total * 0.5 + x[k] * k

        return torch.while_loop(lambda k, _: k < x.shape[0], body, (0, torch.zeros(3)))[1]

    x = randn(4, 3)
    compiled = roulade.compile(model, (x,), executor="graph")
    assert_same(compiled(x), sum(x[k] * k * 0.5 ** (3 - k) for k in range(4)))


@both_executors
def test_scan(executor):
    cell = seeded(nn.GRUCell, 3, 4)

    def step(h, x):
        h = cell(x, h)
        return h, h * 2

    def model(x):
        return scan(step, x.new_zeros(x.shape[0], 4), x, dim=1, reverse=True)

    shapes = ({1: Dim("T")},)
    compiled = roulade.compile(model, (randn(2, 5, 3),), dynamic_shapes=shapes, executor=executor)
    assert [loop.trips for loop in compiled.report.loops] == ["T"]
    for length in 1, 6:
        x, h, rows = randn(2, length, 3), torch.zeros(2, 4), []
        for frame in reversed(x.unbind(1)):
            h, row = step(h, frame)
            rows.insert(0, row)
        assert_same(compiled(x), (h, torch.stack(rows, 1)))


def test_map_and_no_grad():
    def model(x, w):
        with torch.no_grad():
            w = w.exp()
        with torch.autocast("cpu", enabled=False):
            return map_rows(lambda row, w: (row @ w).softmax(0), x, w)

    check(model, randn(3, 4), randn(4, 2))


def test_sizes_that_depend_on_data():
    def write(x):
        y = x.clone()
        y[x < 0] = x[x < 0] * 2
        return y

    table = {
        "nonzero": lambda x: ((x > 0).nonzero(), torch.where(x > 1)),
        "masks": lambda x: (x[x > 0].exp(), x[:, x[0] < 0].sum(1), x.masked_select(x[0] > 0)),
        "write": write,
        "item": lambda x: torch.arange((x > 0).sum().item()),
        "slice": lambda x: x[:, : (x[0] > 0).sum().item() - 2],
        "repeats": lambda x: x[0].repeat_interleave((x[1] > 0) * 2),
    }
    x = randn(3, 4)
    compiled = check_table(table, x, also=[(-x.abs(),), (x.abs(),)])
    assert compiled.report.executor == "graph"


def test_items_that_are_not_sizes_stay_on_the_graph_executor():
    table = {
        "number": lambda x, k: x * k.item() + x[0, 0].item() / 2,
        "index": lambda x, k: (x[k], x.select(1, k.item())),
    }
    x = randn(3, 4)
    check_table(table, x, torch.tensor(2), also=[(x, torch.tensor(-3))], executor="graph")


@both_executors
def test_assertions_on_data_are_kept(executor):
    def model(x, k):
        torch._check(k.item() > 2)
        return x + 1

    compiled = check(model, randn(3), torch.tensor(3), executor=executor)
    with pytest.raises(roulade.InputError):
        compiled(randn(3), torch.tensor(2))


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4)
        self.register_buffer("h", torch.randn(1, 1, 4))
        self.register_buffer("c", torch.zeros(1, 1, 4), persistent=False)
        self.register_buffer("frames", torch.tensor(0))

    def forward(self, x):
        y, (h, self.c) = self.lstm(x, (self.h, self.c))
        change = h - self.h
        self.h.copy_(h)
        self.frames += x.shape[0]
        return y / self.frames, change


@both_executors
def test_buffers_are_state_until_reset(executor):
    model = seeded(Stream)
    untouched = copy.deepcopy(model)
    shapes = ({0: Dim("T")},)
    compiled = roulade.compile(model, (randn(2, 1, 3),), dynamic_shapes=shapes, executor=executor)
    for _ in range(2):
        eager = copy.deepcopy(untouched).requires_grad_(False)
        for length in 2, 1, 5:
            assert_same(compiled(randn(length, 1, 3)), eager(randn(length, 1, 3)))
        compiled.reset()
    assert_same(dict(model.named_buffers()), dict(untouched.named_buffers()), tolerance=0)


def test_state_of_a_module_that_a_function_uses():
    model, x = seeded(Stream), randn(2, 1, 3)
    eager = copy.deepcopy(model).requires_grad_(False)
    compiled = roulade.compile(lambda x: model(x)[0], (x,))
    for _ in range(2):
        assert_same(compiled(x), eager(x)[0])
    assert type(model.c) is torch.Tensor and model.frames == 0


def test_branches_of_different_extents():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2] * 2, lambda x: x + 1, (x,)).exp()

    assert check(model, torch.ones(5), also=[(-torch.ones(5),)]).report.executor == "graph"

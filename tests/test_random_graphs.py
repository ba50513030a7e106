"""Random programs of operators, views and loops agree with PyTorch, under random schedules.

Each step is written twice, with `roulade.ops` and with torch. Set EXAMPLES to try more programs.
"""

import os

import numpy as np
import torch
from graphs import B, T, any_knobs, close, compiled, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from roulade import ops


def matrix(x, n):
    return normal(x.shape[-1], n) / x.shape[-1] ** 0.5


def gate(split, tanh, x):
    a, b = split(x)
    return tanh(a) * b


def scan_in_torch(x, reverse):
    state, rows = x[0], [None] * len(x)
    for t in range(len(x))[:: -1 if reverse else 1]:
        rows[t] = state = (state * 0.5 + x[t].sigmoid() * x[0].softmax(-1)).tanh()
    return torch.stack(rows)


def scan_in_ops(x, reverse):
    first = ops.select(x, 0, 0)

    def step(state, row):
        after = [ops.tanh(state[0] * 0.5 + ops.sigmoid(row[0]) * ops.softmax(first, -1))]
        return after, after

    return ops.scan(step, [first], [x], x.shape[0], reverse)[1][0]


def written(x, axis, index, row):
    x = x.clone()
    x.select(axis, index).copy_(row)
    return x


def running_in_torch(x, k):
    for t in range(x.shape[k]):
        x = written(x, k, t, (x.select(k, t) + x.select(k, t // 2)).tanh())
    return x


def running_in_ops(x, k):
    def step(t, carried):
        (y,) = carried
        row = ops.tanh(ops.select(y, k, t) + ops.select(y, k, t // 2))
        return [ops.put_row(y, k, t, row)], []

    return ops.for_loop(step, [x], x.shape[k])[0][0]


def static(x, _):
    return isinstance(x.shape[-1], int)


# Name: (with ops, with torch, when it applies). Each takes a value, an earlier one, and an axis.
STEPS = {
    "tanh": (lambda x, y, k: ops.tanh(x), lambda x, y, k: x.tanh()),
    "relu": (lambda x, y, k: ops.relu(x - 0.1), lambda x, y, k: (x - 0.1).relu()),
    "log": (lambda x, y, k: ops.log(x * x + 1), lambda x, y, k: (x * x + 1).log()),
    "add": (lambda x, y, k: x + y, lambda x, y, k: x + y, lambda x, y: x.shape == y.shape),
    "mix": (
        lambda x, y, k: x * ops.reshape(y, x.shape),
        lambda x, y, k: x * y.reshape(x.shape),
        lambda x, y: x.count == y.count,
    ),
    "scale": (lambda x, y, k: x - ops.mean(y), lambda x, y, k: x - y.mean()),
    "move": (lambda x, y, k: ops.move_axis(x, k, 0), lambda x, y, k: x.movedim(k, 0)),
    "swap": (lambda x, y, k: ops.swap_axes(x, k, -1), lambda x, y, k: x.transpose(k, -1)),
    "flip": (lambda x, y, k: x + ops.flip(x, k), lambda x, y, k: x + x.flip(k)),
    "every_other": (
        lambda x, y, k: ops.slice_axis(x, k, step=2),
        lambda x, y, k: x[(slice(None),) * k + (slice(None, None, 2),)],
    ),
    "last": (
        lambda x, y, k: ops.select(x, k, -1),
        lambda x, y, k: x.select(k, -1),
        lambda x, y: x.rank > 2,
    ),
    "merge": (
        lambda x, y, k: ops.reshape(x, (*x.shape[:-2], -1)),
        lambda x, y, k: x.flatten(-2),
        lambda x, y: x.rank > 2,
    ),
    "reverse_shape": (
        lambda x, y, k: ops.reshape(x, x.shape[::-1]),
        lambda x, y, k: x.reshape(x.shape[::-1]),
    ),
    "stack": (
        lambda x, y, k: ops.stack([x, -x], k),
        lambda x, y, k: torch.stack([x, -x], k),
        lambda x, y: x.rank < 4,
    ),
    "concat": (
        lambda x, y, k: ops.concat([x, ops.sigmoid(y)], k),
        lambda x, y, k: torch.cat([x, y.sigmoid()], k),
        lambda x, y: x.shape == y.shape,
    ),
    "pad": (
        lambda x, y, k: ops.pad(x, [(0, 0)] * (x.rank - 2) + [(1, 0), (2, 1)], fill=0.5),
        lambda x, y, k: F.pad(x, (2, 1, 1, 0), value=0.5),
    ),
    "take": (
        lambda x, y, k: ops.take(x, ops.constant([-1, 0, -1]), k),
        lambda x, y, k: x[(slice(None),) * k + ([-1, 0, -1],)],
    ),
    "mean": (lambda x, y, k: ops.mean(x, k, True), lambda x, y, k: x.mean(k, True)),
    "max": (lambda x, y, k: x - ops.max_of(x, k, True), lambda x, y, k: x - x.amax(k, True)),
    "softmax": (lambda x, y, k: ops.softmax(x, k), lambda x, y, k: x.softmax(k)),
    "norm": (
        lambda x, y, k: ops.layer_norm(x, [-1], None, None, 0.1),
        lambda x, y, k: F.layer_norm(x, x.shape[-1:], eps=0.1),
    ),
    "linear": (
        lambda x, y, k: ops.matmul(x, ops.constant(matrix(x, 18 * k + 2))),
        lambda x, y, k: x @ torch.tensor(matrix(x, 18 * k + 2)),
        static,
    ),
    "gram": (
        lambda x, y, k: ops.tanh(ops.matmul(x, ops.swap_axes(x)) * 0.1),
        lambda x, y, k: (x @ x.mT * 0.1).tanh(),
    ),
    "gate": (
        lambda x, y, k: gate(lambda x: ops.split(x, -1, 2), ops.tanh, x),
        lambda x, y, k: gate(lambda x: x.chunk(2, -1), torch.tanh, x),
        lambda x, y: x.shape[-1] % 2 == 0,
    ),
    "shift": (
        lambda x, y, k: ops.slice_axis(x, -1, 1) - ops.slice_axis(x, -1, 0, -1),
        lambda x, y, k: x[..., 1:] - x[..., :-1],
        lambda x, y: static(x, y) and x.shape[-1] > 1,
    ),
    "scan": (lambda x, y, k: scan_in_ops(x, k == 1), lambda x, y, k: scan_in_torch(x, k == 1)),
    "counted": (lambda x, y, k: running_in_ops(x, k), lambda x, y, k: running_in_torch(x, k)),
    "write": (
        lambda x, y, k: ops.put_row(x, k, -1, ops.select(x, k, 0) + ops.mean(y)),
        lambda x, y, k: written(x, k, -1, x.select(k, 0) + y.mean()),
    ),
    "add_at": (
        lambda x, y, k: ops.put(ops.move_axis(x, k, 0), [ops.constant([0, 0])], ops.mean(y), "add"),
        lambda x, y, k: written(x, k, 0, x.select(k, 0) + 2 * y.mean()).movedim(k, 0),
    ),
    "alias": (lambda x, y, k: ops.slice_axis(x, 0, -2), lambda x, y, k: x[-2:]),
}

shapes = st.lists(st.sampled_from([1, 2, 5, 18, T, B]), min_size=2, max_size=3).map(tuple)
back = st.sampled_from([1, 1, 1, 2, 3])
steps = st.tuples(st.sampled_from(list(STEPS)), back, st.integers(1, 5), st.integers(0, 3))


@given(shapes, st.lists(steps, min_size=6, max_size=14), st.integers(0, 1000))
@settings(max_examples=int(os.environ.get("EXAMPLES", 40)), derandomize=True, deadline=None)
def test_random_programs(shape, program, seed):
    taken = []

    def function(x):
        values = [x]
        for name, i, j, axis in program:
            with_ops, with_torch, *applies = STEPS[name]
            i, j = -min(i, len(values)), -min(j, len(values))
            if all(test(values[i], values[j]) for test in applies):
                taken.append((with_torch, i, j, axis % values[i].rank))
                values.append(with_ops(values[i], values[j], axis % values[i].rank))
        return values[::-4]

    knobs = any_knobs(np.random.default_rng(seed)) if seed % 2 else None
    model = compiled(function, shape, knobs=knobs, executor="vm" if seed % 3 == 0 else "graph")
    for sizes in {T: 1, B: 1}, {T: 19, B: 3}, {T: 4, B: 6}:
        x = normal(*(sizes.get(n, n) for n in shape))
        values = [torch.tensor(x)]
        for with_torch, i, j, axis in taken:
            values.append(with_torch(values[i], values[j], axis))
        close(model(x), [value.numpy() for value in values[::-4]])

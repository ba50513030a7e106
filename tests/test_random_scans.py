"""Random recurrences, with work before and after them, against PyTorch. Set EXAMPLES for more."""

import os

import numpy as np
import pytest
import torch
from graphs import T, any_knobs, built, close, normal, program_of
from test_scans import Graphs

from roulade import ops


class Random:
    """Makes the same choices for graphs and for PyTorch. A state has three axes."""

    def __init__(self, m, seed):
        self.m, self.rng = m, np.random.default_rng(seed)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def thinned(self, shape):
        return tuple(self.pick([n, n, 1]) for n in shape)

    def summed(self, x, axis):
        return self.m.unsqueeze(self.pick([self.m.sum, self.m.amax])(x, axis), axis)

    def merged(self, x):
        return self.m.reshape(x, (*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1]))

    def mixed(self, x):
        """Something that broadcasts to the shape of `x`."""
        m, axis, other = self.m, self.pick([-1, -2, -3]), self.pick([-1, -2, -3])
        n = x.shape[axis]
        return self.pick(
            [
                lambda: m.tanh(x),
                lambda: m.reshape(self.merged(x) * self.summed(self.merged(x), -1) / 9, x.shape),
                lambda: x * m.tensor(normal(*self.thinned(x.shape[-3:])) / 2),
                lambda: m.flip(x, [axis]),
                lambda: self.summed(x, axis) / n,
                lambda: m.narrow(x, axis, n - 1, 1),
                lambda: m.swapaxes(x, axis, other) if n == x.shape[other] else x,
                lambda: m.concat([m.narrow(x, axis, 1, n - 1), m.narrow(x, axis, 0, 1)], axis),
                lambda: m.swapaxes(m.sigmoid(m.swapaxes(x, axis, other)), axis, other),
                lambda: (
                    m.matmul(m.narrow(x, -2, 0, 1), m.swapaxes(x, -1, -2)) / x.shape[-1]
                    if x.shape[-1] == x.shape[-2]
                    else x
                ),
            ]
        )()

    def trip(self, states, rows):
        values = [*states, *rows]
        for _ in range(self.rng.integers(1, 5)):
            a, b = self.pick(values), self.mixed(self.pick(values))
            values.append(self.pick([lambda a, b: a * 0.5 + b, lambda a, b: a * b])(a, b))
        after = []
        for state in states:
            news = self.pick(values[-3:]) + self.pick(rows)
            for axis in (k for k in (-1, -2, -3) if state.shape[k] < news.shape[k]):
                news = self.summed(news, axis) / 8
            after.append(self.m.tanh(state * 0.5 + news))
        return after, [self.pick(after), self.pick(values)]


def recurrence(m, seed, count, reverse, *inputs):
    outside, states, (a, b, c) = Random(m, [seed, 1]), inputs[:count], inputs[count:]
    fed = [m.sigmoid(outside.mixed(a) * b), c]

    def step(states, rows):
        return Random(m, [seed, 2]).trip(states, rows)

    if m is Graphs:
        states, stacked = ops.scan(step, states, fed, T, reverse)
    else:
        rows = [None] * len(a)
        for t in range(len(a))[:: -1 if reverse else 1]:
            states, rows[t] = step(states, [x[t] for x in fed])
        stacked = [torch.stack(some) for some in zip(*rows, strict=True)]
    return (
        *states,
        outside.summed(stacked[0] * b, outside.pick([-1, -2, -3])),
        m.swapaxes(stacked[1], 0, 1),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 4))))
def test_a_random_scan(seed):
    random = Random(None, seed)
    shape = [random.pick([2, 3, 3, 17, 17, 40]) for _ in range(3)]
    states = [shape, *(random.thinned(shape) for _ in range(random.pick([0, 1, 2])))]
    rows, settings = [random.thinned(shape) for _ in range(3)], (seed, len(states), seed % 3 == 0)
    program = program_of(
        lambda *inputs: recurrence(Graphs, *settings, *inputs),
        *map(tuple, states),
        *((T, *row) for row in rows),
    )
    model = built(program, knobs=seed % 2 and any_knobs(random.rng))
    for length in 1, 5:
        shapes = [*states, *((length, *row) for row in rows)]
        inputs = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
        expected = recurrence(torch, *settings, *map(torch.tensor, inputs))
        close(model(*inputs), [x.numpy() for x in expected])

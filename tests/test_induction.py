"""Loops whose bodies know their trip as a size."""

import numpy as np
import pytest
from graphs import T, close, compiled, normal

from roulade import ops
from roulade.ir.sizes import ceildiv


def test_the_index_is_a_size_in_views_values_extents_and_inner_trips():
    def function(x):
        def chunk(t, carried):
            part = ops.tanh(ops.slice_axis(x, 0, 4 * t, 4 * t + 4))

            def row(k, total):
                return [total[0] / 2 + ops.select(part, 0, k) * ops.as_value(t + k, "float32")], []

            (total,), _ = ops.for_loop(row, carried, part.shape[0])
            return [total], [total + ops.sum_of(ops.slice_axis(x, 0, 0, t + 1) * 2, 0)]

        return ops.for_loop(chunk, [ops.full((3,), 0, "float32")], ceildiv(T, 4))[1][0]

    model = compiled(function, (T, 3))
    for length in 1, 4, 5, 14:
        x, total, expected = normal(length, 3), 0, []
        for t in range(-(-length // 4)):
            for k, row in enumerate(np.tanh(x[4 * t : 4 * t + 4])):
                total = total / 2 + row * (t + k)
            expected.append(total + 2 * x[: t + 1].sum(0))
        close(model(x), np.stack(expected))


@pytest.mark.parametrize("trips", [None, 5])
def test_a_conditional_loop_has_an_index(trips):
    def function(x):
        def step(t, carried):
            total = carried[1] + ops.as_value(t, "float32")
            return [total < x, total], []

        return ops.for_loop(step, [x > 0, x * 0], trips, conditional=True)[0][1]

    assert compiled(function, ())(np.float32(20)) == (10 if trips else 21)

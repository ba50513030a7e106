"""Random loops mean the same after the loop passes as unrolled. NumPy runs both graphs."""

import numpy as np
import pytest
from graphs import close, normal, program_of

from roulade import ops, pipeline
from roulade.ir import DataDim, If, Loop, Node, Require, Symbol, Value
from roulade.ir.sizes import ceildiv, evaluate, maximum, symbols
from roulade.ir.verify import verify

EXTRA = Symbol("T", 0)
LENGTH = EXTRA.size + 2


def run(graph, inputs, values, sizes):
    def read(x):
        return values[x] if x.data is None else x.data

    values.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        results = run_node(node, list(map(read, node.inputs)), values, sizes)
        values.update(zip(node.outputs, results, strict=True))
    return list(map(read, graph.outputs))


def run_node(node, arrays, values, sizes):
    op = node.op
    if isinstance(op, Loop):
        return run_loop(node, arrays, values, sizes)
    if isinstance(op, If):
        return run(node.bodies[not arrays[0]], [], values, sizes)
    if isinstance(op, Require):
        assert evaluate(op.guard, sizes) >= 0, op.message
        return []
    if isinstance(op, DataDim):
        sizes.update(dict.fromkeys(op.defines(), int(arrays[0])))
        return []
    fixed = Node(op.substitute(sizes), [Value(x.shape, x.dtype.name) for x in arrays])
    fixed.outputs = [Value(*fixed.op.infer(fixed)[0])]
    assert fixed.output.shape == tuple(evaluate(n, sizes) for n in node.output.shape)
    if 0 in fixed.output.shape:
        return [np.empty(fixed.output.shape, fixed.output.dtype)]
    if op.name == "view":  # NumPy checks these indices, and not those of a strided view.
        grid = [np.array(fixed.op.at(index)) for index in np.ndindex(fixed.output.shape)]
        assert all((index >= 0).all() for index in grid)
        return [np.array([arrays[0][tuple(index)] for index in grid]).reshape(fixed.output.shape)]
    return [np.asarray(fixed.op.fold(fixed, *arrays), fixed.output.dtype)]


def run_loop(node, arrays, values, sizes):
    loop, (body,) = node.op, node.bodies
    carried, rows = arrays[: loop.carried], []
    assert not loop.conditional

    def measure():
        for x, array in zip(body.inputs, carried, strict=False):
            for n, actual in zip(x.shape, array.shape, strict=True):
                sizes.update(dict.fromkeys(symbols(n) if n in loop.varying else (), actual))

    for t in range(evaluate(loop.trips, sizes)):
        measure()
        own = sizes | ({loop.index: t} if loop.index else {})
        results = run(body, [*carried, *(x[t] for x in arrays[loop.carried :])], values, own)
        carried = results[: loop.carried]
        rows.append(results[loop.carried :])
    measure()
    return carried + [
        np.array([row[k] for row in rows], x.dtype).reshape([evaluate(n, sizes) for n in x.shape])
        for k, x in enumerate(node.outputs[loop.carried :])
    ]


class Recipe:
    """A loop over x[2, length, 3] that reads and writes at a counter."""

    def __init__(self, seed):
        self.seed = seed
        rng = np.random.default_rng(seed)
        self.stride, self.start = int(rng.choice([1, 1, 2, -1, -2])), int(rng.integers(3))
        self.peeled, self.while_form = rng.integers(2, size=2)
        self.peeled &= self.start < 2

    def first(self, length):
        return self.start if self.stride > 0 else length - 1 - self.start

    def trips(self, length):
        return maximum(ceildiv(length - self.start, abs(self.stride)), 0)

    def step(self, x, i, carried):
        rng = np.random.default_rng([self.seed, 1])
        h, out, grown = carried
        place, weight = ops.known_size(i), ops.constant(normal(3, 3) / 2)
        place = ops.data_dim(i) if place is None else place

        def inner(k, total):
            return [total[0] / 2 + ops.select(window(), 1, k)], []

        def window():
            return ops.slice_axis(x, 1, place, place + 3)

        reads = [
            lambda: ops.select(x, 1, place),
            lambda: ops.select(x, 1, place - 1),
            lambda: ops.take(x, i, 1),
            lambda: ops.take(x, -1 - i, 1),
            lambda: ops.sum_of(ops.take(x, i / 2 + ops.arange(2, dtype=i.dtype), 1), 1),
            lambda: ops.sum_of(ops.tanh(window()), 1),
            lambda: ops.for_loop(inner, [h], window().shape[1])[0][0],
            lambda: ops.broadcast_to(ops.cast(i, "float32"), (2, 3)),
            lambda: ops.cond(i > 1, lambda: [ops.take(x, i - 2, 1)], lambda: [-h])[0],
            lambda: ops.select(out, 1, 0),
            lambda: ops.sum_of(grown, 1),
        ]
        a, b = (reads[k]() for k in rng.integers(len(reads), size=2))
        h = ops.tanh(ops.matmul(a, weight) + ops.matmul(h, weight) * b)
        y = ops.matmul(h, weight) if rng.integers(2) else h
        mask = ops.equal(ops.positions(out.shape, 1), ops.cast(i, "int64"))
        writes = [
            lambda: ops.put_row(out, 1, place, y),
            lambda: ops.put_row(
                out, 0, 1, ops.put_row(ops.select(out, 0, 1), 0, place, ops.select(y, 0, 0))
            ),
            lambda: ops.swap_axes(ops.put(ops.swap_axes(out, 0, 1), [i], y), 0, 1),
            lambda: ops.put(out, [ops.arange(2), i], y),
            lambda: ops.swap_axes(ops.put(ops.swap_axes(out, 0, 1), [i], y, "add"), 0, 1),
            lambda: ops.where(mask, ops.unsqueeze(y, 1), out),
        ]
        part = window() if rng.integers(3) == 0 else ops.unsqueeze(y, 1)
        grown = ops.concat([grown, part][:: rng.choice([1, -1])], 1)
        return [h, writes[rng.integers(len(writes))](), grown]

    def starts(self, x):
        return [ops.full((2, 3), 1, "float32"), x * 2, ops.narrow(x, 1, 0, self.start)]

    def unrolled(self, x):
        carried = self.starts(x)
        for t in range(self.trips(x.shape[1])):
            i = ops.constant(self.first(x.shape[1]) + self.stride * t, "int32")
            carried = self.step(x, i, carried)
        return carried

    def looped(self, x):
        i, carried = ops.as_value(self.first(LENGTH), "int32"), self.starts(x)
        if self.peeled:
            i, carried = i + self.stride, self.step(x, i, carried)

        def trip(_, values):
            return [values[0] + self.stride, *self.step(x, values[0], values[1:])], []

        def tested(t, values):
            after = trip(t, values)[0]
            return goes_on(after[0]), after, []

        def goes_on(i):
            return (i >= 0) & (i < LENGTH)

        if self.while_form:
            return ops.while_loop(tested, goes_on(i), [i, *carried])[0][1:]
        return ops.for_loop(trip, [i, *carried], self.trips(LENGTH) - int(self.peeled))[0][1:]


@pytest.mark.parametrize("seed", range(40))
def test_the_passes_keep_what_a_loop_computes(seed):
    recipe = Recipe(seed)
    graph = program_of(recipe.looped, (2, LENGTH, 3)).graph
    for stage in pipeline.PASSES:
        stage(graph)
        verify(graph)
    for length in 2, 3, 6:
        x = normal(2, length, 3)
        expected = run(program_of(recipe.unrolled, x).graph, [x], {}, {})
        close(run(graph, [x], {}, {EXTRA: length - 2}), expected)

"""Loops whose bodies know their trip as a size."""

import operator
from functools import partial, reduce

import numpy as np
import pytest
from graphs import B, T, close, compiled, normal, program_of

import roulade
from roulade import ops, pipeline
from roulade.ir import Loop, Value
from roulade.ir.sizes import ceildiv, evaluate
from roulade.partition import Kernel


def differ(a, b):
    return ~ops.equal(a, b) if isinstance(a, Value) else a != b


COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, differ]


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


def loops_of(program):
    """Those that have become one kernel too."""
    nodes = program.graph.walk()
    nodes = (n.op.task.graph.nodes[-1] if isinstance(n.op, Kernel) else n for n in nodes)
    return [node for node in nodes if isinstance(node.op, Loop)]


def kernels_in(graph):
    return [node.op.task.name.split("[")[0] for node in graph.nodes if isinstance(node.op, Kernel)]


def lowered(function, *inputs):
    program = program_of(function, *inputs)
    pipeline.lower(program)
    return program


def counting(first, stride, goes_on, x):
    """`while goes_on(i): x, i = sin(x), i + stride`."""

    def step(_, carried):
        i = carried[0] + stride
        return goes_on(i), [i, ops.apply("sin", carried[1])], []

    return ops.while_loop(step, goes_on(first), [first, x])[0]


def test_a_trip_count_is_right_or_the_loop_stays_conditional():
    rng, counted = np.random.default_rng(0), 0
    for _ in range(300):
        dtype = str(rng.choice(["int8", "uint8", "int16", "uint32", "int32", "int64"]))
        low = int(rng.choice([0, 110, 240] if dtype[0] == "u" else [-12, 110]))
        start, *ends = (np.array(low + n).astype(dtype) for n in rng.integers(0, 17, 3))
        stride = np.array(rng.choice([-3, -1, 1, 1, 2, 5])).astype(dtype)
        tests = list(zip(rng.choice(COMPARISONS, rng.integers(1, 3)), ends, strict=False))

        def goes_on(i, wrap=np.asarray, tests=tests):
            return reduce(operator.and_, (test(i, wrap(end)) for test, end in tests))

        i, trips = start[None], 0
        while trips < 1000 and goes_on(i):
            i, trips = i + stride, trips + 1
        if trips == 1000:
            continue
        first, stride = ops.constant(start), ops.constant(stride)
        loop = partial(counting, first, stride, partial(goes_on, wrap=ops.constant))
        graph = program_of(loop, (3,)).graph
        found = [node.op for node in graph.nodes if isinstance(node.op, Loop)]
        if found and found[0].conditional:
            assert dtype not in ("int32", "int64")
            continue
        counted += trips > 1
        assert [loop.trips for loop in found] == [trips] * (trips > 1)
        assert ops.known(graph.outputs[0]) == i
    assert counted > 30


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_counter_may_start_and_end_at_data(dtype):
    def function(first, end, most, x):
        return counting(first, 1, lambda i: (i < end) & ~ops.equal(i, most), x)

    scalars = [Value((), dtype) for _ in range(3)]
    assert not loops_of(program_of(function, *scalars, ()))[0].op.conditional
    model, top = compiled(function, *scalars, ()), np.iinfo(dtype).max
    for given in (2, 6, 0), (6, 2, 9), (-5, top, 3), (top - 2, top, 0), (4, 9, 4):
        i, x = given[0], np.float32(1)
        while i < given[1] and i != given[2]:
            i, x = i + 1, np.sin(x)
        close(model(*np.array(given, dtype), np.float32(1)), [i, x])


def test_what_only_starts_like_a_counter_is_carried():
    def function(x):
        def step(t, carried):
            doubled, total, flag = carried
            return [doubled * 2, total + t, ~flag], []

        return [x, *ops.for_loop(step, list(map(ops.constant, (1, 0, True))), T)[0]]

    close(compiled(function, (T,))(normal(5))[1:], [32, 10, False])


READS = {
    "select": (lambda x, t: ops.select(x, 1, t), lambda x, t: x[:, t]),
    "gather": (lambda x, t: ops.take(x, ops.as_value(t, "int32"), 1), lambda x, t: x[:, t]),
    "from the end": (lambda x, t: ops.take(x, ~ops.as_value(t, "int64"), 1), lambda x, t: x[:, ~t]),
    "wrapping": (lambda x, t: ops.select(x, 1, t - 1), lambda x, t: x[:, t - 1]),
    "halved": (lambda x, t: ops.select(x, 1, t // 2), lambda x, t: x[:, t // 2]),
}


@pytest.mark.parametrize("read", READS)
def test_a_matmul_with_what_the_index_picks_leaves_the_loop(read):
    a, b = normal(4, 4), normal(4, 4, seed=1) / 2

    def function(x, h):
        def step(t, carried):
            given = ops.matmul(READS[read][0](x, t), ops.constant(a))
            return [ops.tanh(given + ops.matmul(carried[0], ops.constant(b)))], []

        return ops.for_loop(step, [h], T)[0][0]

    body = loops_of(lowered(function, (2, T, 4), (2, 4)))[-1].bodies[0]
    assert kernels_in(body) == ["matmul_add_tanh"]
    model = compiled(function, (2, T, 4), (2, 4))
    for length in 1, 5:
        x, h = normal(2, length, 4), normal(2, 4)
        expected = reduce(lambda h, t: np.tanh(READS[read][1](x, t) @ a + h @ b), range(length), h)
        close(model(x, h), expected)


def test_an_index_out_of_range_fails_only_if_a_trip_reaches_it():
    def function(x, n):
        def step(t, carried):
            return [carried[0] + ops.exp(ops.take(x, ops.as_value(2 * t + 3, "int64")))], []

        return ops.for_loop(step, [ops.constant(0, "float32")], ops.data_dim(n))[0][0]

    model, x = compiled(function, (T,), Value((), "int64")), normal(6)
    close(model(x, np.array(2)), np.exp(x[3::2]).sum())
    assert model(x[:1], np.array(0)) == 0
    with pytest.raises(roulade.InputError, match="out of range"):
        model(x, np.array(3))


@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize(("start", "stride"), [(0, 1), (2, 1), (6, -1), (0, 2)])
def test_rows_written_side_by_side_are_a_scan_output(start, stride, scatters):
    def function(out, n):
        def step(t, carried):
            h, place = ops.tanh(carried[1] + 1), start + stride * t
            if scatters:
                rows = ops.put(
                    ops.swap_axes(carried[0]), [ops.as_value(place, "int64")], h, wrap=False
                )
                return [ops.swap_axes(rows), h], []
            before = ops.narrow(carried[0], 1, 0, place)
            after = ops.narrow(carried[0], 1, place + 1, 6 - place)
            return [ops.concat([before, ops.unsqueeze(h, 1), after], 1), h], []

        return ops.for_loop(step, [out, ops.select(out, 1, 0)], ops.data_dim(n))[0][0]

    inputs = (3, 7), Value((), "int64")
    assert loops_of(lowered(function, *inputs))[0].op.carried == abs(stride)
    model = compiled(function, *inputs)
    for trips in 0, 1, 4:
        expected, h = normal(3, 7), normal(3, 7)[:, 0]
        for t in range(trips):
            expected[:, start + stride * t] = h = np.tanh(h + 1)
        close(model(normal(3, 7), np.array(trips)), expected)


@pytest.mark.parametrize("length", [16384, 512 * T])
@pytest.mark.parametrize(("weigh", "width"), [(ops.log_softmax, 512), (ops.softmax, 16)])
def test_attention_in_chunks_keeps_one_chunk_of_scores(length, weigh, width):
    """True attention is one kernel, which stores no more than its result."""

    def function(q, k):
        def step(t, _):
            scores = ops.matmul(ops.narrow(q, 0, 512 * t, 512), ops.swap_axes(k))
            return [], [ops.matmul(weigh(scores, -1), k)]

        return ops.for_loop(step, [], length // 512)[1][0]

    program = lowered(function, (length, 16), (length, 16))
    sizes = (x.count for node in program.graph.walk() for x in node.outputs)
    assert max(evaluate(size, dict.fromkeys(T.symbols, 32)) for size in sizes) == width * 16384


@pytest.mark.parametrize(("length", "batch"), [(10**6, 64), (T, B)])
def test_a_cells_gates_are_hoisted_at_any_length(length, batch):
    weights = ops.Weights(ops.constant(normal(256, 1)), ops.constant(normal(256, 64)))

    def function(x, h):
        return ops.recur(ops.lstm_cell(weights), x, [h, h])[1]

    (loop,) = loops_of(lowered(function, (length, batch, 1), (batch, 64)))
    assert len(kernels_in(loop.bodies[0])) == 1


@pytest.mark.parametrize("peeled", [1, 2])
def test_first_trips_that_equal_the_body_go_back_into_the_loop(peeled):
    a, b = (ops.constant(normal(4, 4, seed=k)) for k in range(2))

    def function(x, first_weight=b):
        def step(t, carried, weight=b):
            h = ops.tanh(ops.matmul(ops.select(x, 0, t), a) + ops.matmul(carried[0], weight))
            return [h, carried[1] + h], [ops.matmul(h, a)]

        carried, rows = [ops.full((2, 4), 1, "float32"), ops.constant(0, "float32")], []
        for t in range(peeled):
            carried, (row,) = step(t, carried, first_weight)
            rows.append(ops.unsqueeze(row, 0))
        last, (rest,) = ops.for_loop(lambda t, c: step(t + peeled, c), carried, T)
        return *last, ops.concat([*rows, rest], 0)

    program = lowered(function, (T + peeled, 2, 4))
    assert [loop.op.trips for loop in loops_of(program)] == [T + peeled]
    assert sum(name.startswith("matmul") for name in kernels_in(program.graph)) == 2
    other = lowered(partial(function, first_weight=a), (T + peeled, 2, 4))
    assert [loop.op.trips for loop in loops_of(other)] == [T]


@pytest.mark.parametrize("carries", [False, True])
def test_an_integer_that_wraps_is_no_size(carries):
    def function(x):
        def step(t, carried):
            state = carried[0] if carries else ops.as_value(t, "int32") * 1_500_000_001
            (sign,) = ops.cond(state < 0, lambda: [ops.constant(-1)], lambda: [ops.constant(1)])
            return [state + 1_500_000_001], [sign]

        return ops.for_loop(step, [ops.constant(0, "int32")], T)[1][0]

    states = np.arange(6, dtype="int32") * 1_500_000_001
    close(compiled(function, (T,))(normal(6)), np.where(states < 0, -1, 1))

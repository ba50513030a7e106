"""Loops, branches and sizes that depend on data, on both executors."""

import numpy as np
import pytest
from graphs import T, close, compiled, normal

import roulade
from roulade import ops
from roulade.ir import Value

both = pytest.mark.parametrize("executor", ["graph", "vm"])
INTEGER, TRUE = Value((), "int64"), ops.constant(True)


@both
@pytest.mark.parametrize("reverse", [False, True])
def test_carried_values_may_swap_repeat_and_come_from_slices(executor, reverse):
    def step(carried, slices):
        a, b, c, d, e = carried
        total = a + c * slices[0]
        return [b, total, slices[0], d, total], [total, e, slices[0], total]

    def function(first, xs):
        last, stacks = ops.scan(step, [first, -first, first, first, first], [xs], T, reverse)
        return last + stacks

    model = compiled(function, (3,), (T, 3), executor=executor)
    for trips in 1, 2, 9:
        first, xs = normal(3), normal(trips, 3)
        carried, rows = [first, -first, first, first, first], [None] * trips
        for t in range(trips)[:: -1 if reverse else 1]:
            carried, rows[t] = step(carried, [xs[t]])
        close(model(first, xs), carried + [np.stack(stack) for stack in zip(*rows, strict=True)])


@both
def test_loops_nest_and_read_outer_values(executor):
    def function(x, scale):
        doubled = scale * 2

        def outer(carried, slices):
            def inner(total, element):
                return [total[0] * doubled + element[0] * carried[0]], []

            (total,), _ = ops.scan(inner, carried, slices, 4)
            return [ops.tanh(total)], [total]

        return ops.scan(outer, [scale], [x], T)[1][0]

    x, scale = normal(5, 4, 3), normal(3) / 2
    state, expected = scale, []
    for matrix in x:
        total = state
        for row in matrix:
            total = total * scale * 2 + row * state
        expected.append(total)
        state = np.tanh(total)
    close(compiled(function, (T, 4, 3), (3,), executor=executor)(x, scale), np.stack(expected))


@both
def test_a_loop_ends_at_its_condition_or_its_limit(executor):
    def step(trip, carried):
        (n,) = carried
        after = ops.where(ops.equal(ops.fmod(n, 2), 0), n / 2, n * 3 + 1)
        return after > 1, [after], []

    def function(n, limit):
        return ops.while_loop(step, n > 1, [n], limit)[0][0]

    model = compiled(function, INTEGER, Value((), "int64"), executor=executor)
    assert [model(27, limit) for limit in (0, 1, 2, 110, 111, 10**12)] == [27, 82, 41, 2, 1, 1]
    assert model.report.loops[0].trips is None


@both
def test_only_the_branch_taken_runs(executor):
    def function(table, index):
        return ops.cond(
            index < 4, lambda: [ops.take(table, index)], lambda: [ops.sum_of(table, 0)]
        )[0]

    table = normal(4, 3)
    model = compiled(function, table, INTEGER, executor=executor)
    close(model(table, 2), table[2])
    close(model(table, 99), table.sum(0))
    with pytest.raises(roulade.InputError, match="index -5 is out of range for an axis of 4"):
        model(table, -5)
    close(model(table, -1), table[3])


@both
def test_what_can_fail_stays_in_a_loop_that_does_not_run(executor):
    def function(x, divisor):
        return ops.while_loop(lambda _, v: (TRUE, [v[0] + x / divisor], []), x > 0, [x], 3)[0][0]

    model = compiled(function, INTEGER, Value((), "int64"), executor=executor)
    assert (model(-4, 0), model(8, 2)) == (-4, 20)
    with pytest.raises(roulade.InputError, match="divided by zero"):
        model(8, 0)


@both
def test_a_rule_about_sizes_is_checked_at_each_call(executor):
    model = compiled(lambda x: ops.reshape(x, (-1, 4)), (T,), executor=executor)
    assert model(normal(8)).shape == (2, 4)
    with pytest.raises(roulade.InputError, match=r"cannot be reshaped.*T is 6"):
        model(normal(6))


def counting(limit):
    """Its condition is no plain count, so the number of rows is not known beforehand."""
    return ops.while_loop(lambda t, _: (t * t >= 0, [], [t * 3]), TRUE, [], limit)[1][0]


def test_a_stack_grows_for_a_million_trips():
    model = compiled(counting, INTEGER)
    assert model.report.executor == "graph"
    assert model.report.reason == "loop gives a size that depends on data"
    for trips in 0, 5, 1_000_000, 2:
        np.testing.assert_array_equal(model(trips), np.arange(trips) * 3)


def test_a_carried_tensor_grows_in_place_for_a_million_trips():
    def step(trip, carried):
        (tokens,) = carried
        following = ops.fmod(ops.slice_axis(tokens, 1, -1) * 5 + 3, 1009)
        return TRUE, [ops.concat([tokens, following], 1)], []

    start = np.array([[4, 7]])
    model = compiled(lambda x, n: ops.while_loop(step, TRUE, [x], n)[0][0], start, INTEGER)
    expected = [4, 7]
    for _ in range(1_000_000):
        expected.append((expected[-1] * 5 + 3) % 1009)
    for trips in 3, 0, 1_000_000:
        np.testing.assert_array_equal(model(start, trips), [expected[: trips + 2]])


@both
def test_carried_tensors_may_change_shape_in_any_way(executor):
    def step(carried, slices):
        keys, a, b = carried
        keys = ops.concat([keys, ops.unsqueeze(slices[0], 1)], 1)
        seen = ops.sum_of(ops.softmax(keys, 1) * keys, 1) + ops.arange(1, a.shape[0], "float32")
        return [keys, ops.slice_axis(b, 0, 1), a], [seen]

    def function(xs, a, b):
        last, stacks = ops.scan(step, [ops.full((2, 0), 0, "float32"), a, b], [xs], T)
        return last + stacks

    model = compiled(function, (T, 2), (9,), (4,), executor=executor)
    for trips in 1, 4, 40:
        xs, first, second = normal(trips, 2), normal(9), normal(4)
        a, b, seen = first, second, []
        for t in range(1, trips + 1):
            seen.append((np.exp(xs[:t]) * xs[:t]).sum(0) / np.exp(xs[:t]).sum(0) + len(a))
            a, b = b[1:], a
        close(model(xs, first, second), (xs.T, a, b, np.stack(seen)))


@both
def test_sizes_from_data_flow_through_kernels(executor, tmp_path):
    weight = normal(6, 20)

    def function(x):
        rows = ops.take(x, ops.select(ops.nonzero(ops.sum_of(x, 1) > 0), 1, 0))
        y = ops.matmul(rows, ops.constant(weight))
        return ops.softmax(y, 0), ops.sum_of(y, 0), ops.matmul(ops.swap_axes(y), y)

    compiled(function, (T, 6), executor=executor).export(tmp_path / "masked.so")
    model = roulade.load(tmp_path / "masked.so")
    for x in normal(50, 6), -np.ones((3, 6), "f"), normal(9, 6):
        y = x[x.sum(1) > 0] @ weight
        close(model(x), (np.exp(y) / np.exp(y).sum(0), y.sum(0), y.T @ y))


@both
def test_sorting_and_scattering(executor):
    def function(x, rows):
        return *ops.sort(x, 1, descending=True), ops.put(x, [rows], ops.take(x, rows), "add")

    x, rows = np.round(normal(5, 37)), np.array([1, -1, 1])
    order, added = np.argsort(-x, 1, kind="stable"), x.copy()
    np.add.at(added, rows, x[rows])
    model = compiled(function, x, rows, executor=executor)
    close(model(x, rows), (np.take_along_axis(x, order, 1), order, added))


@both
def test_branches_may_give_any_extents(executor):
    def function(x, flag):
        def positive():
            return [ops.take(x, ops.select(ops.nonzero(x > 0), 1, 0)), x]

        picked, other = ops.cond(flag, positive, lambda: [ops.concat([x, x], 0), x + 1])
        return picked * 2, other, ops.as_value(picked.shape[0], "int64")

    model = compiled(function, (T,), Value((), "bool"), executor=executor)
    for x in normal(7), normal(300), -np.ones(2, "f"):
        close(model(x, True), (x[x > 0] * 2, x, np.int64((x > 0).sum())))
        close(model(x, False), (np.tile(x, 2) * 2, x + 1, np.int64(2 * len(x))))


def test_only_the_extent_of_a_branchs_result_may_be_needed():
    def function(x, flag):
        (y,) = ops.cond(flag, lambda: [ops.ravel(ops.nonzero(x > 0))], lambda: [ops.arange(9)])
        return ops.as_value(y.shape[0], "int64")

    model = compiled(function, (4,), Value((), "bool"))
    assert [model(np.float32([1, -1, 1, 1]), flag) for flag in (True, False)] == [3, 9]


def test_a_branch_on_sizes_leaves_the_results_extents_to_the_inputs():
    def function(x):
        def square():  # Far too large, and never computed, where `x` is long.
            y = ops.copy(ops.broadcast_to(x, (T, T, T)))
            return [ops.sum_of(ops.softmax(y, 0) * y, (0, 1))]

        short = ops.as_value(T, "int64") < 10
        return ops.cond(short, square, lambda: [ops.slice_axis(x, 0, 10)])[0]

    model = compiled(function, (T,))
    assert model.report.reason == "all sizes follow from the inputs'"
    for x in normal(3), normal(1 << 22), normal(9), normal(10):
        close(model(x), x * len(x) if len(x) < 10 else x[10:])


@both
def test_a_size_that_is_too_large_is_refused(executor):
    def function(n):
        side = ops.data_dim(n)
        return ops.arange(side), ops.sum_of(ops.full((side, side, side), 1, "int64") * n)

    model = compiled(function, INTEGER, executor=executor)
    for n in 2**22, 2**40, 2**61, 2**63 - 1:
        with pytest.raises(roulade.RouladeError, match=r"limit of 2\^40"):
            model(n)
    close(model(3), (np.arange(3), np.int64(81)))


def test_a_size_that_is_too_large_is_refused_as_soon_as_it_is_known():
    for side in 10**6, 2**31, 2**40:
        with pytest.raises(roulade.UnsupportedError, match="the limit is 1,099,511,627,776"):
            compiled(lambda x, n=side: -ops.broadcast_to(x, (n, n)), (1,))
    model = compiled(lambda x: ops.sum_of(ops.broadcast_to(x, (T, T, T, T)) * 2), (T,))
    with pytest.raises(roulade.RouladeError, match=r"limit of 2\^40"):
        model(np.ones(1 << 16, "f"))  # 2^64 elements, which would wrap to none.
    assert model(np.ones(2, "f")) == 32

"""A write costs what it changes, and a call that fails changes nothing."""

import copy
from collections import defaultdict

import numpy as np
import onnx
import pytest
import torch
from graphs import T, built, close, compiled, normal, program_of, stateful
from torch import nn

import roulade
from roulade import ops
from roulade.backend import library
from roulade.backend.host import statements as st
from roulade.ir import Symbol, Value
from roulade.ir.sizes import evaluate
from roulade.ops.updates import Update

INTEGER, FLAG, TRUE = (lambda: Value((), "int64")), (lambda: Value((), "bool")), ops.constant(True)
ROWS = 16384


@pytest.fixture
def hosts(monkeypatch):
    """The host programs that have been built."""
    found, lower = [], library.lower

    def kept(host):
        found.extend(host.methods.values())
        return host

    monkeypatch.setattr(library, "lower", lambda *args: kept(lower(*args)))
    return found


def costs_a_row(statements):
    """Whether no statement moves more than 4 KB, even at large sizes. Indices may be hoisted."""
    moved = []
    for x in st.walk(statements):
        if isinstance(x, st.Copy) or (isinstance(x, st.Remember) and not x.part):
            moved.append(x.nbytes)
        elif isinstance(x, st.Call) and x.task.graph.outputs[0].dtype != "int64":
            anchor = x.task.anchor
            moved.append(
                4 * anchor.inputs[1].count if isinstance(anchor.op, Update) else x.elements
            )
    return all(evaluate(nbytes, defaultdict(lambda: 9999)) <= 4096 for nbytes in moved)


def loop_of(host):
    return next(x.body for x in host.body if isinstance(x, st.While))


def logs(host):
    return any(isinstance(x, st.Remember) for x in st.walk(host.body))


class Cache(nn.Module):
    def __init__(self, shape, write):
        super().__init__()
        self.register_buffer("cache", torch.zeros(shape))
        self.write = write

    def forward(self, x, i, j):
        self.write(self.cache, x, i)
        return self.cache.take(j * 8 + 2)


def nested(cache, x, i):
    for layer in range(2):
        cache[layer, 0][:, i] = x[layer]
        cache[layer, 1][:, i] = cache[layer, 0][:, i] + 1


def delay(cache, x, i):
    old = cache[7].clone()
    cache[7] = x[0]
    cache[9] = old * 2 + cache[7]


def at_item(cache, x, i):
    place = i.item()
    torch._check(place >= 0)
    torch._check(place < ROWS - 2)
    cache[place] = x[0]
    cache.narrow(0, place + 1, 2).copy_(x)


PLAIN, HEADS = (ROWS, 8), (1, 2, ROWS, 8)
WRITES = {
    "row": (PLAIN, lambda c, x, i: c[5].copy_(x[0] + c[5])),
    "rows": (PLAIN, lambda c, x, i: c[-2:].add_(x)),
    "stepped": (PLAIN, lambda c, x, i: c[3:100:50].copy_(x)),
    "box": (HEADS, lambda c, x, i: c[:, :, 3, 2:6].add_(x[:, :4])),
    "index_put": (HEADS, lambda c, x, i: c.__setitem__((..., i, slice(None)), x.view(1, 2, 1, 8))),
    "accumulate": (PLAIN, lambda c, x, i: c.index_put_((i.repeat(2),), x, accumulate=True)),
    "index_copy": (HEADS, lambda c, x, i: c.index_copy_(2, i, x.view(1, 2, 1, 8))),
    "scatter": (HEADS, lambda c, x, i: c.scatter_(2, i.expand(1, 2, 1, 8), x.view(1, 2, 1, 8))),
    "two_indices": ((2, 4, ROWS, 8), lambda c, x, i: c.__setitem__((i % 2, slice(2), i), x)),
    "transposed": ((8, ROWS), lambda c, x, i: c.t().index_copy_(0, i, x[:1])),
    "flat": ((ROWS * 8,), lambda c, x, i: c.view(-1, 8)[3:5].copy_(x)),
    "layers": ((2, 2, 1, ROWS, 8), nested),
    "old_row_read_later": (PLAIN, delay),
    "item": (PLAIN, at_item),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_state_costs_its_row_and_is_undone_if_the_call_fails(name, hosts, tmp_path):
    eager = Cache(*WRITES[name])
    read = torch.tensor([3, 4, 5, 7, 9, 11, 12, -1, ROWS // 8, 3 * ROWS // 8])
    arguments = torch.randn(2, 8), torch.tensor([3]), read
    model = roulade.compile(copy.deepcopy(eager), arguments)
    assert costs_a_row(hosts[0].body)
    for place in 3, 11, 3, 0:
        x, i = torch.randn(2, 8), torch.tensor([place])
        with pytest.raises(roulade.InputError, match="out of range"):
            model(x * 9, i + 1, read + 99 * ROWS)
        close(model(x, i, read), eager(x, i, read).numpy())
        close(model.contexts.save_state()[0], eager.cache.numpy())
    model.export(tmp_path / "cache.so")
    assert (tmp_path / "cache.so").stat().st_size < 200_000
    model.reset()
    assert not model.contexts.save_state()[0].any()


def test_layers_that_are_alike_keep_their_own_caches(hosts):
    def function(x, i, *caches):
        written = []
        for cache in caches:
            written.append(ops.put(cache, [i], x))
            x = ops.tanh(ops.matmul(ops.take(written[-1], i), ops.constant(weight)))
        return x, *written

    weight, x = normal(8, 8), normal(8)
    first = [np.zeros(PLAIN, "f") for _ in range(5)]
    model = stateful(function, [(8,), INTEGER()], [PLAIN] * 5, first)
    assert costs_a_row(hosts[0].body)
    for _ in first:
        x = np.tanh(x @ weight)
    close(model(normal(8), 4)[0], x)


def test_writes_after_all_that_can_fail_need_no_log(hosts):
    def function(x, i, cache):
        cache = ops.put(cache, [i], x)
        return ops.sum_of(cache, 0), cache

    model = stateful(function, [(8,), INTEGER()], [PLAIN], [np.ones(PLAIN, "f")])
    assert costs_a_row(hosts[0].body) and not logs(hosts[0])
    with pytest.raises(roulade.InputError):
        model(normal(8), ROWS)
    close(model(normal(8), 5)[0], normal(8) + ROWS - 1)


def test_an_old_value_that_is_needed_is_kept():
    def function(x, i, cache):
        new = ops.put(cache, [i], x)
        return cache - new, ops.put(new, [i + 1], x), new

    first = normal(2000, 8)
    model = stateful(function, [(8,), INTEGER()], [first], [first.copy()])
    for i in 1, 7, 1:
        x, old = normal(8, seed=i), first.copy()
        first[i] = x
        other = first.copy()
        other[i + 1] = x
        close(model(x, i), (old - first, other))


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_state_goes_through_branches_and_loops_uncopied(executor, hosts):
    def function(x, flag, n, j, cache, idle):
        def fill():
            def step(t, carried):
                return TRUE, [ops.put(carried[0], [ops.fmod(t, 100)], x, "add")], []

            return [*ops.while_loop(step, TRUE, [cache], n)[0], idle]

        cache, idle = ops.cond(flag, fill, lambda: [cache, idle])
        return ops.take(cache, j) + ops.take(idle, j), cache, idle

    inputs, first = [(8,), FLAG(), INTEGER(), INTEGER()], [np.zeros(PLAIN, "f"), normal(*PLAIN)]
    model, x = stateful(function, inputs, [PLAIN] * 2, first, executor=executor), np.ones(8, "f")
    assert costs_a_row(hosts[0].body)
    close(model(x, True, 250, 3)[0], 3 + first[1][3])
    for trips in 5, 100_000:  # The log of the second would be larger than the state.
        with pytest.raises(roulade.InputError):
            model(x, True, trips, ROWS)
    close(model(x, False, 250, 3)[0], 3 + first[1][3])
    close(model(x, True, 1, 60)[0], 2 + first[1][60])


def test_a_branch_may_replace_what_the_other_updates():
    def function(x, flag, j, a, b):
        a, b = ops.cond(
            flag, lambda: [ops.put(a, [j], x), ops.put(b, [j], -x)], lambda: [b, a * 0.5]
        )
        return ops.take(a, j * j), a, b

    a, b = normal(900, 8), normal(900, 8, seed=1)
    model = stateful(function, [(8,), FLAG(), INTEGER()], [a, b], [a.copy(), b.copy()])
    for k, flag in enumerate([True, False, False, True, False]):
        with pytest.raises(roulade.InputError):
            model(normal(8), flag, 100)
        x = normal(8, seed=k)
        model(x, flag, k)
        if flag:
            a[k], b[k] = x, -x
        else:
            a, b = b, a * 0.5
        close(model.contexts.save_state(), [a, b])


def test_a_written_argument_is_updated_where_it_lies(hosts):
    def function(cache, x, i, j):
        cache = ops.put(cache, [i], x)
        return ops.take(cache, j), cache

    program = program_of(function, (T, 8), (8,), INTEGER(), INTEGER())
    program.written = {1: 0}
    model, cache = built(program), normal(50, 8)
    assert costs_a_row(hosts[0].body)
    with pytest.raises(roulade.InputError):
        model(cache, normal(8), 4, 50)
    close(cache, normal(50, 8))
    close(model(cache, normal(8), 4, 4)[0], normal(8))
    close(cache[3:5], np.stack([normal(50, 8)[3], normal(8)]))


def test_a_carried_table_is_updated_in_place(hosts):
    def function(table):
        def step(t, carried):
            (x,) = carried
            row = ops.tanh(ops.select(x, 1, t) + ops.select(x, 1, 0))
            return [ops.put_row(x, 1, t + 1, row)], []

        return ops.for_loop(step, [table], T - 1)[0][0]

    model = compiled(function, (3, T, 5))
    assert costs_a_row(loop_of(hosts[0]))
    for length in 1, 2, 40:
        table, expected = normal(3, length, 5), normal(3, length, 5)
        for t in range(length - 1):
            expected[:, t + 1] = np.tanh(expected[:, t] + expected[:, 0])
        close(model(table), expected)
        close(table, normal(3, length, 5))


def test_scatter_nd_updates_a_computed_tensor_in_place(hosts):
    text = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[3000, 8] x, int64[1, 1] i, float[1, 8] u) => (float[3000, 8] y) {
        a = Neg(x)  b = ScatterND(a, i, u)  y = ScatterND <reduction = "add"> (b, i, u) }"""
    model, expected = roulade.compile(onnx.parser.parse_model(text)), -normal(3000, 8)
    expected[9] = 2 * normal(1, 8)
    close(model(normal(3000, 8), np.array([[9]]), normal(1, 8)), expected)
    large = [x for x in st.walk(hosts[0].body) if not costs_a_row([x])]
    assert [x.task.name for x in large] == ["neg[3000x8]"]


@pytest.mark.parametrize("axis", [0, 2, 3])
def test_a_carried_cache_grows_under_a_condition_along_any_axis(axis, hosts):
    def function(cache, n):
        def step(t, carried):
            (x,) = carried
            row = ops.slice_axis(x, axis, -1) + 1
            grown = ops.cond(ops.fmod(t, 3) > 0, lambda: [ops.concat([x, row], axis)], lambda: [x])
            return TRUE, grown, []

        return ops.while_loop(step, TRUE, [cache], n)[0][0]

    first = np.round(normal(2, 2, 2, 2) * 9)
    model = compiled(function, first, INTEGER())
    for trips in 0, 5, 300_000, 3:
        steps = np.arange(1, trips * 2 // 3 + 1).reshape(-1, *[1] * (3 - axis))
        close(model(first, trips), np.concatenate([first, first.take([1], axis) + steps], axis))
    copies = [x for x in st.walk(loop_of(hosts[0])) if isinstance(x, st.Copy)]
    assert costs_a_row(copies)


def test_an_inner_loop_appends_to_what_the_outer_one_carries(hosts):
    def function(counts, tokens):
        def emit(_, carried):
            return TRUE, [ops.concat([carried[0], ops.slice_axis(carried[0], 1, -1) + 1], 1)], []

        def frame(carried, count):
            return ops.while_loop(emit, TRUE, carried, count[0])[0], []

        return ops.scan(frame, [tokens], [counts], T)[0][0]

    start, counts = np.array([[0], [10]]), np.arange(100_000) % 3
    model = compiled(function, Value((T,), "int64"), start)
    assert costs_a_row(loop_of(hosts[0]))
    close(model(counts, start), start + np.arange(counts.sum() + 1))


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_state_grows_from_call_to_call(executor, hosts):
    def function(new, j, keys):
        keys = ops.concat([keys, new], 2)
        return ops.take(keys, j, 2), ops.sum_of(keys, 2), keys

    state, first = (2, 3, Symbol("length", 0).size, 4), normal(2, 3, 2, 4)
    model = stateful(function, [(2, 3, 1, 4), INTEGER()], [state], [first], executor=executor)
    assert costs_a_row(hosts[0].body) and not logs(hosts[0])
    for _ in range(2):
        keys = first
        for k in range(40):
            with pytest.raises(roulade.InputError):
                model(normal(2, 3, 1, 4), k + 3)
            keys = np.concatenate([keys, new := normal(2, 3, 1, 4, seed=k)], 2)
            close(model(new, k // 2), (keys[:, :, k // 2], keys.sum(2)))
        close(model.contexts.save_state()[0], keys)
        close(model.clone()(new, 30), (keys[:, :, 30], keys.sum(2) + new[:, :, 0]))
        model.reset()


def test_state_may_shrink_and_be_a_result():
    def function(new, kept):
        whole = ops.concat([kept, new], 1)
        return kept, whole, ops.slice_axis(whole, 1, -5)

    kept = np.zeros((2, 0), "f")
    model = stateful(function, [(2, T)], [(2, Symbol("length", 0).size)], [kept])
    for length in 1, 3, 9, 2:
        whole = np.concatenate([kept, normal(2, length)], 1)
        close(model(normal(2, length)), (kept, whole))
        kept = whole[:, -5:]


def test_constants_of_zeros_take_no_room(tmp_path):
    zeros, signed = np.zeros((1000, 1000), "f"), np.full(2000, -0.0, "f")

    def function(x):
        return x + ops.constant(zeros), ops.constant(signed)

    compiled(function, zeros).export(tmp_path / "zeros.so")
    assert (tmp_path / "zeros.so").stat().st_size < 200_000
    y, same = roulade.load(tmp_path / "zeros.so")(normal(1000, 1000))
    close(y, normal(1000, 1000))
    assert np.signbit(same).all()


def test_a_write_to_a_result_that_is_computed_transposed():
    def function(x):
        y = (x * 2).cumsum(0).T + 1
        y[torch.arange(len(y)), torch.zeros(len(y), dtype=torch.long)] = 5.0
        return y

    x, shapes = torch.randn(11, 300), ({1: torch.export.Dim("T")},)
    torch.testing.assert_close(
        roulade.compile(function, (x,), dynamic_shapes=shapes)(x), function(x)
    )

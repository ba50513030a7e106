"""Random programs of writes, aliases, branches and counted loops agree with NumPy, call after call.

One interpreter runs each program on graph values and on arrays. Set EXAMPLES to try more programs.
"""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import close, normal, stateful

import roulade
from roulade import ops
from roulade.ir import Symbol, Value

SHAPE = 6, 6, 36
TENSORS = 3


def put_row(x, axis, index, row):
    x = x.copy()
    np.moveaxis(x, axis, 0)[index] = row
    return x


def put(x, indices, updates, combine):
    x = x.copy()
    x[*indices] = updates + x[*indices] * (combine == "add")
    return x


def for_loop(step, carried, trips):
    for t in range(trips):
        carried, _ = step(t, carried)
    return carried, []


NUMPY = SimpleNamespace(
    **{"put_row": put_row, "put": put, "for_loop": for_loop, "tanh": np.tanh, "take": np.take},
    **{"move_axis": np.moveaxis, "swap_axes": np.swapaxes, "reshape": np.reshape, "mean": np.mean},
    select=lambda x, axis, index: np.take(x, index, axis),
    cond=lambda condition, yes, no: yes() if condition else no(),
    concat=np.concatenate,
    slice_axis=lambda x, axis, start: x.take(range(x.shape[axis])[start:], axis),
    sum_of=np.sum,
)
WRITES = "row", "nested", "put", "put_twice", "append"
OTHERS = "alias", "swap", "scale", "transpose", "read", "keep", "sum", "look_up", "trim"


def random_program(rng, depth=0):
    kinds = [*WRITES * 3, *OTHERS, *("if", "loop") * 2 * (depth < 2)]
    program = []
    for kind in rng.choices(kinds, k=rng.randint(0, 3) if depth else rng.randint(3, 8)):
        bodies = [random_program(rng, depth + 1) for _ in range(2 * (kind in ("if", "loop")))]
        program.append((kind, [rng.randrange(TENSORS) for _ in range(3)], bodies))
    return program


def run(m, program, values, given, t=1):
    """`m` has the operators. `values` are the tensors, one that grows, and a vector of results."""
    *tensors, growing, total = values
    _, indices, place = given
    kept = []
    for kind, (i, j, k), bodies in program:
        x, y, index = tensors[i], tensors[j], m.select(indices, 0, k)
        if kind == "row":
            tensors[i] = m.put_row(x, k, t, m.select(y, k, j))
        elif kind == "nested":
            tensors[i] = m.put_row(x, k % 2, j, m.put_row(m.select(x, k % 2, j), 0, t, total))
        elif kind == "put":
            moved = m.put(m.move_axis(x, k, 0), [index], m.select(y, k, t), "add")
            tensors[i] = m.move_axis(moved, 0, k)
        elif kind == "put_twice":
            moved = m.put(m.swap_axes(x, 0, 1), [index, m.select(indices, 0, j)], total, "replace")
            tensors[i] = m.swap_axes(moved, 0, 1)
        elif kind == "append":
            growing = m.concat([growing, m.reshape(total, (2, 1, 18))], 1)
        elif kind == "trim":
            growing = m.slice_axis(growing, 1, -2)
        elif kind == "alias":
            tensors[i] = m.reshape(m.reshape(y, (36, 36)), SHAPE)
        elif kind == "swap":
            tensors[i], tensors[j] = y, x
        elif kind == "scale":
            tensors[i] = x * 0.5 + y * 0.25
        elif kind == "transpose":
            tensors[i] = m.swap_axes(x, 0, 1)
        elif kind == "keep":  # A view that is read only after all later writes.
            kept.append(m.select(m.select(x, 0, j), 0, t) if k else m.reshape(x, (36, 36)))
        elif kind == "read":
            total = m.tanh(total + m.select(m.select(x, 0, j), 0, t))
        elif kind == "sum":
            total = m.tanh(total + m.mean(x, (0, 1)) + m.reshape(m.sum_of(growing, 1), (36,)))
        elif kind == "look_up":
            total = total + m.take(m.reshape(x, (36, 36)), place, 0)
        else:
            now = [*tensors, growing, total]
            *tensors, growing, total = control(m, kind, bodies, now, given, t, j, k)
    for x in kept:
        total = total + (x if len(x.shape) == 1 else m.mean(x, 0))
    return [*tensors, growing, total]


def control(m, kind, bodies, values, given, t, j, k):
    if kind == "if":
        yes, no = (lambda body=body: run(m, body, values, given, t) for body in bodies)
        return m.cond(m.select(given[0], 0, k), yes, no)
    return m.for_loop(lambda t, now: (run(m, bodies[0], now, given, t), []), values, j + k)[0]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 16))))
def test_random_writes(seed):
    program, rng = random_program(random.Random(seed)), np.random.default_rng(seed)
    # The last tensor is state in some programs, and in the others an input, which must not change.
    lasting = TENSORS - seed % 2

    def function(m, total, flags, indices, place, tensor, *state):
        *tensors, growing = state
        values = [*(*tensors, tensor)[:TENSORS], growing, total]
        *tensors, growing, total = run(m, program, values, (flags, indices, place))
        return total + m.take(total, place, 0), *tensors[lasting:], *tensors[:lasting], growing

    state = [*(normal(*SHAPE, seed=k) for k in range(lasting)), normal(2, 1, 18)]
    model = stateful(
        lambda *values: function(ops, *values),
        [(36,), Value((3,), "bool"), Value((3,), "int64"), Value((), "int64"), SHAPE],
        [*[SHAPE] * lasting, (2, Symbol("length", 0).size, 18)],
        list(state),
        executor="vm" if seed % 5 == 0 else "graph",
    )
    for call in range(6):
        given = normal(36, seed=call), rng.random(3) < 0.5, rng.integers(-6, 6, 3)
        tensor = normal(*SHAPE, seed=9)
        with pytest.raises(roulade.InputError, match="out of range"):
            model(*given, 36, tensor)
        expected = function(NUMPY, *given, call, tensor, *state)
        results, state = expected[: -len(state)], expected[-len(state) :]
        close(model(*given, call, tensor), results)
        close(model.contexts.save_state(), state)
        close(tensor, normal(*SHAPE, seed=9))

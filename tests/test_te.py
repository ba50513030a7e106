"""Bare tensor expressions, against NumPy."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu.devices import need
from tvm import te, tirx, topi

import roulade
from roulade import InputError, ModelError, UnsupportedError
from roulade.scheduler import operands, tuning

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape).astype("float32")


def like(*arrays):
    return [te.placeholder(x.shape, x.dtype.name) for x in arrays]


def build(inputs, outputs, *args, **options):
    return roulade.compile(roulade.from_te(inputs, outputs), *args, **options)


def close(got, expected):
    assert got.shape == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def summed(shape, extent, term, **options):
    def element(*index):
        k = te.reduce_axis(extent(*index) if callable(extent) else (0, extent))
        where = {name: test(*index, k) for name, test in options.items()}
        return te.sum(term(*index, k), k, **where)

    return te.compute(shape, element)


def smooth(x):
    n = x.shape[-1]
    return summed(
        x.shape,
        3,
        lambda r, i, k: te.if_then_else(te.all(i + k >= 1, i + k <= n), x[r, i + k - 1], 0.0),
    )


def smoothed(x):
    padded = np.pad(x, [(0, 0), (1, 1)])
    return padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]


def conv(x, w):
    return torch.conv2d(torch.from_numpy(x), torch.from_numpy(w), padding=1).numpy()


X, W, V = normal(5, 37), normal(19, 37), normal(37)
IMAGE, FILTERS = normal(1, 3, 9, 8), normal(4, 3, 3, 3)
INTEGERS, ROWS = random.integers(-9, 9, (2, 21)).astype("int32"), np.array([4, 0, 4], "int64")

CASES = {
    "functions": (
        lambda x: (
            topi.sigmoid(x) * topi.tanh(x) + topi.rsqrt(topi.abs(x) + 1.0) - topi.power(x, 2.0)
        ),
        lambda x: np.tanh(x) / (1 + np.exp(-x)) + (abs(x) + 1) ** -0.5 - x**2,
        X,
    ),
    "dense": (topi.nn.dense, lambda x, w: x @ w.T, X, W),
    "matvec": (lambda w, v: summed((19,), 37, lambda i, k: w[i, k] * v[k]), np.dot, W, V),
    "batched": (topi.nn.batch_matmul, lambda a, b: a @ b.mT, normal(2, 3, 5), normal(2, 4, 5)),
    "conv": (lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1), conv, IMAGE, FILTERS),
    "pool": (
        lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max"),
        lambda x: torch.max_pool2d(torch.from_numpy(x), 3, 2, 1).numpy(),
        IMAGE,
    ),
    "softmax": (topi.nn.softmax, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), X),
    "argmax": (lambda x: topi.argmax(x, 1), lambda x: x.argmax(1), X),
    "layout": (
        lambda x, w: topi.reshape(topi.transpose(topi.concatenate([x, w, x])), (29, 37)),
        lambda x, w: np.concatenate([x, w, x]).T.reshape(29, 37),
        X,
        W,
    ),
    "long stack": (
        lambda v: topi.stack([v, topi.negative(v)] * 60),
        lambda v: np.stack([v, -v] * 60),
        V,
    ),
    "take": (lambda x, rows: topi.take(x, rows, 0), lambda x, rows: x[rows], X, ROWS),
    "stencil": (smooth, smoothed, X),
    "triangle": (
        lambda x: summed(x.shape, lambda r, i: (0, i + 1), lambda r, i, k: x[r, k]),
        lambda x: x.cumsum(1),
        X,
    ),
    "where": (
        lambda x: summed(
            (5,), lambda r: (2, 30), lambda r, k: x[r, k], where=lambda r, k: k % 3 > r
        ),
        lambda x: (x * (np.arange(37) % 3 > np.arange(5)[:, None]))[:, 2:30].sum(1),
        X,
    ),
    "guarded division": (
        lambda a: te.compute(
            (21,),
            lambda i: te.if_then_else(a[1, i] != 0, a[0, i] // a[1, i] + a[0, i] % a[1, i], -1),
        ),
        lambda a: np.array([p // q + p % q if q else -1 for p, q in a.T.tolist()]),
        INTEGERS * (np.arange(21) != 3),
    ),
    "indices": (
        lambda a: te.compute(
            (21,), lambda i: (a[0, i] // 4 ^ (i - 7) % 5) + tirx.truncdiv(i - 7, 2)
        ),
        lambda a: (a[0] // 4 ^ (np.arange(21) - 7) % 5) + np.trunc((np.arange(21) - 7) / 2),
        INTEGERS,
    ),
    "all": (lambda a: topi.any(topi.greater(a, 7), 0), lambda a: (a > 7).any(0), INTEGERS),
}


@pytest.mark.parametrize("name", CASES)
def test_an_expression_gives_what_numpy_does(name):
    define, expect, *arrays = CASES[name]
    inputs = like(*arrays)
    close(build(inputs, define(*inputs))(*arrays), expect(*arrays))


def adam():
    w, g, m, v = (te.placeholder((768,)) for _ in range(4))
    rate, step = te.var("rate", "float32"), te.placeholder((1,))
    m2, v2 = m * 0.9 + g * 0.1, v * 0.999 + g * g * 0.001
    first, second = (1.0 - topi.power(beta, step) for beta in (0.9, 0.999))
    update = (m2 / first) / (topi.sqrt(v2 / second) + 1e-6) + w * 0.01
    return [w, g, m, v, step, rate], [w - update * rate, m2, v2]


def check_adam(compiled):
    w, g, m, v = normal(768), normal(768), normal(768), normal(768) ** 2
    m2, v2 = m * 0.9 + g * 0.1, v * 0.999 + g * g * 0.001
    update = (m2 / (1 - 0.9**3)) / (np.sqrt(v2 / (1 - 0.999**3)) + 1e-6) + w * 0.01
    for rate in 0.001, 0.02:
        got = compiled(w, g, m, v, np.float32([3]), rate)
        for result, expected in zip(got, (w - update * rate, m2, v2), strict=True):
            close(result, expected)


def test_the_example_stops_tuning_by_itself(capsys, monkeypatch):
    monkeypatch.setattr(tuning, "DEFAULT_SECONDS", 1e4)
    runpy.run_path(str(Path(__file__).parents[1] / "examples/adam_te.py"))["main"]()
    printed = "".join(capsys.readouterr())
    assert "no task has anything left to win" in printed and "Kernels: 1." in printed
    assert "largest error is 0.00" in printed


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_an_adam_update_is_one_kernel(target, tmp_path):
    compiled = build(*adam(), target=target if target == "cpu" else need(target))
    assert len(compiled.report.kernels) == 1
    compiled.export(tmp_path / "adam.so")
    check_adam(roulade.load(tmp_path / "adam.so"))


def test_all_that_is_missing_is_named_at_once():
    inputs, outputs = adam()
    with pytest.raises(ModelError) as error:
        roulade.from_te(inputs[:3], outputs)
    lines = str(error.value).splitlines()[1:]
    assert len(lines) == 3
    for line, wanted in zip(sorted(lines), ("float32[1]", "float32[768]", "'rate'"), strict=True):
        assert wanted in line and "read by 'T_" in line


def test_equal_names_are_told_apart_and_torch_gives_torch():
    a, b = like(V, V)
    compiled = build([a, b], [a - b, b - a, a])
    assert compiled.input_names == ["placeholder_0", "placeholder_1"]
    x = torch.from_numpy(V)
    results = compiled.run({"placeholder_0": x, "placeholder_1": 3 * x})
    assert list(results) == ["T_subtract_0", "T_subtract_1", "placeholder"]
    torch.testing.assert_close(list(results.values()), [-2 * x, 2 * x, x])


def test_variables_in_shapes_are_sizes():
    n, m = te.var("n"), te.var("n")
    x, flat, other = te.placeholder((n, m)), te.placeholder((n * m,)), te.placeholder((te.var(),))
    y = te.compute((n, m), lambda i, j: x[i, j] + flat[i * m + j] / m + other[j])
    compiled = build([x, flat, other], [y, smooth(x), topi.nn.pad(x, (1, 2))])
    for a in X, X[:1, :1]:
        expected = a + a / a.shape[1] + V[: a.shape[1]], smoothed(a), np.pad(a, [(1, 1), (2, 2)])
        for got, wanted in zip(compiled(a, a.ravel(), V), expected, strict=True):
            close(got, wanted)
    with pytest.raises(InputError, match="must have the shape"):
        compiled(X, V, V)
    with pytest.raises(InputError, match="is read from 0 to"):
        compiled(X, X.ravel(), V[:5])


def test_an_integer_argument_may_be_an_extent_or_an_index():
    (x,), count, start = like(V), te.var("count"), te.var("start")
    compiled = build([x, count, start], te.compute((count,), lambda i: x[start + i]))
    close(compiled(V, 4, 3), V[3:7])
    with pytest.raises(InputError, match="index 37 is out of range"):
        compiled(V, 4, 34)


def lstm_reference(xs, wi, wh):
    layer = torch.nn.LSTM(xs.shape[2], wh.shape[1], bias=False).requires_grad_(False)
    layer.weight_ih_l0[:], layer.weight_hh_l0[:] = torch.from_numpy(wi), torch.from_numpy(wh)
    return layer(torch.from_numpy(xs))[0].numpy()


LSTM = normal(24, 1, 6), normal(32, 6) / 3, normal(32, 8) / 3


def test_the_steps_of_an_unrolled_lstm_share_their_tasks():
    xs, wi, wh = inputs = like(*LSTM)
    h = c = topi.full((1, 8), "float32", 0.0)
    rows = []
    for x in topi.split(xs, 24):
        gates = topi.nn.dense(topi.squeeze(x, [0]), wi) + topi.nn.dense(h, wh)
        i, f, g, o = topi.split(gates, 4, 1)
        c = topi.sigmoid(f) * c + topi.sigmoid(i) * topi.tanh(g)
        rows.append(h := topi.sigmoid(o) * topi.tanh(c))
    compiled = build(inputs, topi.stack(rows))
    close(compiled(*LSTM), lstm_reference(*LSTM))
    assert len(compiled.report.kernels) < 16
    assert max(task.weight for task in compiled.report.tasks) >= 22


def test_a_scan_is_a_loop_with_one_kernel():
    inputs = [te.placeholder((te.var("T"), 1, 6)), *like(*LSTM[1:])]
    compiled = build(inputs, topi.nn.lstm(*inputs)[0], LSTM)
    assert [loop.trips for loop in compiled.report.loops] == ["T"]
    assert [task.weight for task in compiled.report.tasks].count(24) == 1
    for xs in LSTM[0], LSTM[0][:1]:
        close(compiled(xs, *LSTM[1:]), lstm_reference(xs, *LSTM[1:]))


def scan(x, firsts, step):
    state = te.placeholder(x.shape, name="state")
    first = te.compute((firsts, x.shape[1]), lambda t, i: x[t, i])
    return te.scan(first, te.compute(x.shape, lambda t, i: step(state, t, i)), state)


def test_a_scan_may_read_its_time_and_several_steps_back():
    def step(s, t, i):
        return s[t - 1, i] - s[t - 2, 36 - i] / t + te.if_then_else(t > 3, x[t - 4, i], x[t, i])

    x, expected = te.placeholder((te.var("T"), 37)), W.copy()
    for t in range(2, 19):
        expected[t] = expected[t - 1] - expected[t - 2, ::-1] / t + W[t - 4 * (t > 3)]
    compiled = build([x], scan(x, 2, step))
    close(compiled(W), expected)
    close(compiled(W[:2]), W[:2])
    with pytest.raises(InputError):
        compiled(W[:1])


def csr_product(transposed):
    count = te.var("nnz")
    data, columns = te.placeholder((count,)), te.placeholder((count,), "int32")
    starts, x = te.placeholder((20,), "int32"), te.placeholder((5, 37) if transposed else (37, 5))

    def element(*index):
        row, j = index[::-1] if transposed else index
        k = te.reduce_axis((0, starts[row + 1] - starts[row]))
        at = starts[row] + k
        return te.sum(data[at] * (x[j, columns[at]] if transposed else x[columns[at], j]), k)

    return [data, columns, starts, x], te.compute((5, 19) if transposed else (19, 5), element)


def csr(matrix):
    rows, columns = matrix.nonzero()
    starts = np.searchsorted(rows, np.arange(len(matrix) + 1))
    return matrix[rows, columns], columns.astype("int32"), starts.astype("int32")


SPARSE = W * (W > 0.5) * (np.arange(19) != 7)[:, None]


@pytest.mark.parametrize(("transposed", "target"), [(0, "cpu"), (1, "cpu"), (0, "opencl")])
def test_a_csr_product_checks_its_indices(transposed, target):
    compiled = build(*csr_product(transposed), target=target if target == "cpu" else need(target))
    x = X if transposed else X.T
    for matrix in SPARSE.astype("float32"), np.zeros_like(W):
        close(compiled(*csr(matrix), x), X @ matrix.T if transposed else matrix @ X.T)
    data, columns, starts = csr(W)
    with pytest.raises(InputError, match="index -1 is out of range for an axis of 37"):
        compiled(data, columns - 1, starts, x)
    starts[1::2] = 2**31 - 1
    with pytest.raises(InputError, match="out of range for an axis of 703"):
        compiled(data, columns, starts, x)


def test_a_csr_product_is_tuned_on_its_examples(monkeypatch):
    monkeypatch.delattr(operands, "made_up")
    args = (*csr(SPARSE.astype("float32")), X.T)
    compiled = build(*csr_product(False), args, tune=roulade.Tuning(trials=2, early_stop=False))
    (task,) = compiled.report.tasks
    assert task.trials == 2 and task.latency
    close(compiled(*args), SPARSE @ X.T)


(A,) = like(W)
REFUSED = {
    "is read from 1 to 19": (ModelError, lambda: te.compute((19,), lambda i: A[i + 1, 0])),
    "2 steps back": (ModelError, lambda: scan(A, 1, lambda s, t, i: s[t - 2, i])),
    "no fixed distance": (UnsupportedError, lambda: scan(A, 1, lambda s, t, i: s[t // 2, i])),
    "te.extern": (UnsupportedError, lambda: topi.cumsum(A, 0)),
    "bfloat16": (UnsupportedError, lambda: topi.cast(A, "bfloat16")),
    "call_pure_extern": (
        UnsupportedError,
        lambda: te.compute((1,), lambda i: tirx.call_pure_extern("float32", "f", A[i, i])),
    ),
    r"outputs\[0\] must be a TE tensor": (ModelError, lambda: [W]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_compiled_is_named(message):
    kind, define = REFUSED[message]
    with pytest.raises(kind, match=message):
        build([A], define())


def test_inputs_and_examples_are_checked():
    for inputs, message in ([A, A], "listed twice"), ([A + 1.0], "must be a te.placeholder"):
        with pytest.raises(ModelError, match=message):
            roulade.from_te(inputs, A)
    with pytest.raises(InputError, match=r"must have the shape \[19, 37\], got \[5, 37\]"):
        build([A], A + 1.0, (X,))


def test_a_guard_that_lets_a_bad_index_through_is_caught():
    y = te.compute((19,), lambda i: te.if_then_else(i % 3 == 0, A[i + 1, 0], 0.0))
    with pytest.raises(InputError, match="index 19 is out of range"):
        build([A], y)(W)

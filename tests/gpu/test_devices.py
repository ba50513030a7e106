"""Models on a real device. Each test skips for a target that has none."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from devices import every_kind, every_kind_of_input, need
from graphs import T, any_knobs, close, compiled, normal, program_of
from torch import nn
from tvm import te

import roulade
from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.ir import Value
from roulade.schedules import template_for


@pytest.fixture(params=["opencl", "cuda"])
def target(request):
    return need(request.param)


def test_every_kind_of_kernel_gives_what_the_cpu_does(target):
    inputs = every_kind_of_input()
    models = (compiled(lambda *x: [*every_kind(*x)], *inputs, target=t) for t in (target, "cpu"))
    for found, expected in zip(*(model(*inputs) for model in models), strict=True):
        if expected.dtype == "float32":
            close(found, expected, 1e-5)
        else:
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("width", "launches"), [(20, 1), (200, 70)])
def test_an_lstm_stays_rolled_and_is_exported(target, width, launches, tmp_path):
    model, length = nn.LSTM(12, width).eval(), torch.export.Dim("T")
    built = roulade.compile(
        model, (torch.randn(30, 2, 12),), dynamic_shapes=({0: length},), target=target
    )
    assert [loop.trips for loop in built.report.loops] == ["T"]
    built.export(tmp_path / "lstm.so")
    assert [path.name for path in tmp_path.iterdir()] == ["lstm.so"]
    loaded, inputs = roulade.load(tmp_path / "lstm.so"), [torch.randn(n, 2, 12) for n in (2, 70, 9)]
    with ThreadPoolExecutor(3) as threads:
        for x, result in zip(inputs, threads.map(loaded, inputs), strict=True):
            torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)
    assert max(row.calls for row in loaded.profile(inputs[1])) == launches


@pytest.mark.parametrize(
    "knobs",
    [
        {"across": 8, "down": 4, "slices": 1, "rows": 2, "columns": 2, "depth": 16},
        {"across": 4, "down": 2, "slices": 4, "rows": 2, "columns": 1, "depth": 8},
    ],
    ids=["tiled", "tiled and sliced"],
)
def test_products_at_awkward_sizes(target, knobs):
    def function(x, right):
        a, b, c = ops.split(ops.matmul(x, right), -1, 3)
        return ops.tanh(a) * b + c

    right = normal(67, 3 * 17) / 4
    model = compiled(function, (T, 67), right, target=target, knobs=lambda _: knobs)
    for x in normal(1, 67), normal(21, 67):
        a, b, c = np.split(x @ right, 3, -1)
        close(model(x, right), np.tanh(a) * b + c)


@pytest.mark.parametrize(("function", "reverse"), [("sum", False), ("max", True)])
def test_a_running_total_is_shared_out_along_its_axis(target, function, reverse):
    def knobs(template):
        assert template.default()["in_time"]
        return template.default()

    def total(x):
        return ops.cumulative(function, x, 0, exclusive=reverse, reverse=reverse)

    model = compiled(total, Value((T,), "int32"), typical=5000, target=target, knobs=knobs)
    for length in 1, 9, 2048, 5001:
        x = (normal(length) * 1000).astype("int32")
        later = np.maximum.accumulate([-(2**31), *x[:0:-1]])[::-1]
        np.testing.assert_array_equal(model(x), later if reverse else x.cumsum())
    assert [row.calls for row in model.profile(x)] == [1]


def test_a_kernel_keeps_to_the_limit_on_parameters(target):
    def function(x, *others):
        results = [x]
        for a, b in zip(others[::2], others[1::2], strict=True):
            results.append((ops if isinstance(x, Value) else np).where(a, b, results[-1]))
        return results[1:]

    others = [x for k in range(70) for x in (normal(5, seed=k) > 1, normal(5, seed=k))]
    model = compiled(function, normal(5), *others, target=target)
    close(model(normal(5), *others), function(normal(5), *others))
    tasks = pipeline.lower(program_of(function, normal(5), *others))
    assert max(len(task.graph.inputs + task.graph.outputs) for task in tasks) <= 125


def test_a_single_operator_with_too_many_parameters_is_refused():
    xs = [te.placeholder((3,)) for _ in range(130)]

    def total(i):
        k = te.reduce_axis((0, i + 1))
        return te.sum(sum(x[k] for x in xs), axis=k)

    y = te.compute((3,), total)
    with pytest.raises(roulade.UnsupportedError, match=r"131 operands.*opencl can take 125"):
        roulade.compile(roulade.from_te(xs, [y]), (normal(3),) * 130, target="opencl")


def test_reductions_under_any_knobs(target):
    knobs = any_knobs(np.random.default_rng(0))
    model = compiled(lambda x: x - ops.max_of(x, 0, True), (T, 5), target=target, knobs=knobs)
    for x in normal(1, 5), normal(300, 5):
        close(model(x), x - x.max(0))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, index):
        self.total += self.table(index).sum(0)
        return self.total * 1


def test_state_outlasts_a_fault_and_a_new_compile(target):
    model = Counter().requires_grad_(False)
    built, rows = roulade.compile(model, target=target), model.table.weight
    torch.testing.assert_close(built(torch.tensor([1, 2])), rows[1] + rows[2])
    with pytest.raises(roulade.InputError, match="index 9 is out of range for an axis of 4"):
        built(torch.tensor([1, 9]))
    torch.testing.assert_close(built(torch.tensor([0])), rows[:3].sum(0))
    built.reset()
    torch.testing.assert_close(built(torch.tensor([3])), rows[3])


def test_conditions_and_sizes_from_data(target):
    def step(trip, carried):
        (n,) = carried
        (after,) = ops.cond(ops.equal(n & 1, 0), lambda: [n / 2], lambda: [n * 3 + 1])
        return after > 1, [after], [after]

    model = compiled(
        lambda n: ops.while_loop(step, n > 1, [n])[1][0], Value((), "int64"), target=target
    )
    assert model.report.executor == "graph"
    assert (model(6).tolist(), len(model(27)), len(model(1))) == (
        [3, 10, 5, 16, 8, 4, 2, 1],
        111,
        0,
    )


def test_tuning_measures_on_the_device(target):
    model, x = nn.Linear(24, 40), torch.randn(6, 24)
    tuned = roulade.compile(model, (x,), target=target, tune=roulade.Tuning(trials=2))
    (task,) = tuned.report.tasks
    assert task.trials == 2 and task.latency > 0
    assert roulade.compile(model, (x,), target=target).report.tasks[0].latency == task.latency
    assert roulade.compile(model, (x,)).report.tasks[0].latency is None
    torch.testing.assert_close(tuned(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with a GPU")
def test_cuda_tensors_follow_their_stream():
    model, x = nn.LSTM(16, 32).eval(), torch.randn(50, 2, 16)
    expected, stream = model(x)[0], torch.cuda.Stream()
    built = roulade.compile(model.cuda(), (x.cuda(),), target="cuda")
    with torch.cuda.stream(stream):
        half = x.cuda() / 2
        torch.cuda._sleep(10**8)
        result = built(half + half)[0]
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("limit", [1, 64, 1024])
def test_a_default_fits_any_product_and_device(limit):
    machine = make_target({"kind": "opencl", "max_num_threads": limit})
    for m, k, n, parts in np.ndindex(3, 3, 2, 2):
        m, k, n, parts = (1, 40, 5000)[m], (1, 5, 2000)[k], (2, 3000)[n], (1, 8)[parts]

        def function(a, b, parts=parts):
            return sum(ops.split(ops.matmul(a, b), -1, parts))

        for task in pipeline.lower(program_of(function, (m, k), (k, n * parts))):
            template = template_for(task, machine)
            assert template.valid(template.default())


def test_the_manual_s_code_runs(tmp_path, monkeypatch):
    need("opencl")
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs/gpu.md").read_text(), {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    torch.testing.assert_close(names["y"], names["lstm"](names["x"])[0], rtol=1e-4, atol=1e-4)


def test_tensor_expressions_take_scalars_and_loops_of_any_length(target):
    values, starts = te.placeholder((6,)), te.placeholder((4,), "int32")
    rate = te.var("rate", "float32")

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(values[k] * rate, axis=k)

    x, offsets = normal(6), np.array([0, 2, 2, 6], "int32")
    model = roulade.from_te([values, starts, rate], [te.compute((3,), row)])
    (result,) = roulade.compile(model, (x, offsets, 0.5), target=target)(x, offsets, 3.0)
    close(result, np.array([3 * part.sum() for part in np.split(x, [2, 2])]))


def test_a_seed_gives_the_numbers_that_it_gives_on_the_cpu(target):
    def draw(p):
        exact = torch.rand(999), torch.rand(9, dtype=torch.float64), torch.randint(-5, 2**40, (99,))
        return (*exact, p.bernoulli(), p.multinomial(7), torch.randperm(50)), torch.randn(999)

    p = torch.rand(300)
    models = [roulade.compile(draw, (p,), target=t) for t in (target, "cpu")]
    for seed in 0, 2**40 + 7:
        for model in models:
            model.seed(seed)
        for _ in range(2):
            found, expected = (model(p) for model in models)
            torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
            torch.testing.assert_close(found[1], expected[1])

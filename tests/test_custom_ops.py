"""Operators that a user defines, for PyTorch and for ONNX, with and without a schedule."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import Tensor
from tvm import te, topi

import roulade
from roulade import InputError, ModelError, UnsupportedError
from roulade.codegen import scratch
from roulade.frontend.te.custom import CUSTOM_OPS
from roulade.schedules.cpu.user import User


@pytest.fixture(autouse=True)
def no_definitions():
    yield
    CUSTOM_OPS.clear()


@torch.library.custom_op("tests::smooth", mutates_args=())
def smooth(x: Tensor, width: int = 3) -> Tensor:
    return F.pad(x, (width - 1, 0)).unfold(-1, width, 1).sum(-1)


@torch.library.custom_op("tests::mix", mutates_args=())
def mix(x: Tensor, gain: float, w: Tensor) -> Tensor:
    return torch.tanh(x * gain) @ w


@torch.library.custom_op("tests::best", mutates_args=())
def best(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.amax(1), x.argmax(1) - 2**60, x > 0


smooth.register_fake(lambda x, width=3: torch.empty_like(x))
mix.register_fake(lambda x, gain, w: x @ w)
best.register_fake(lambda x: (x.amax(1), x.argmax(1), x > 0))


def smooth_te(x, *, width):
    k = te.reduce_axis((0, width))
    return te.compute(
        x.shape, lambda r, i: te.sum(te.if_then_else(i >= k, x[r, i - k], 0.0), k), "smooth"
    )


def mix_te(x, w, *, gain):
    squashed = te.compute(x.shape, lambda i, k: te.tanh(x[i, k] * gain), "squashed")
    k = te.reduce_axis((0, w.shape[0]))
    shape = x.shape[0], w.shape[1]
    return te.compute(shape, lambda i, j: te.sum(squashed[i, k] * w[k, j], k), "mix")


def best_te(x):
    place = topi.argmax(x, 1).astype("int64")
    return topi.max(x, 1), place - te.const(2**60, "int64"), topi.greater(x, 0.0)


def define(name, function, schedule=None):
    op = roulade.custom_op(f"tests::{name}")(function)
    if schedule:
        op.schedule(schedule)


def check(model, *args, **options):
    compiled = roulade.compile(model, args, **options)
    torch.testing.assert_close(compiled(*args), model(*args), rtol=1e-4, atol=1e-4)
    return compiled


def task_of(compiled, name):
    (task,) = (task for task in compiled.report.tasks if f"tests::{name}" in task.name)
    return task


X, W = torch.randn(12, 70), torch.randn(70, 24)


def test_an_operator_is_a_task_that_fuses_with_its_neighbours():
    define("smooth", smooth_te)
    compiled = check(lambda x: smooth(x, 4).relu() + x, X)
    assert [kernel.name for kernel in compiled.report.kernels] == [
        "tests::smooth_maximum_add[12x70]"
    ]
    assert compiled.report.tasks[0].source == "default"


def by_rows(sch):
    rows, columns, _ = sch.get_loops(sch.get_sblock("smooth"))
    outer, lanes = sch.split(columns, [None, 8])
    sch.reorder(outer, sch.get_loops(sch.get_sblock("smooth"))[-1], lanes)
    sch.parallel(rows)
    sch.vectorize(lanes)


@pytest.mark.parametrize("schedule", [None, by_rows])
def test_it_runs_in_a_loop_and_at_any_size(schedule, tmp_path):
    def model(x):
        for _ in range(20):
            x = smooth(x, 2) / 2
        return x

    define("smooth", smooth_te, schedule)
    compiled = check(model, X, dynamic_shapes=({1: torch.export.Dim("n")},))
    task = task_of(compiled, "smooth")
    assert (task.weight, task.source) == (20, "user" if schedule else "default")
    assert len(compiled.report.loops) == 1
    compiled.export(tmp_path / "model.so")
    odd = torch.randn(12 * 29 + 1)[1:].view(12, 29)  # Not aligned.
    for x in odd, X[:, :1]:
        torch.testing.assert_close(roulade.load(tmp_path / "model.so")(x), model(x))


@pytest.mark.parametrize("schedule", [None, lambda sch: None])
def test_results_may_be_several_and_of_different_types(schedule):
    define("best", best_te, schedule)
    compiled = roulade.compile(lambda x: best(x.T), (X,))
    torch.testing.assert_close(compiled(X), best(X.T), rtol=0, atol=0)


def test_lists_absent_operands_and_sizes_reach_the_definition_inside_a_while_loop():
    schema = "(Tensor[] xs, Tensor? bias, SymInt count, str mode='add') -> Tensor"

    @torch.library.custom_op("tests::total", mutates_args=(), schema=schema)
    def total(xs, bias, count, mode="add"):
        return sum(xs) / count

    def model(x):
        def step(k, y):
            return k + 1, total([x, y], None, x.shape[0])

        return torch.while_loop(lambda k, y: k < 3, step, (torch.tensor(0), x * 2))[1]

    def definition(xs, bias=None, *, count):
        assert bias is None
        return te.compute(xs[0].shape, lambda *i: sum(x[i] for x in xs) / count)

    total.register_fake(lambda xs, bias, count, mode="add": torch.empty_like(xs[0]))
    define("total", definition)
    compiled = roulade.compile(model, (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.testing.assert_close(compiled(X[:2]), X[:2] * 9 / 8)


def tiled(sch):
    block = sch.get_sblock("mix")
    i, j, k = sch.get_loops(block)
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, 2, 4))
    j0, j1 = sch.split(j, [None, sch.sample_categorical([4, 8, 16], [0.25, 0.5, 0.25])])
    sch.reorder(i0, j0, k, i1, j1)
    sch.reverse_compute_at(sch.cache_write(block, 0, "global"), j0)
    squashed = sch.get_sblock("squashed")
    sch.compute_at(squashed, sch.sample_compute_location(squashed), preserve_unit_loops=True)
    sch.parallel(i0)
    sch.unroll(i1)
    sch.vectorize(j1)
    sch.decompose_reduction(block, k)


def mixed(x):
    return mix(x, 0.5, W).softmax(1)


def test_sampled_decisions_are_knobs_and_any_of_them_gives_the_result(monkeypatch):
    define("mix", mix_te, tiled)
    seen, guess = [], User.guess
    for knobs in {"tile0.1": 3, "choice1": 16, "location2": 0}, {"tile0.1": 1, "location2": -1}:
        monkeypatch.setattr(User, "guess", lambda t, k=knobs: seen.append(t) or guess(t) | k)
        check(mixed, torch.randn(132, 70))
    space = seen[0].space()
    assert (space["tile0.1"], space["choice1"]) == ([1, 2, 3, 4], [4, 8, 16])
    kernel = str(seen[0].build(seen[0].default(), "kernel"))
    assert "T.parallel(44" in kernel.replace("T.int64(", "") and "float32x16" in kernel


def test_a_template_is_tuned_and_its_records_last_until_the_definition_changes():
    define("mix", mix_te, tiled)
    tuning = roulade.Tuning(trials=10, policy="round-robin", early_stop=False)
    compiled = check(mixed, X, tune=tuning)
    tuned = task_of(compiled, "mix")
    assert tuned.source == "tuned" and all(task.trials for task in compiled.report.tasks)
    again = task_of(roulade.compile(mixed, (X,)), "mix")
    assert (again.key, again.source, again.latency) == (tuned.key, "tuned", tuned.latency)
    define("mix", lambda x, w, *, gain: mix_te(x, w, gain=-gain), tiled)
    changed = task_of(roulade.compile(mixed, (X,), check=False), "mix")
    assert (changed.source, changed.latency) == ("user", None)


def test_a_tile_of_a_symbolic_extent_has_a_small_temporary():
    def schedule(sch):
        block = sch.get_sblock("mix")
        i, j, k = sch.get_loops(block)
        (i0, i1), (j0, j1) = sch.split(i, sch.sample_perfect_tile(i, 2)), sch.split(j, [None, 16])
        sch.reorder(i0, j0, k, i1, j1)
        sch.reverse_compute_at(sch.cache_write(block, 0, "global"), j0)
        sch.parallel(sch.fuse(i0, j0))
        sch.vectorize(j1)

    define("mix", mix_te, schedule)
    compiled, x = check(mixed, X, dynamic_shapes=({0: torch.export.Dim("m")},)), torch.randn(35, 70)
    torch.testing.assert_close(compiled(x), mixed(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("rows", "scratch_bytes"), [(2000, 560_000), (4001, 0)])
def test_a_large_temporary_is_in_scratch_memory_or_allocated(monkeypatch, rows, scratch_bytes):
    define("mix", mix_te, lambda sch: sch.parallel(sch.get_loops(sch.get_sblock("mix"))[0]))
    kernels, build = [], User.build
    monkeypatch.setattr(User, "build", lambda *args: kernels.append(build(*args)) or kernels[-1])
    check(mixed, torch.randn(rows, 70))
    assert kernels[-1].attrs[scratch.ATTRIBUTE] == scratch_bytes
    assert ("roulade_allocate" in str(kernels[-1])) == (scratch_bytes == 0)


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/custom_operator.py"))["main"](trials=1)
    assert "example::distances" in capsys.readouterr().out


def transposing(sch):
    sch.transform_layout(sch.get_sblock("smooth"), ("read", 0), lambda r, i: (i, r))


def binding(sch):
    sch.bind(sch.get_loops(sch.get_sblock("smooth"))[0], "threadIdx.x")


FAULTS = {
    r"gives float32\[70, 12\].*float32\[12, 70\]": (lambda x, width: topi.transpose(x), None),
    "gives float16.*has float32": (lambda x, width: topi.cast(x, "float16"), None),
    "gives 2 results, not 1": (lambda x, width: (x, x), None),
    "must give TE tensors": (lambda x, width: None, None),
    "definition failed: ZeroDivisionError": (lambda x, width: 1 / 0, None),
    "not among its operands": (lambda x, width: x + te.placeholder(x.shape), None),
    "(?s)schedule failed.*absent": (smooth_te, lambda sch: sch.get_sblock("absent")),
    "threads of a GPU": (smooth_te, binding),
    "changes the layout": (smooth_te, transposing),
    "is read from 1 to 70": (lambda x, width: te.compute(x.shape, lambda r, i: x[r, i + 1]), id),
}


@pytest.fixture(scope="module")
def exported():
    module = type("Smooth", (torch.nn.Module,), {"forward": lambda self, x: smooth(x, 5)})
    return torch.export.export(module(), (X,))


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_the_operator(message, exported):
    define("smooth", *FAULTS[message])
    with pytest.raises((ModelError, UnsupportedError), match=message) as error:
        roulade.compile(exported)
    assert "tests::smooth" in str(error.value)


def test_a_wrong_symbolic_extent_is_found():
    define("smooth", lambda x, width: topi.concatenate([x, x], 1))
    with pytest.raises(ModelError, match=r"tests::smooth.*2\*n"):
        roulade.compile(lambda x: smooth(x), (X,), dynamic_shapes=({1: torch.export.Dim("n")},))


def test_what_is_not_defined_shows_how_and_no_attribute_is_ignored(exported):
    with pytest.raises(UnsupportedError, match=r'@roulade.custom_op\("tests::smooth"\)'):
        roulade.compile(exported)
    define("smooth", lambda x: smooth_te(x, width=3))
    with pytest.raises(UnsupportedError, match="with the argument width"):
        roulade.compile(exported)
    with pytest.raises(InputError, match="mylib::smooth"):
        roulade.custom_op(smooth_te)


def onnx_model(result_shape, **attributes):
    node = helper.make_node("Smooth", ["x"], ["y"], domain="tests", **attributes)
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", ["rows", 70]), ("y", result_shape))
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("tests", 1)]
    return helper.make_model(helper.make_graph([node], "g", [x], [y]), opset_imports=opsets)


def test_an_onnx_domain_has_custom_operators():
    with pytest.raises(UnsupportedError, match=r'@roulade.custom_op\("tests::Smooth"\)'):
        roulade.compile(onnx_model(None, width=5))
    define("Smooth", smooth_te, by_rows)
    compiled = roulade.compile(onnx_model(["rows", 70], width=5))
    np.testing.assert_allclose(compiled(X.numpy()), smooth(X, 5), atol=1e-5)
    assert task_of(compiled, "Smooth").source == "user"
    with pytest.raises(ModelError, match=r"tests::Smooth.*float32\[rows, 71\]"):
        roulade.compile(onnx_model(["rows", 71], width=5))
    with pytest.raises(UnsupportedError, match="the attribute 'mode' of tests::Smooth"):
        roulade.compile(onnx_model(None, width=5, mode="wrap"))

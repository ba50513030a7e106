"""`compile(check=True)` warns of faults, and of nothing else."""

import copy
import logging
import os
import random
import signal

import numpy as np
import pytest
import torch
from check_cases import Net, layers, onnx_model, plant, plant_in_onnx
from torch import nn
from torch.export import Dim

import roulade
from roulade import ops
from roulade.checking import self_check
from roulade.checking.isolation import isolated
from roulade.ir import sizes

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def differs(said):
    return pytest.warns(roulade.RouladeWarning, match=f"differs from .*{said}")


@pytest.fixture
def checked(caplog):
    """Compiles, and makes sure that the silence is not that of a check which was skipped."""

    def run(*args, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "roulade.check"):
            compiled = roulade.compile(*args, **options)
        assert "was checked" in caplog.text, caplog.text
        return compiled

    return run


def test_a_small_fault_beside_a_huge_mask_is_found(monkeypatch):
    plant(monkeypatch, lambda y: y * 1.005)

    def masked(x):
        return {"same": x + 1, "scores": x.sin().masked_fill(x > 0, -1e9)}

    with differs(r"call 1: the result 'scores' is \S+ at \[\d, \d\], and not") as warned:
        roulade.compile(masked, (X,))
    assert warned[0].filename == __file__
    roulade.compile(masked, (X,), check=False)


def test_a_fault_that_zeros_would_hide_is_found(monkeypatch):
    plant(monkeypatch, lambda y: -y)
    with differs("call 2"):
        roulade.compile(torch.sin, (torch.zeros(6),))


def test_a_fault_at_another_size_is_found(monkeypatch):
    def beyond_the_example(y):
        return y * ops.cast(ops.as_value(sizes.maximum(y.shape[0] - 5, 1), "int64"), y.dtype)

    plant(monkeypatch, beyond_the_example)
    with differs("T = 9"):
        roulade.compile(lambda x: x.sin(), (X,), dynamic_shapes=({0: Dim("T")},))


def test_a_fault_that_takes_calls_to_leave_the_state_is_found(monkeypatch):
    def delay(self, x):
        self.line = torch.cat([self.line[1:], x.sin()[None]])
        return self.line[0]

    plant(monkeypatch, lambda y: -y)
    with differs("call 5"):
        roulade.compile(Net(delay, line=torch.zeros(5, 6, 4)), (X,))


def test_a_fault_in_a_written_argument_is_found(monkeypatch):
    def fill(x, cache):
        cache["h"].copy_(x.sin())
        return x + 1

    plant(monkeypatch, lambda y: -y)
    with differs(r"the argument 'cache\.h'"):
        roulade.compile(fill, (X, {"h": torch.zeros(6, 4)}))


def test_state_that_tracing_cannot_see_is_found(tmp_path):
    (file := tmp_path / "calls").write_text("")

    def counts(x):
        if not torch.compiler.is_exporting():
            file.write_text(file.read_text() + "x")
        return x * max(len(file.read_text()), 1)

    with differs("call 2"):
        roulade.compile(counts, (X,))


def test_exported_programs_and_first_calls_and_torch_compile_are_checked(monkeypatch):
    plant(monkeypatch, lambda y: -y)
    model = Net(lambda s, x: x.sin())
    with differs("PyTorch"):
        roulade.compile(torch.export.export(model, (X,)))
    for later in roulade.compile(model), torch.compile(lambda x: x.sin(), backend="roulade"):
        with differs("PyTorch") as warned:
            later(X), later(X)
        assert len(warned) == 1


def test_a_fault_in_an_onnx_model_without_an_example_is_found(monkeypatch, checked):
    checked(layers())
    plant_in_onnx(monkeypatch)
    with differs("ONNX Runtime.*'y'"):
        roulade.compile(layers())


def test_a_fault_is_found_behind_smaller_weights(monkeypatch, checked):
    model, x = Net(lambda s, x: s.wide(x).sin(), wide=nn.Linear(128, 128)), torch.randn(2, 128)
    checked(model, (x,), weights="int8")
    plant(monkeypatch, lambda y: -y)
    with differs("'output'"):
        roulade.compile(model, (x,), weights="int8")


def chaotic():
    layer = nn.RNN(4, 32).requires_grad_(False)
    layer.weight_hh_l0.normal_(0, 1)
    return layer, torch.randn(100, 1, 4)


def cancelling():
    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    return variance, 1000 + torch.randn(3, 500) / 10


def tied():
    """Each row has the same terms in another order."""
    row = torch.randn(300)
    rows = torch.stack([row[torch.randperm(300)] for _ in range(50)])
    return lambda x: (rows * x).sum(1).sort()[1], torch.tensor(0.7)


def half():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))
    return Net(lambda s, x: s.inner(x.half()).float(), inner=model.half()), torch.randn(4, 64)


def wild():
    values = torch.tensor([float("nan"), float("inf"), 3e38, 1e-42]).repeat(6, 1)
    return nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)), values


def unfilled():
    def first_row(x):
        out = torch.empty_like(x)
        out[0] = x[0]
        return out

    return first_row, X


def noisy():
    def dither(x):
        return x + (0 if torch.compiler.is_exporting() else torch.randn_like(x))

    return dither, X


@pytest.mark.parametrize("case", [chaotic, cancelling, tied, half, wild, unfilled, noisy])
def test_honest_rounding_is_quiet(case, checked):
    model, x = case()
    checked(model, (x,))


def test_a_corner_where_onnx_runtime_departs_from_the_standard_is_quiet(checked):
    text = """g (float[1, 1, 5] x) => (float[1, 1, ?] y) {
        y = AveragePool <kernel_shape = [2], dilations = [3], auto_pad = "SAME_LOWER"> (x)
    }"""
    assert checked(onnx_model(text))(np.ones((1, 1, 5), "float32")).shape == (1, 1, 5)


def test_weights_with_outliers_in_int8_are_quiet(checked):
    layer = nn.Linear(128, 128).requires_grad_(False)
    layer.weight[:, 0] = 20
    checked(layer, (torch.randn(2, 128).index_fill(1, torch.tensor(0), 0),), weights="int8")


def test_the_check_leaves_no_trace(checked):
    def run(self, x, total):
        torch.rand(1)
        self.h = self.h + x
        return total.add_(self.h) * 2

    model, args = Net(run, h=torch.ones(6, 4)), (X.clone(), torch.zeros(6, 4))
    twin, first = copy.deepcopy(model), model.h
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    compiled = checked(model, args)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert np.array_equal(states[2], np.random.get_state()[1])
    assert model.h is first and first.eq(1).all()
    assert torch.equal(args[0], X) and not args[1].any()
    torch.testing.assert_close(compiled(X, torch.zeros(6, 4)), twin(X, torch.zeros(6, 4)))


def test_an_example_on_which_the_model_fails_or_never_ends_still_compiles(monkeypatch):
    monkeypatch.setattr(self_check, "_PATIENCE_SECONDS", 0.5)

    def halve(x):
        return torch.while_loop(lambda x: x != 1, lambda x: (x // 2,), (x,))[0]

    assert roulade.compile(halve, (torch.tensor(0),))(torch.tensor(9)) == 1
    table = nn.Embedding(3, 2)
    assert roulade.compile(table, (torch.tensor([77]),))(torch.tensor([2])).shape == (1, 2)


def test_a_huge_example_is_checked_at_smaller_sizes(checked):
    def attend(x):
        if not torch.compiler.is_exporting():
            os.write(writing, b"%d " % len(x))
        return (x @ x.t()).softmax(-1) @ x

    reading, writing = os.pipe()
    checked(attend, (torch.randn(100_000, 4),), dynamic_shapes=({0: Dim("T")},))
    os.close(writing)
    with os.fdopen(reading) as pipe:
        lengths = list(map(int, pipe.read().split()))
    assert len(set(lengths)) == 3 and max(lengths) < 2500


def test_nothing_is_compared_where_onnx_runtime_lacks_an_operator(caplog):
    text = "g (double[2] x) => (double[2] y) { y = Erf(x) }"
    with caplog.at_level(logging.INFO, "roulade.check"):
        roulade.compile(onnx_model(text))
    assert "was not checked" in caplog.text


def test_a_crash_stays_in_the_child():
    assert isolated(lambda: "two\nlines", 5) == "two lines"
    with pytest.raises(ChildProcessError, match="crashed"):
        isolated(lambda: os.kill(os.getpid(), signal.SIGSEGV), 5)

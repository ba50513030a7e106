"""Calling a compiled model, exporting it and loading it."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import roulade
from roulade_runtime.description import FORMAT


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def lstm():
    torch.manual_seed(0)
    return nn.LSTM(12, 160).eval().requires_grad_(False)


@pytest.fixture(scope="module", params=["graph", "vm"])
def model(lstm, request, tmp_path_factory):
    return roulade.compile(
        lstm,
        (torch.randn(9, 2, 12),),
        dynamic_shapes=({0: Dim("T", max=500)},),
        executor=request.param,
        threads=2,
        cache_dir=tmp_path_factory.mktemp("cache"),
    )


def test_results_are_of_the_callers_kind_and_stay_valid(lstm, model):
    x = torch.randn(7, 2, 12)
    first, as_numpy = model(x), model(x.numpy())
    model(torch.randn(30, 2, 12))
    assert_close(first, lstm(x))
    assert isinstance(as_numpy[1][0], np.ndarray)
    np.testing.assert_array_equal(as_numpy[0], first[0].numpy())
    assert list(model.run({"input": x})) == model.output_names


def test_inputs_may_lie_anyhow_in_memory(lstm, model):
    x = torch.randn(5, 2, 12)
    odd = np.frombuffer(b"." + x.numpy().tobytes(), "float32", offset=1).reshape(x.shape)
    shifted = torch.cat([torch.zeros(1), x.flatten()])[1:].view(x.shape)
    swapped = x.numpy().astype(">f4")
    strided = x.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    learning, negated = x.clone().requires_grad_(), torch._neg_view(-x)
    for given in odd, shifted, swapped, strided, learning, negated, np.asfortranarray(x):
        assert_close(torch.as_tensor(model(given)[0]), lstm(x)[0])


def test_several_threads_call_at_once(lstm, model):
    inputs = [torch.randn(1 + k % 9 * 7, 2, 12) for k in range(60)]
    with ThreadPoolExecutor(6) as pool:
        assert_close(list(pool.map(model, inputs)), [lstm(x) for x in inputs])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.zeros(3, 2, 11),), r"'input' must have the shape \[T, 2, 12\], got \[3, 2, 11\]"),
        ((torch.zeros(3, 2),), r"\[T, 2, 12\], got \[3, 2\]"),
        ((torch.zeros(0, 2, 12),), "T is at least 1"),
        ((torch.zeros(501, 2, 12),), "T is at most 500"),
        ((np.zeros((3, 2, 12)),), "must be a tensor of float32, got float64"),
        ((torch.zeros(3, 2, 12, dtype=torch.bfloat16),), "float32, got bfloat16"),
        ((torch.zeros(3, 2, 12, device="meta"),), "on the CPU"),
        (("frames",), "got a str"),
        ((), "'input' is missing"),
        ((torch.zeros(3, 2, 12), (torch.zeros(1, 2, 160),) * 2), "hx"),
    ],
)
def test_a_wrong_argument_is_named(model, args, message):
    with pytest.raises(roulade.InputError, match=message):
        model(*args)


def test_more_threads_than_cores_give_the_same_results(lstm):
    """The caller then changes between working with its team and alone."""
    x = torch.randn(40, 16, 12)
    crowded = roulade.compile(lstm, (x,), threads=min(32, 4 * len(os.sched_getaffinity(0))))
    assert_close([crowded(x) for _ in range(100)], [lstm(x)] * 100)


def test_a_call_leaves_the_process_as_it_was(model):
    before = os.sched_getaffinity(0), torch.get_num_threads()
    model(torch.randn(50, 2, 12))
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_call(model):
    x = np.ones((40, 2, 12), "float32")
    expected = model(x)[0]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model(x)[0], expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_profile_counts_calls(model):
    profile = model.profile(torch.randn(33, 2, 12))
    assert [kernel.calls for kernel in profile] == [1, 33]
    assert all(kernel.seconds > 0 for kernel in profile)
    assert model.report.kernels[1].name in str(profile)
    assert model.report.tasks[1].name in str(model.report)


def test_a_library_loads_without_torch_or_onnx(lstm, model, tmp_path):
    model.export(tmp_path / "it's a modèl.so")
    script = """
import sys, numpy as np, roulade
y, (h, c) = roulade.load("it's a modèl.so")(np.ones((4, 2, 12), "float32"))
assert not {"torch", "onnx"} & set(sys.modules)
np.save("c.npy", c)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.tensor(np.load(tmp_path / "c.npy")), lstm(torch.ones(4, 2, 12))[1][1])


def test_exporting_over_a_loaded_library_harms_neither(tmp_path):
    path, x = tmp_path / "model.so", torch.ones(3)
    roulade.compile(lambda x: x + 1, (x,)).export(path)
    first = roulade.load(path)
    roulade.compile(lambda x: x + 2, (x,)).export(path)
    second = roulade.load(path)
    assert (first(x)[0], second(x)[0]) == (2, 3)
    first.export(path)
    del first
    gc.collect()
    assert roulade.load(path)(x)[0] == 2
    assert sorted(tmp_path.iterdir()) == [
        tmp_path / "model.h",
        path,
        tmp_path / "modelConfig.cmake",
    ]


def test_a_damaged_library_is_refused(model, tmp_path):
    path = tmp_path / "model.so"
    model.export(path)
    whole = path.read_bytes()
    for content, cause in [
        (b"", "empty"),
        (whole[: len(whole) // 2], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n" * 3, "not a shared library"),
        (whole.replace(b".roulade\0", b".another\0"), "not exported by Roulade"),
        (whole.replace(b'{"format": %d,' % FORMAT, b'{"format": 9,'), "newer Roulade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(roulade.ModelError, match=f"model.so.*{cause}"):
            roulade.load(path)
    with pytest.raises(roulade.ModelError, match="No such file"):
        roulade.load(tmp_path / "missing.so")
    with pytest.raises(roulade.RouladeError, match="cannot write"):
        model.export(tmp_path / "missing" / "model.so")


def test_without_examples_each_shape_compiles_at_its_first_call(lstm):
    model = roulade.compile(lstm)
    for needs_a_library in lambda: model.report, lambda: model.export("model.so"):
        with pytest.raises(roulade.RouladeError, match="example inputs"):
            needs_a_library()
    for length in 3, 5, 3:
        x = torch.randn(length, 1, 12)
        assert_close(model(x), lstm(x))
        assert model.report.loops[0].trips == length


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"threads": 0}, roulade.InputError),
        ({"executor": "fast"}, roulade.InputError),
        ({"tune": 60}, roulade.InputError),
        ({"sizes": {"T": -1}}, roulade.InputError),
        ({"shapes": {"x": (1,)}}, roulade.InputError),
        ({"target": "abacus"}, roulade.InputError),
        ({"target": "vulkan"}, roulade.UnsupportedError),
        ({"weights": "int3"}, roulade.InputError),
        ({"args": torch.ones(3, 1, 12)}, roulade.InputError),
    ],
)
def test_a_wrong_option_is_named(lstm, options, error):
    with pytest.raises(error, match=next(iter(options))):
        roulade.compile(lstm, **options)


def test_a_missing_c_compiler_is_named(lstm, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(roulade.RouladeError, match=r"no C compiler was found.*roulade\[cross\]"):
        roulade.compile(lstm)

"""What can be checked of CUDA with no GPU: nvcc's verdict, and the host side on a mock driver."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from devices import absence, every_kind, every_kind_of_input, need
from graphs import compiled

import roulade
from roulade.codegen import devices

HERE, SM_90 = Path(__file__).parent, {"kind": "cuda", "arch": "sm_90"}


@pytest.fixture
def nvcc():
    try:
        return devices.nvcc()
    except roulade.RouladeError as error:
        pytest.skip(str(error))


@pytest.fixture
def no_gpu():
    if not absence("cuda"):
        pytest.skip("there is a GPU")


def test_a_library_builds_and_exports_with_no_gpu(nvcc, no_gpu, tmp_path):
    inputs = every_kind_of_input()
    model = compiled(lambda *xs: list(every_kind(*xs)), *inputs, target=SM_90)
    model.export(tmp_path / "model.so")
    assert b"-arch sm_90" in (tmp_path / "model.so").read_bytes()  # As ptxas notes it.
    for each in model, roulade.load(tmp_path / "model.so"):
        with pytest.raises(roulade.RouladeError, match="cannot run the model on cuda"):
            each(*inputs)


def test_what_is_missing_is_named(nvcc, no_gpu, monkeypatch, tmp_path):
    def build(**options):
        roulade.compile(torch.nn.Tanh(), (torch.ones(3),), **options)

    with pytest.raises(roulade.RouladeError, match=r"no CUDA device.*'arch': 'sm_90'"):
        build(target="cuda")
    with pytest.raises(roulade.RouladeError, match="cannot tune for cuda"):
        build(target=SM_90, tune=roulade.Tuning(trials=1))
    with pytest.raises(roulade.RouladeError, match="sm_12"):
        build(target={"kind": "cuda", "arch": "sm_12"})
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(roulade.RouladeError, match="needs nvcc"):
        devices.nvcc()


def test_the_host_side_on_a_mock_driver(nvcc, tmp_path):
    need("opencl")
    # nvcc knows where cuda.h is.
    subprocess.run([nvcc, "-c", "-Xcompiler=-fPIC", HERE / "mock_cuda.c"], cwd=tmp_path, check=True)
    link = "cc -shared mock_cuda.o -lOpenCL -o libcuda.so.1"
    subprocess.run(shlex.split(link), cwd=tmp_path, check=True)
    (tmp_path / "nvcc").write_text("#!/bin/sh\ncp kernels.cu kernels.image\n")
    (tmp_path / "nvcc").chmod(0o700)
    paths = {
        name: os.pathsep.join(filter(None, (str(first), os.environ.get(name))))
        for name, first in {"PATH": tmp_path, "LD_LIBRARY_PATH": tmp_path}.items()
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", HERE / "on_mock_cuda.py"]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

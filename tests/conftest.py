import os

import pytest
import torch

import roulade

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--mcpu", help="take this machine for an older CPU, such as haswell")
    parser.addoption("--target", help="compile for this in place of the CPU, such as opencl")


def pytest_configure(config):
    torch.manual_seed(0)
    if name := config.getoption("mcpu"):
        roulade.import_tvm()
        from tvm.target import codegen

        codegen.llvm_get_system_cpu = lambda: name
    if device := config.getoption("target"):
        roulade.import_tvm()
        from roulade import codegen

        def make_target(target="cpu", threads=None, system="linux", make=codegen.make_target):
            return make(device if target == "cpu" else target, threads, system)

        codegen.make_target = codegen.levels.make_target = make_target


@pytest.fixture(autouse=True, scope="session")
def cache_of_fixtures(tmp_path_factory):
    """Those of a wider scope than a test's run before `own_cache`."""
    os.environ["ROULADE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test reads the user's records, or another test's."""
    monkeypatch.setenv("ROULADE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def same_random_weights():
    torch.manual_seed(0)

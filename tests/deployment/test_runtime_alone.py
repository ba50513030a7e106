"""`roulade_runtime` needs only NumPy, and nothing that only Linux has."""

import sys
from pathlib import Path

from c_programs import needs, run

pytestmark = needs()

STORED = Path(__file__).parents[1] / "stored"
CALLING = f"""import pickle, shutil, numpy as np, roulade_runtime
def totals(model):
    feeds = dict(zip(model.input_names, (np.array([1, 3]), np.array(0))))
    return model.run(feeds)["totals"][-1].tolist()
for number in 1, 2, 3:  # Each takes the place of one that is still loaded.
    shutil.copy(f"{STORED}/format-{{number}}-graph.so", "next.so")
    shutil.move("next.so", "net.so")
    globals()[f"model_{{number}}"] = roulade_runtime.load("net.so")
for model in model_1, model_2, model_3:
    assert totals(model) == [12, 14, 16]
    assert totals(model.clone()) == totals(pickle.loads(pickle.dumps(model))) == [24, 28, 32]
"""


def test_it_imports_only_numpy_and_the_standard_library(tmp_path):
    script = f"""import sys, numpy
before = set(sys.modules)
{CALLING}
new = {{name.partition(".")[0] for name in set(sys.modules) - before}}
print(*new - sys.stdlib_module_names - {{"numpy"}})"""
    assert run(tmp_path, sys.executable, "-c", script).split() == ["roulade_runtime"]


def test_without_what_only_linux_has(tmp_path):
    script = """import os, pathlib, platform, numpy, logging, random, threading
del os.pread, os.pwrite, os.symlink, os.sched_getaffinity, os.sched_setaffinity, os.register_at_fork
platform.machine = lambda: "AMD64"
from roulade_runtime import native
native._DESCRIPTORS = pathlib.Path("nowhere")
"""
    run(tmp_path, sys.executable, "-c", script + CALLING)


def test_loading_needs_no_temporary_folder(tmp_path):
    script = f"""import tempfile, roulade_runtime
tempfile.tempdir = "nowhere"
print(roulade_runtime.load("{STORED}/format-3-graph.so").methods)"""
    assert "forget" in run(tmp_path, sys.executable, "-c", script)


def test_a_library_for_the_vm_says_that_tvm_is_missing(tmp_path):
    script = f"""import logging, sys, roulade_runtime
sys.modules["tvm"] = None
logging.basicConfig(stream=sys.stdout)
for number in 3, 1:
    try:
        roulade_runtime.load(f"{STORED}/format-{{number}}-vm.so")
    except roulade_runtime.RouladeError as error:
        print(error)"""
    warning, error = run(tmp_path, sys.executable, "-c", script).splitlines()
    assert warning.startswith("WARNING") and "its own loops" in warning
    assert "`apache-tvm`" in error


def test_roulade_says_how_to_get_its_runtime_back(tmp_path):
    script = """import sys
sys.modules["roulade_runtime"] = None
try:
    import roulade
except ImportError as error:
    print(error)"""
    assert "--force-reinstall" in run(tmp_path, sys.executable, "-c", script)

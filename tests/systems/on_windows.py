"""What test_windows_python.py runs under wine, in a folder with libraries and expected results."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import roulade_runtime
from roulade_runtime import InputError, ModelError, files, load

assert sys.platform == "win32"
known = np.load("expected.npz")
x = known["x"]
tempfile.tempdir = tempfile.mkdtemp(dir=Path.cwd())


def fails(error, text, work):
    try:
        work()
    except error as found:
        assert text in str(found), found
    else:
        raise AssertionError(f"no {error.__name__}: {text}")


def close(got, name):
    np.testing.assert_allclose(got, known[name], rtol=1e-4, atol=1e-4)


def state_clones_and_methods():
    model, calls = load("net.dll", verify=True), np.array(0, "int64")
    assert model.contexts.threads == min(2, os.cpu_count())
    close(model(x, calls), "first")
    for twin in model.clone(), model.clone(threads=1), pickle.loads(pickle.dumps(model)), model:
        close(twin(x[:7], calls), "second")
    assert calls == 5
    close(model.state["total"], "total")
    model.forget()
    close(model(x, calls), "first")
    fails(InputError, "must have the shape", lambda: model(x[:, :3], calls))
    with ThreadPoolExecutor(3) as pool:
        streams = [load("net.dll", reserve=True, flush_denormals=True) for _ in range(6)]
        for y in pool.map(lambda stream: stream(x, calls.copy()), streams):
            close(y, "first")


def names():
    Path("ä 文").mkdir()
    for name in "ä 文/模型.dll", "ä 文/bare", "ä 文/net.so":
        shutil.copy("other.dll", name)
        close(load(name)(x[:1, :8]), "other")


def replacement():
    """Windows keeps a loaded library from being replaced, until it is dropped."""
    shutil.copy("other.dll", "live.dll")
    model = load("live.dll")
    fails(PermissionError, "", lambda: Path(shutil.copy("net.dll", "next.dll")).replace("live.dll"))
    close(model(x[:1, :8]), "other")
    del model
    gc.collect()
    Path("next.dll").replace("live.dll")
    close(load("live.dll")(x, np.array(0, "int64")), "first")


def other_files():
    fails(ModelError, "for linux, and this system is windows", lambda: load("linux.so"))
    fails(ModelError, "checksum does not match", lambda: load("damaged.dll", verify=True))
    fails(ModelError, "not exported by Roulade", lambda: load(sys.executable))
    Path("cut.dll").write_bytes(Path("net.dll").read_bytes()[:-1000])
    fails(ModelError, "cut off", lambda: load("cut.dll"))


def scratch_folders():
    """That of a process that died goes, as does the one of the pickle above. A live one stays."""
    script = f"""import os, tempfile, roulade_runtime.files as files
tempfile.tempdir = {tempfile.tempdir!r}
with files.temporary_folder(): os._exit(0)"""
    gc.collect()
    with files.temporary_folder() as live:
        subprocess.run([sys.executable, "-c", script], check=True)
        assert len(list(live.parent.iterdir())) == 2
        files.clear_abandoned()
        assert list(live.parent.iterdir()) == [live]
    assert not list(live.parent.iterdir())


for check in state_clones_and_methods, names, replacement, other_files, scratch_folders:
    check()
print("passed with", roulade_runtime.__name__, "on", *sys.version_info[:2], np.__version__)

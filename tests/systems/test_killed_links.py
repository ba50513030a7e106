"""An export that is killed while a compiler runs."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time

from deployment.damage import compiled
from machines import needs_zig

from roulade_runtime.library import checksums


@needs_zig
def test_a_later_export_clears_what_the_compiler_left(tmp_path, monkeypatch):
    model, path = compiled(system="windows"), tmp_path / "net.dll"
    model.export(path)
    before = checksums(path)
    (temporary := tmp_path / "tmp").mkdir()
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    script = "import pickle; pickle.load(open('model', 'rb')).export('net.dll')"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, process_group=0) as child:
        while child.poll() is None and not any(temporary.glob("*/zig")):
            time.sleep(0.005)
        os.killpg(child.pid, signal.SIGKILL)
    assert child.returncode == -signal.SIGKILL and any(temporary.iterdir())
    assert checksums(path) == before
    model.export(path)
    assert not any(temporary.iterdir()) and not any(tmp_path.glob(".roulade-*"))

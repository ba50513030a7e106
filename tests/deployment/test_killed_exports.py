"""An export may be killed, or meet another, between any two of its lines."""

import os
import sys
from pathlib import Path

import pytest
from c_programs import needs, run

pytestmark = needs()

STORED = Path(__file__).parents[1] / "stored"
# `export(model, n, act)` calls `act` before the nth of the lines that deal with files.
STEPPING = f"""import itertools, os, signal, sys, roulade_runtime
from pathlib import Path
from roulade_runtime.files import temporary_folder
old, new = (roulade_runtime.load(f"{STORED}/format-{{n}}-graph.so") for n in (2, 3))
def contents(model):
    model.export("out/net.so")
    return {{path.name: path.read_bytes() for path in Path("out").iterdir()}}
after, before = contents(new), contents(old)

def export(model, n, act):
    seen = set()
    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("runtime/files.py", "runtime/library.py")):
            return None
        if event == "line":
            count = len(seen)
            seen.add((frame.f_code, frame.f_lasti, frame.f_back.f_lasti, frame.f_locals.get("k")))
            if count == n < len(seen):
                act()
        return trace
    sys.settrace(trace)
    with temporary_folder() as folder:  # As for linking.
        (folder / "object").write_text("code")
        model.export("out/net.so")
        assert (folder / "object").read_text() == "code"
    sys.settrace(None)
    return n < len(seen)
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    return lambda script: run(tmp_path, sys.executable, "-c", script, env=environment)


def test_a_killed_export_leaves_whole_files_and_a_later_one_clears_the_rest(python):
    script = """
littered = 0
for n in itertools.count():
    if not (child := os.fork()):
        export(new, n, lambda: os.kill(os.getpid(), signal.SIGKILL))
        os._exit(0)
    if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
        break
    assert all(Path("out", name).read_bytes() in (before[name], after[name]) for name in after)
    littered += len(os.listdir("out")) > len(after) and len(os.listdir("tmp")) > 0
    assert contents(old) == before and not os.listdir("tmp"), n
print(status, littered)"""
    status, littered = map(int, python(STEPPING + script).split())
    assert status == 0 and littered > 20


def test_an_export_leaves_the_files_of_a_live_one_alone(python):
    script = """
def another():
    if not (child := os.fork()):
        old.export("out/other.so")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
for n in itertools.count():
    if not export(new, n, another):
        break
    for path in Path("out").glob("other*"):
        path.unlink()
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == after, n
    assert not os.listdir("tmp")
print(n)"""
    assert int(python(STEPPING + script)) > 50


def test_only_scratch_folders_are_cleared(python, tmp_path):
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious/file").touch()
    (tmp_path / "out/.roulade-notes.part").mkdir()
    (tmp_path / f"out/.roulade-{'0' * 16}.part").symlink_to(tmp_path / "precious")
    python(f"import roulade_runtime as r; r.load('{STORED}/format-3-graph.so').export('out/a.so')")
    assert len(list((tmp_path / "out").glob(".roulade-*"))) == 2
    assert list((tmp_path / "precious").iterdir()) == [tmp_path / "precious/file"]

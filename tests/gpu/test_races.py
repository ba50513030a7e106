"""PoCL runs a group's items one after another, which hides races. Oclgrind reports them, as well as
reads out of bounds and barriers that some items miss. Set EXAMPLES to try more schedules."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from devices import lacking
from graphs import B, T, any_knobs, normal, program_of
from test_scans import CELLS, LSTM, delta_rule, looped, lstm, selective, swapping

from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.codegen.devices import write_launches
from roulade.codegen.grid import GridBuilder
from roulade.ir import Value
from roulade.schedules import template_for

TARGET = make_target({"kind": "opencl", "max_num_threads": 64})


def gated(x, weight):
    a, b = ops.split(ops.matmul(x, weight), -1, 2)
    return a * b


PROGRAMS = {
    "packed matmul": (lambda x: gated(x, ops.constant(normal(19, 2 * 7))), (T, 19)),
    "matmul": (ops.matmul, (2, 5, T), (2, T, B)),
    "reductions": (lambda x: (ops.softmax(x, 1), ops.sum_of(x, 0)), (T, 37)),
    "sort": (lambda x: ops.sort(x, 1)[1], (2, 77)),
    "scan": looped(selective, CELLS[selective]),
    "scan of matrices": looped(delta_rule, ([(2, 5, 9), (2, 5)], [(2, 5), (2, 9)])),
    "scan that swaps": looped(swapping, CELLS[swapping], reverse=True),
    "cell": looped(lstm, LSTM),
    "running total": (lambda x: ops.cumulative("sum", x, 1), (2, 700)),
    "scatter": (
        lambda x, rows: ops.put(x, [rows], ops.take(x, rows)),
        (T, 3),
        Value((4,), "int64"),
    ),
}


def complaints(template, knobs, folder, monkeypatch):
    task, launch, grid = template.task, GridBuilder.launch, []
    with monkeypatch.context() as patch:
        patch.setattr(GridBuilder, "launch", lambda *a: grid.extend(a[1:]) or launch(*a))
        write_launches(folder, [template.build(knobs, "k")], "opencl", None)
    groups, items = map(task.typical, grid)
    sizes = [task.typical(x.nbytes) for x in task.graph.inputs + task.graph.outputs]
    if task.packed is not None:
        chunks = template.pack(knobs, task.constants[task.packed].data)
        sizes[task.packed] = sum(chunk.nbytes for chunk in chunks)
    lines = ["kernels.image", "on_k", f"{groups * items} 1 1", f"{items} 1 1"]
    lines += [f"<size={nbytes} uchar fill=0>" for nbytes in (*sizes, 32)]
    lines += [f"<size=8 long> {n}" for n in (*(task.sizes[s] for s in task.symbols), 0, 0)]
    (folder / "run.sim").write_text("\n".join(lines) + "\n")
    command = "oclgrind-kernel --data-races --uniform-writes --build-options -w run.sim"
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True)
    return done.returncode, re.sub(r"\d+ warnings? generated.\n", "", done.stderr)


@pytest.fixture(autouse=True)
def oclgrind():
    if not shutil.which("oclgrind-kernel"):
        lacking("Oclgrind is not installed")


def templates(name):
    tasks = pipeline.lower(program_of(*PROGRAMS[name], typical=11), target=TARGET)
    return [template_for(task, TARGET) for task in tasks]


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_have_no_races_and_stay_in_bounds(name, tmp_path, monkeypatch):
    pick = any_knobs(np.random.default_rng(0))
    for template in templates(name):
        others = (pick(template) for _ in range(int(os.environ.get("EXAMPLES", 1))))
        for knobs in template.default(), *others:
            assert complaints(template, knobs, tmp_path, monkeypatch) == (0, ""), knobs


def test_a_missing_barrier_would_be_found(tmp_path, monkeypatch):
    (template,) = templates("packed matmul")
    monkeypatch.setattr(GridBuilder, "barrier", lambda _: None)
    assert "data race" in complaints(template, template.default(), tmp_path, monkeypatch)[1]

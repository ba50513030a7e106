"""A library for the VM runs where there is TVM and no Roulade."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from graphs import T, built, normal, program_of
from programs import history, positives, put_rows

from roulade import ops


def test_in_a_process_that_cannot_import_roulade(tmp_path):
    weight = normal(512, 512) / 30

    def step(state, row):
        after = [ops.tanh(ops.matmul(state[0], ops.constant(weight)) + row[0])]
        return after, after

    def recurrent(x):
        return ops.scan(step, [ops.full((1, 512), 0, "float32")], [x], T)[1][0]

    programs = {
        "recurrent": program_of(recurrent, (T, 1, 512)),
        "positives": positives(),
        "history": history(),
        "put": put_rows(),
    }
    for name, program in programs.items():
        built(program, "vm").export(tmp_path / f"{name}.so")
    np.save(tmp_path / "weight.npy", weight)
    shutil.copy(Path(__file__).parent / "in_stock_tvm.py", tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "in_stock_tvm.py"],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr

"""Quantised matmuls for Arm, run under emulation."""

import subprocess

import numpy as np
import pytest
from c_programs import call, needs
from graphs import compiled

from roulade import ops
from roulade.ops.quantized import block_matmul, block_weight, centred

COMPILER = "aarch64-linux-gnu-gcc"


@needs(COMPILER, "qemu-aarch64")
@pytest.mark.parametrize("cpu", ["cortex-a76", "cortex-a53"])
def test_sums_are_exact_with_and_without_the_instruction(cpu, tmp_path):
    random = np.random.default_rng(0)
    x, weight = (
        random.integers(0, 256, (3, 70), "uint8"),
        random.integers(-128, 128, (70, 9), "int8"),
    )
    x[0], weight[:, 0] = 255, -128
    rows, codes = random.integers(-127, 128, (3, 70)).astype("f"), random.integers(0, 16, (70, 9))
    rows[:, ::32] = 127  # So that rounding leaves them as they are.
    small = block_weight(4, 32, codes, np.ones((3, 9)), np.array(8))

    def function(x, rows):
        exact = ops.matmul(centred(x, None), centred(ops.constant(weight), None))
        return exact, block_matmul(rows, *small, rounds=True)

    target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": cpu}
    model = compiled(function, x, rows, target=target)
    expected = [x.astype("int32") @ weight, (rows @ (codes - 8)).astype("f")]
    launcher = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu
    results = call(tmp_path, model, [], [x, rows], expected, COMPILER, launcher)
    for pair in zip(results, expected, strict=True):
        np.testing.assert_array_equal(*pair)
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "net.so"])
    assert (b"sdot" in listing) == (cpu == "cortex-a76")

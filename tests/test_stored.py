"""Libraries of every released format still load and run. Never build these files again."""

import platform
from pathlib import Path

import numpy as np
import pytest

import roulade

STORED = Path(__file__).parent / "stored"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they hold x86-64 code")
@pytest.mark.parametrize("name", ["format-1-graph.so", "format-1-vm.so"])
def test_a_stored_library(name):
    """Each looks up rows of `arange(12).reshape(4, 3)`, and keeps their running total as state."""
    model = roulade.load(STORED / name)
    first = model(np.array([1, 3]))
    np.testing.assert_array_equal(first["totals"], [[3, 4, 5], [12, 14, 16]])
    np.testing.assert_array_equal(model.run({"ids": np.array([0])})["totals"], [[12, 15, 18]])
    with pytest.raises(roulade.InputError, match="index 4 is out of range"):
        model(np.array([4]))
    model.reset()
    np.testing.assert_array_equal(model(np.array([2]))["totals"], [[6, 7, 8]])
    assert model.report.loops[0].trips == "T"
    assert model.report.executor in name

"""Stored libraries export, clone and run from C. test_stored.py calls them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from c_programs import call, needs

import roulade

STORED = Path(__file__).parents[1] / "stored"
IDS, TOTALS = np.array([1, 3]), np.float32([[3, 4, 5], [12, 14, 16]])

pytestmark = needs()


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_format_1_is_exported_and_copied_with_its_state(executor, tmp_path):
    roulade.load(STORED / f"format-1-{executor}.so").export(tmp_path / "again.so")
    assert (tmp_path / "again.h").exists() == (executor == "graph")
    model = roulade.load(tmp_path / "again.so")
    np.testing.assert_array_equal(model(IDS)["totals"], TOTALS)
    for twin in model.clone(), pickle.loads(pickle.dumps(model)), model:
        np.testing.assert_array_equal(twin(IDS)["totals"], TOTALS + TOTALS[-1])


def test_format_1_runs_from_c(tmp_path):
    model = roulade.load(STORED / "format-1-graph.so")
    np.testing.assert_array_equal(call(tmp_path, model, [2], [IDS], [TOTALS]), [TOTALS])

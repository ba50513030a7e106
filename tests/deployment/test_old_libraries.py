"""Stored libraries export, clone, and run from C and TVM."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from c_programs import build, call, needs, run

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


@pytest.mark.parametrize("number", [2, 3, 4])
@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_later_formats_from_python(executor, number):
    """stored/make_libraries.py has the model."""
    model, calls = roulade.load(STORED / f"format-{number}-{executor}.so"), np.array(0)
    np.testing.assert_array_equal(model(IDS, calls)["totals"], TOTALS)
    with pytest.raises(roulade.InputError, match="index 4 is out of range"):
        model(np.array([4]), calls)
    for twin in model.clone(), pickle.loads(pickle.dumps(model)), model:
        result = twin(np.array([0, 1]), calls)
        assert (result["totals"][0].tolist(), result["odd"].tolist()) == ([12, 15, 18], [1, 3, 1])
    model.reset()
    assert (model(np.array([2]), calls)["odd"].size, calls) == (0, 5)
    assert model.report.executor == executor
    model.state["total"] = np.float32([1, 1, 1])
    assert (model(IDS, calls)["totals"][0].tolist(), len(model.state["seen"])) == ([4, 5, 6], 3)


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_format_3_has_its_methods_and_settings(executor):
    model = roulade.load(STORED / f"format-3-{executor}.so", flush_denormals=True, reserve=True)
    model(IDS, np.array(0))
    model.forget()
    assert model(np.array([1]), np.array(0))["odd"].tolist() == [1]


@pytest.mark.parametrize("number", [2, 3, 4])
@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_later_formats_from_c(executor, number, tmp_path):
    roulade.load(STORED / f"format-{number}-{executor}.so").export(tmp_path / "net.so")
    source = """#include "net.h"
    int main(void) {
      net_t *net = net_create();
      int64_t ids[] = {1, 2}, calls = 0, count;
      const int64_t *odd;
      float totals[6];
      for (int k = 0; k < 2; k++) CHECK(!net_run(net, 2, ids, &calls, totals, &odd, &count));
      CHECK(calls == 2 && totals[3] == 18 && count == 2 && odd[1] == 1);
    }"""
    build(tmp_path, source, "./net.so")
    run(tmp_path, "./main")


@pytest.mark.parametrize("number", [2, 3, 4])
def test_later_formats_from_tvm(number):
    tvm = roulade.import_tvm()
    module = tvm.runtime.load_module(STORED / f"format-{number}-vm.so")
    ids, calls = map(tvm.runtime.tensor, (IDS, np.array(0)))
    totals, odd = tvm.relax.VirtualMachine(module, tvm.cpu())["main"](ids, calls)
    np.testing.assert_array_equal(totals.numpy(), TOTALS)
    assert (odd.numpy().tolist(), calls.numpy()) == ([1, 3], 1)


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_format_4_keeps_its_checksum(executor):
    model = roulade.load(STORED / f"format-4-{executor}.so", verify=True)
    np.testing.assert_array_equal(model(IDS, np.array(0))["totals"], TOTALS)

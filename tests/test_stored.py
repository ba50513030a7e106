"""Libraries and records of every released format still work. Never make these files again."""

import platform
from pathlib import Path

import numpy as np
import pytest
from graphs import T, program_of

import roulade
from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.scheduler.records import Store, best_of
from roulade.schedules import template_for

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


def stored_templates():
    """One task of each kind that has records in the folder."""
    dense, kernel = ops.constant(np.ones((64, 96), "f")), ops.constant(np.ones((16, 16, 3, 3), "f"))
    sparse, window = (
        ops.constant(np.eye(64, dtype="f")),
        ops.Window((3, 3), (1, 1), [(0, 0)] * 2, (1, 1)),
    )

    def function(x, image):
        a, b, c = ops.split(ops.matmul(x, dense), -1, 3)
        gated, y = ops.tanh(a) * b + c, ops.conv(ops.move_axis(image, -1, 1), kernel, None, window)
        return gated, ops.matmul(x, sparse), ops.sum_of(x * x, [-1]), y

    tasks = pipeline.lower(program_of(function, (T, 64), (1, 12, 12, 16)))
    return [template_for(task, make_target("x86-64", 2)) for task in tasks]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they are of an x86-64 CPU")
@pytest.mark.parametrize("name", ["format-1-cache", "format-2-cache", "format-3-cache"])
def test_stored_records_still_apply(name, caplog):
    """A change to a task's key or knobs needs a migration of its records."""
    templates = stored_templates()
    store = Store(STORED / name, templates[0].target, "stored")
    assert len(templates) == 5
    for template in templates:
        best = best_of(store.of(template))
        assert best.speedup == 2 and best.knobs != template.default()
    assert not caplog.text

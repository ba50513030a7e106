"""MetaSchedule on a task's own blocks: its kernels, and their way through tuning and records."""

import json
import os
import sys

import numpy as np
import pytest
from graphs import B, T, close, compiled, normal
from tuning_cases import CRASH, choose, inject, only_task, record_files, stored, timed
from tvm import te

import roulade
from roulade import InputError, Tuning, ops
from roulade.codegen import make_target
from roulade.ir import Value
from roulade.scheduler.evolution import CostModel
from roulade.scheduler.traces import TraceSearch
from roulade.schedules import Trace, Traced, template_for
from roulade.schedules.traced import Declined

SEEDS = int(os.environ.get("SEEDS", 1))


def any_trace(seed):
    """Picks a trace however slow it looks, or the default where MetaSchedule has none."""

    def pick(template):
        traced = Traced(template)
        try:
            search = TraceSearch(traced, CostModel([template], 0), seed)
        except Declined:
            return template.default()
        schedules = filter(None, (search._drawn() for _ in range(50)))
        traces = (Trace(x.trace.as_json(), template.target.threads) for x in schedules)
        pick.traces += [next(filter(traced.valid, traces))]
        return pick.traces[-1]

    pick.traces = []
    return pick


def traced(function, *inputs, seed=0, **options):
    model = compiled(function, *inputs, knobs=(pick := any_trace(seed)), **options)
    assert pick.traces
    return model


def pairwise(term, reduce=ops.sum_of):
    return lambda a, b: reduce(term(ops.unsqueeze(a, 1), ops.unsqueeze(b, 0)), [-1])


def layer(x):
    return ops.tanh(ops.matmul(x, ops.constant(normal(40, 50))) + ops.constant(normal(50)))


def cell(x):
    a, b, c = ops.split(ops.matmul(x, ops.constant(normal(40, 96))), -1, 3)
    return ops.tanh(a) * b + c


def convolution(x):
    window = ops.Window((3, 3), (2, 1), [(1, 1)] * 2, (1, 1))
    return ops.conv(x, ops.constant(normal(20, 6, 3, 3)), None, window)


distance = pairwise(lambda a, b: ops.apply("abs", a - b))
CASES = {
    "distance": (distance, (37, 24), (45, 24)),
    "distance of any rows": (distance, (T, 24), (B, 24)),
    "distance of any length": (distance, (16, T), (32, T)),
    "distance within a set": (lambda x: distance(x, x), (T, 8)),
    "max-plus": (pairwise(lambda a, b: a + b, ops.max_of), (T, 24), (45, 24)),
    "layer": (layer, (T, 40)),
    "cell": (cell, (T, 40)),
    "convolution": (convolution, (1, 6, T, 9)),
    "batched": (ops.matmul, (3, 19, 8), (3, 8, T)),
    "softmax": (lambda x: ops.softmax(x, -1), (T, 48)),
    "sum of all": (lambda x: ops.sum_of(x * x), (96, 100)),
    "transposed, times 0": (lambda x, y: ops.swap_axes(x) * 0 + y, (40, T), (T, 40)),
    "concatenation": (lambda x, y: ops.concat([x, y], 1) * 2, (T, 7), (T, 30)),
}


def unaligned(array):
    copy = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("name", CASES)
def test_a_trace_computes_what_the_template_does_at_any_size(name):
    function, *shapes = CASES[name]
    expected = compiled(function, *shapes)
    for seed in range(SEEDS):
        model = traced(function, *shapes, seed=seed + len(name))
        for sizes in {T: 20, B: 20}, {T: 1, B: 1}, {T: 3, B: 70}, {T: 67, B: 33}:
            xs = [normal(*(sizes.get(n, n) for n in s), seed=k) for k, s in enumerate(shapes)]
            close(model(*map(unaligned, xs)), expected(*xs))
            xs[0].flat[[0, 5, -1]] = np.inf, np.nan, -np.inf
            close(model(*xs), expected(*xs))


@pytest.mark.parametrize("dtype", ["float64", "float16", "int8", "bool"])
def test_other_dtypes(dtype):
    function = pairwise(ops.minimum, ops.max_of) if dtype == "bool" else distance
    a, b = ((normal(n, 12) * 3 - 3).clip(0).astype(dtype) for n in (9, 21))
    close(traced(function, a, b, executor="vm")(a, b), compiled(function, a, b)(a, b), 1e-3)


def test_a_lookup_out_of_range_is_a_fault_and_padded_rows_cause_none():
    table = normal(10, 24)
    model = traced(lambda ids: ops.take(ops.constant(table), ids) * 2, Value((T,), "int64"))
    close(model(np.array([9, 0, 3])), table[[9, 0, 3]] * 2)
    with pytest.raises(InputError, match="index 10 is out of range"):
        model(np.array([1] * 30 + [10]))


@pytest.mark.parametrize("seed", range(3))
def test_a_long_sum_does_not_drift(seed):
    x = np.full((2, 1 << 19), 0.1, "float32")
    close(traced(lambda x: ops.sum_of(x, [-1]), x, seed=seed)(x), x.sum(-1, "float64"), 1e-5)


def test_metaschedule_gets_the_blocks_of_the_task():
    text = str(Traced(only_task(distance, (32, 24), (64, 24))).module)
    assert (
        "T.axis.reduce(T.int64(24)" in text and '"abs", input0[v_i0, v_k] - s0[v_k, v_i1]' in text
    )


def test_other_tasks_decline():
    scatter = only_task(lambda x, y: ops.put(x, [ops.constant([0, 0])], y, "add"), (4, 9), (2, 9))
    on_gpu = template_for(only_task(distance, (8, 8), (8, 8)).task, make_target("opencl"))
    for template in scatter, on_gpu:
        with pytest.raises(Declined):
            TraceSearch(Traced(template), CostModel([template], 0), 0)


@pytest.fixture
def traces_win(monkeypatch):
    timed(monkeypatch.setattr, lambda knobs: 1e-3 if "trace" in knobs else 2e-3)


def test_a_winner_is_reported_stored_replayed_and_exported(traces_win, tmp_path, monkeypatch):
    a, b = te.placeholder((te.var("m"), 16), name="a"), te.placeholder((24, 16), name="b")
    k = te.reduce_axis((0, 16))
    y = te.compute((a.shape[0], 24), lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), k))
    model, tuning = roulade.from_te([a, b], y), Tuning(trials=12, log_dir=tmp_path)
    report = roulade.compile(model, tune=tuning, threads=1).report
    assert [(task.source, task.search) for task in report.tasks] == [("tuned", "metaschedule")]
    assert "tuned (metaschedule)" in repr(report)
    assert report.to_json()["tasks"][0]["search"] == "metaschedule"
    rounds = [json.loads(line) for line in (tmp_path / "rounds.jsonl").read_text().splitlines()]
    assert (rounds[0]["search"], rounds[0]["won"]) == ("template", False)
    assert [x["search"] for x in rounds if x["won"]] == ["metaschedule"]
    assert "SamplePerfectTile" in str(stored()[-1]["trace"])
    assert "tvm.s_tir.tensor_intrin" not in sys.modules

    monkeypatch.delattr(TraceSearch, "__init__")
    roulade.compile(model, threads=1).export(tmp_path / "distance.so")
    loaded, x, z = roulade.load(tmp_path / "distance.so"), normal(301, 16), normal(24, 16)
    assert loaded.report.tasks[0].search == "metaschedule"
    close(loaded(x, z), abs(x[:, None] - z).sum(-1))


def test_a_search_goes_on_from_the_records_and_a_damaged_trace_is_skipped(traces_win, caplog):
    template = only_task(distance, (24, 16), (32, 16))
    first = choose(template, trials=4)
    assert choose(template, trials=2).knobs == first.knobs and isinstance(first.knobs, Trace)
    assert len({json.dumps(x["knobs"]) for x in stored()}) == 7
    (path,) = record_files()
    path.write_text(path.read_text().replace("Reorder", "Tensorize"))
    assert choose(template).knobs == template.default()
    assert "damaged" in caplog.text


def test_a_trace_that_does_not_fit_is_not_valid():
    trace = any_trace(0)(only_task(distance, (24, 16), (32, 16)))
    template = Traced(only_task(lambda x: x + 1, (24, 16)))
    inlining = Trace([[["ComputeInline", ["b0"], [], []]], []], 1)
    assert not any(map(template.valid, (trace, inlining, Trace("text", 1), dict(trace))))


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        (f"if ((intptr_t)operands[0] % 16) {CRASH}", "at unaligned addresses: the worker died"),
        ("float *y = (float *)operands[2]; if (y[767] != y[767]) y[767] = 0;", "with NaN"),
    ],
)
def test_a_winner_must_pass_on_awkward_operands(traces_win, monkeypatch, statement, error):
    inject(monkeypatch.setattr, lambda knobs: statement * ("trace" in knobs))
    template = only_task(distance, (24, 16), (32, 16))
    assert choose(template, trials=3).knobs == template.default()
    assert any(error in (record["error"] or "") for record in stored())


def test_a_winner_must_report_the_faults_of_the_default(traces_win, monkeypatch):
    clamp = "int64_t *ids = (int64_t *)operands[0]; if (ids[7] > 9) ids[7] = 0;"
    monkeypatch.setattr("roulade.scheduler.candidates._entry", before_call(clamp))
    table = ops.constant(normal(10, 24))
    template = only_task(lambda ids: ops.take(table, ids), Value((8,), "int64"))
    assert choose(template, trials=3).knobs == template.default()
    assert any("it misses a fault" in (record["error"] or "") for record in stored())


def before_call(statement):
    from roulade.scheduler.candidates import _entry

    return lambda x: _entry(x).replace("  kernel(", statement * ("trace" in x.knobs) + " kernel(")


def test_traces_that_fail_leave_the_task_to_its_template(monkeypatch, caplog):
    timed(monkeypatch.setattr, lambda knobs: 1e-3)
    monkeypatch.setattr(Traced, "build", lambda *_: 1 / 0)
    choice = choose(only_task(distance, (24, 16), (32, 16)), trials=100, early_stop=False)
    assert choice.source == "tuned" and 8 < choice.trials < 30
    assert "not tuning" not in caplog.text

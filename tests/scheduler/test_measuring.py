"""Operands, the check of outputs, comparisons, and the cache that a kernel finds."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import normal
from tuning_cases import TARGET, dense, inject, only_task

from roulade import Tuning, ops
from roulade.ir import Value
from roulade.scheduler.bench import open_bench
from roulade.scheduler.candidates import Candidate
from roulade.scheduler.limits import Limits, footprint
from roulade.scheduler.measuring import PairedTimes, paired_timing, sample
from roulade.scheduler.operands import Operands, made_up, mismatch
from roulade.scheduler.records import Store
from roulade.scheduler.task_tuner import TaskTuner
from roulade.scheduler.tuning import Budget
from roulade.schedules import template_for


@pytest.fixture
def bench():
    with open_bench(TARGET, Budget(Tuning(trials=1)), None) as opened:
        yield opened


@pytest.mark.parametrize(
    ("found", "accepted"),
    [
        ([1.00001, 1e-6, np.nan, -np.inf, 3e38], True),
        ([1.1, 0, np.nan, -np.inf, 3e38], False),
        ([1, 0, 0, -np.inf, 3e38], False),
        ([np.nan, 0, np.nan, -np.inf, 3e38], False),
        ([1, 0, np.nan, np.inf, 3e38], False),
    ],
)
def test_outputs_may_differ_by_rounding_alone(found, accepted):
    task = only_task(lambda x: x + 1, (5,)).task
    expected, found = (np.float32(x).tobytes() for x in ([1, 0, np.nan, -np.inf, 3e38], found))
    assert (mismatch(task, expected, found) is None) == accepted


def test_made_up_indices_are_valid():
    table = ops.constant(normal(7, 1))
    task = only_task(lambda i: ops.take_along(table, i, 0), Value((500, 1), "int64")).task
    (x,) = (x for x in task.graph.inputs if x.dtype == "int64")
    assert set(made_up(task, x, np.random.default_rng(0))) == set(range(1, 7))


def test_constants_are_the_models_own(tmp_path):
    template = dense(12, 32, 64)
    (weight,) = (
        x
        for x in Operands(template.task, tmp_path, 0).of(template, template.default())
        if x.kind == "c"
    )
    assert set(np.fromfile(tmp_path / weight.file, "float32")) == set(normal(32, 64).ravel())


@pytest.mark.parametrize(
    ("challenger", "won"),
    [([0.9] * 8 + [5], True), ([0.99] * 9, False), ([0.5] * 6 + [1.1] * 3, False)],
)
def test_a_win_must_be_clear_and_steady(challenger, won):
    assert PairedTimes([1.0] * 9, challenger).won == won


def test_noise_alone_seldom_wins_a_duel():
    samples = np.random.default_rng(0).lognormal(0, 0.3, (1000, 2, 9))
    assert sum(PairedTimes(*map(list, pair)).won for pair in samples) < 40


def answering(incumbent, challenger, cores=1):
    """A worker in which the two sides of a paired timing take so many seconds."""
    answers = {"time 0": challenger, "time 1": incumbent, "cores ": cores}
    return SimpleNamespace(
        provide=lambda names: None,
        ask=lambda commands, timeout: [answers.get(command[:6], 0) for command in commands],
    )


@pytest.mark.parametrize(
    ("cores", "slices", "won"), [(1, 1, True), (0.5, 1, False), (0.5, 2, True)]
)
def test_fewer_threads_win_only_on_an_idle_machine(cores, slices, won):
    incumbent, challenger = (Candidate({}, [], [], 2, slices=n) for n in (2, slices))
    assert paired_timing(answering(2.0, 1.0, cores), incumbent, challenger, 2.0).won == won


@pytest.mark.parametrize(
    ("balances", "speedup", "won"),
    [((1, 0), 1.05, False), ((1, 0), 1.3, True), ((1, 1), 1.05, True), ((0, 1), 1.05, True)],
)
def test_balance_is_given_up_only_for_a_large_gain(balances, speedup, won):
    incumbent, challenger = (Candidate({"balance": b}, [], [], 2, slices=2) for b in balances)
    assert paired_timing(answering(speedup, 1.0), incumbent, challenger, speedup).won == won


def test_a_candidate_knows_its_threads_and_a_worker_its_cores(bench):
    template = template_for(dense(256, 256, 256).task, replace(TARGET, threads=2))
    tuner = TaskTuner(template, bench, Store(None, TARGET, "cpu"), 0, 0)
    serial = dense(256, 256, 256).default()
    built = bench.build([tuner.recipe(template.default()), tuner.recipe(serial)])
    assert [candidate.slices for candidate in built] == [2, 1]
    shares = bench.pool.workers[0].ask(["cores 2"] * 9, 10)
    assert max(shares) > 0 and min(shares) < 1.2


def test_a_duel_times_each_side_by_the_clock(bench, monkeypatch):
    template = dense()
    tuner = TaskTuner(template, bench, Store(None, TARGET, "cpu"), 0, 0)
    (quick,) = bench.build([tuner.recipe(template.default())])
    inject(monkeypatch.setattr, lambda knobs: "int usleep(unsigned); usleep(10000);")
    (slow,) = bench.build([tuner.recipe(template.default())])
    result = paired_timing(bench.pool.workers[0], slow, quick, 0.01)
    assert 0 < min(result.challenger) < 0.01 <= min(result.incumbent)


def test_only_kernels_outside_loops_meet_the_rest_of_the_model():
    layer, cell = dense(1, 32, 64).task, dense(1, 16, 64).task
    layer.weight, cell.weight, cell.looped = 3, 100, True
    assert footprint(layer, [layer, cell]) == 4 * 64 * (3 * 32 + 16)
    assert footprint(cell, [layer, cell]) == 0


@pytest.mark.parametrize(("looped", "copies"), [(False, 5), (True, 1)])
def test_cold_weights_take_turns_and_only_loops_count_trips(bench, monkeypatch, looped, copies):
    check = f"""static char *seen[8]; static int count, calls;
        int k = 0;
        while (k < count && seen[k] != operands[1]) k++;
        if (k == count) seen[count++] = operands[1];
        if (++calls >= {copies} && count != {copies}) abort();
        if (trip != {"calls - 1" if looped else 0}) abort();"""
    inject(monkeypatch.setattr, lambda knobs: check)
    template = dense(1, 32, 64)
    template.task.looped = looped
    tuner = TaskTuner(template, bench, Store(None, TARGET, "cpu"), copies * 4 * 32 * 64, 0)
    built = bench.build([tuner.recipe(template.default())])
    ((samples, _),) = bench.run(lambda worker, candidate: sample(worker, candidate, 10), built)
    assert min(samples) > 0


def test_the_limit_is_the_longer_of_computing_and_reading(bench):
    limits = Limits(bench)
    assert 1e8 < limits.flops < 1e12
    assert 1e8 < limits.bandwidth(1 << 20) < 1e12
    square, row = dense(512, 512, 512), dense(1, 512, 512)
    limits.flops, limits.bandwidth = 1e11, lambda nbytes, looped: 1e11 if nbytes < 1e7 else 1e10
    assert limits.floor(square, 0) == square.task.flops / 1e11
    assert limits.floor(row, 0) == row.task.nbytes / 1e11
    assert limits.floor(row, 10**8) == pytest.approx(row.task.nbytes / 1e10, rel=0.01)


@pytest.mark.parametrize(("side", "saving"), [(16, 4), (6, 2.25), (1, 1)])
def test_the_limit_allows_for_what_winograd_saves(bench, side, saving):
    weight = ops.constant(normal(32, 32, 3, 3))
    window = ops.Window((3, 3), (1, 1), [(0, 0)] * 2, (1, 1))
    image = Value((2, side + 2, side + 2, 32), "float32")

    def function(x):
        return ops.move_axis(ops.conv(ops.move_axis(x, -1, 1), weight, None, window), 1, -1)

    template = only_task(function, image)
    limits = Limits(bench)
    limits.flops, limits.bandwidth = 1e9, lambda nbytes, looped: 1e15
    assert limits.floor(template, 0) == pytest.approx(template.task.flops / saving / 1e9)

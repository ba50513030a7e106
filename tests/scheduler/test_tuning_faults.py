"""Candidates that misbehave, and processes that are interrupted or killed."""

import json
import os
import signal

import pytest
from tuning_cases import (
    CRASH,
    HANG,
    alive,
    choose,
    dense,
    inject,
    only_task,
    script,
    slow_default,
    stored,
    until,
    workers_of,
)

from roulade.scheduler import task_tuner

GREEDY = "for (int k = 0; k < 64; k++) { void *volatile p = malloc(1 << 26); if (!p) exit(42); }"


def test_each_fault_costs_one_trial(monkeypatch):
    template = dense()
    faults = {
        CRASH: "Segmentation fault",
        HANG: "no answer in",
        GREEDY: "exit code 42",
        "((float *)operands[2])[5] += 1;": "wrong result: element 5",
        "not C": "does not build",
    }
    waiting = list(faults)

    def statement(knobs):
        return waiting.pop() if knobs != template.default() and waiting else ""

    inject(monkeypatch.setattr, statement)
    choice = choose(template, trials=6)
    failed = [record for record in stored() if record["error"]]
    assert (choice.trials, choice.source, len(failed)) == (6, "tuned", 5)
    assert all(any(text in record["error"] for record in failed) for text in faults.values())
    assert choice.knobs not in [record["knobs"] for record in failed]
    assert not workers_of(os.getpid())


def test_a_candidate_that_writes_nothing_does_not_win(monkeypatch):
    template = dense()
    write = type(template).write

    def only_the_default(self, code, knobs):
        if knobs == self.default():
            write(self, code, knobs)

    monkeypatch.setattr(type(template), "write", only_the_default)
    assert choose(template, trials=1).knobs == template.default()
    assert any("wrong result" in (record["error"] or "") for record in stored())


def test_a_task_whose_trials_all_fail_is_set_aside(monkeypatch, caplog):
    template = dense()
    inject(monkeypatch.setattr, lambda knobs: CRASH * (knobs != template.default()))
    choice = choose(template, trials=1000, early_stop=False)
    assert (choice.trials, choice.source) == (8, "default")
    assert "8 trials in a row failed: the worker died" in caplog.text


def test_a_task_whose_default_fails_does_not_stop_the_others(monkeypatch, caplog):
    broken, sound = dense(), only_task(lambda x: x + 1, (1000,))
    inject(monkeypatch.setattr, lambda knobs: CRASH * (knobs == broken.default()))
    assert [choice.trials for choice in choose(broken, sound, trials=1)] == [0, 1]
    assert "its default schedule failed" in caplog.text


def test_a_hang_does_not_outlast_the_budget(monkeypatch, clock, tmp_path):
    template, hanging = dense(), tmp_path / "hanging"
    clock.monotonic = lambda: 5.0 * hanging.exists()
    monkeypatch.setattr("roulade.scheduler.measuring._HANG_SECONDS", 3600)
    code = f'system("touch {hanging}");{HANG}'
    inject(monkeypatch.setattr, lambda knobs: code * (knobs != template.default()))
    assert choose(template, seconds=4, trials=1).knobs == template.default()
    assert hanging.exists() and not workers_of(os.getpid())


def test_a_killed_worker_is_replaced(monkeypatch):
    killed, quick_timing = [], task_tuner.quick_timing

    def kill_first(*arguments):
        (worker,) = workers_of(os.getpid())
        os.kill(worker, signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
        killed.append(worker)
        return quick_timing(*arguments)

    monkeypatch.setattr(task_tuner, "quick_timing", kill_first)
    assert choose(dense(), trials=2).trials == 2
    assert len(set(killed)) == 2
    assert not any(record["error"] for record in stored())


def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    template, run_round = dense(), task_tuner.TaskTuner.run_round

    def interrupted_in_the_next_round(self, count, costs):
        if self.history.speedups[-1] > 1:
            signal.raise_signal(signal.SIGINT)
        return run_round(self, 2, costs)

    slow_default(monkeypatch.setattr, template)
    monkeypatch.setattr(task_tuner.TaskTuner, "run_round", interrupted_in_the_next_round)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        choice = choose(template, trials=100, early_stop=False)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert choice.trials < 100 and choice.knobs != template.default()
    assert choose(template).knobs == choice.knobs


def test_after_kill_9_no_worker_is_left_and_the_next_run_goes_on(tmp_path):
    hanging = tmp_path / "hanging"
    code = f"""
from roulade.scheduler import measuring
measuring._HANG_SECONDS = 3600
choose(dense(), trials=2)
known = [record["knobs"] for record in stored()]
inject(setattr, lambda knobs: '' if knobs in known else 'system("touch {hanging}");' + HANG)
choose(dense(), trials=3)
"""
    with script(tmp_path, code) as process:
        try:
            until(lambda: hanging.exists() or process.poll() is not None)
            (worker,) = workers_of(process.pid)
        finally:
            process.kill()
    until(lambda: not alive(worker))

    def schedules():
        return {json.dumps(record["knobs"]) for record in stored()}

    assert len(schedules()) == 3
    assert choose(dense(), trials=3).trials == 3
    assert len(schedules()) > 3


@pytest.mark.parametrize("name", ["total_latency.tsv", "tuning.html"])
def test_a_log_that_cannot_be_written_is_a_warning(name, tmp_path, caplog):
    (tmp_path / name).mkdir()
    assert choose(dense(), trials=0, log_dir=tmp_path).latency
    assert "cannot write the logs" in caplog.text

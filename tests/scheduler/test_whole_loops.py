"""Tuning a group of loops. The libraries are built and run, and their times are scripted."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import close, normal, program_of
from tuning_cases import stored, timed

from roulade import Tuning, ops, pipeline
from roulade.cache import Builds
from roulade.codegen import make_target
from roulade.scheduler import Inference, choose_schedules, rounds, whole_loops, workload

X, WEIGHT = normal(600, 1, 32), normal(32, 32) / 6


def directions(x):
    def step(carried, rows):
        h = ops.tanh(rows[0] + ops.matmul(carried[0], ops.constant(WEIGHT)))
        return [h], [h]

    first = [ops.full((1, 32), 0, "float32")]
    return [ops.scan(step, first, [x], len(X), reverse)[1][0] for reverse in (False, True)]


@pytest.fixture
def compile_(monkeypatch):
    """The default takes 10 ms, and the loops in turns take what the test says."""
    program, machine = program_of(directions, X), make_target("cpu", 2)
    tasks, script = pipeline.lower(program), SimpleNamespace(in_turns=1e-2)
    timed(monkeypatch.setattr, lambda knobs: 1e-6)
    monkeypatch.setattr(rounds._Run, "until_done", lambda run: "no kernel is tuned")
    monkeypatch.setattr(
        workload,
        "_timed",
        lambda model, _: 1e-2 if model.report.groups[0].steps else script.in_turns,
    )

    def build(choices):
        return pipeline.build(program, choices, machine, ("graph", ""), Builds(None))

    def inferences(choices):
        return [Inference(build(choices), {"x0": X})]

    def compile_(in_turns=None, **options):
        script.in_turns = in_turns
        tuning = Tuning(**options) if options else None
        return build(choose_schedules(tasks, machine, tuning, None, inferences))

    return compile_


def test_a_winner_is_stored_replayed_and_can_lose_again(compile_, tmp_path):
    untuned = compile_()
    assert [(x.teams, x.source) for x in untuned.report.groups] == [(2, "default")]
    tuned, replayed = compile_(8e-3, trials=8, log_dir=tmp_path), compile_()
    for model, trials in (tuned, 1), (replayed, 0):
        (group,) = model.report.groups
        assert (group.schedule, group.source, group.trials) == ("in turns", "tuned", trials)
        assert model.report.estimated_latency == pytest.approx(8e-3)
        close(model(X), untuned(X))
    entry = json.loads((tmp_path / "rounds.jsonl").read_text())
    assert (entry["task"], entry["won"], entry["speedup"]) == (group.key, True, pytest.approx(1.25))

    compile_(2e-2, trials=16)
    assert compile_().report.groups[0].schedule == untuned.report.groups[0].schedule


def test_a_loser_is_not_tried_again(compile_):
    for _ in range(2):
        assert compile_(2e-2, trials=8).report.groups[0].teams == 2
    tried = [x["knobs"] for x in stored() if x["name"].startswith("loops") and not x["confirmed"]]
    assert len(tried) == 2 and tried[0] != tried[1]


def test_a_wrong_result_cannot_win(compile_, monkeypatch, caplog):
    def outputs(inference):
        return [np.array(inference.model.report.groups[0].teams)]

    monkeypatch.setattr(whole_loops, "_first_outputs", outputs)
    assert compile_(1e-3, trials=8).report.groups[0].teams == 2
    assert "wrong result" in caplog.text


def test_nothing_wins_while_other_programs_have_the_cores(compile_, monkeypatch):
    monkeypatch.setattr(whole_loops, "is_crowded", lambda worker, threads: True)
    (group,) = compile_(1e-3, trials=8).report.groups
    assert (group.teams, group.source) == (2, "default")

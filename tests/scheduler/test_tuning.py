"""Whole runs: budgets, results, and what they show and write."""

import io
import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from graphs import T
from tuning_cases import choose, dense, only_task, slow_default, stored, timed

import roulade
from roulade import InputError, Tuning
from roulade.scheduler.page import page
from roulade.scheduler.policy import History
from roulade.scheduler.progress import Progress
from roulade.scheduler.tuning import Budget
from roulade.scheduler.workers import Worker

NASTY = "<script>[bold]\x1b[2J"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("trials", x) for x in (-1, 2.5, True, "8")),
        *(("seconds", x) for x in (-1, float("nan"), float("inf"), "60")),
        *(("rpc", x) for x in ("host", "host:9190", "host:99999/key", 9190)),
        ("policy", "greedy"),
        ("log_dir", 3),
        ("seed", None),
        ("early_stop", "no"),
    ],
)
def test_a_wrong_option_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} must be .*, got {value!r}"):
        Tuning(**{name: value})


def test_the_default_budget_applies_only_where_there_is_no_other():
    assert Budget(Tuning()).seconds == 60
    assert Budget(Tuning(trials=np.int64(5))).seconds == float("inf")


def test_a_recurrent_model_is_tuned_logged_and_remembered(tmp_path, monkeypatch):
    timed(monkeypatch.setattr, lambda knobs: 1e-3)  # So the step has 200 times the share.
    model, x = torch.nn.LSTM(16, 32).eval().requires_grad_(False), torch.randn(200, 1, 16)
    compiled = roulade.compile(model, (x,), tune=Tuning(trials=5, log_dir=tmp_path))
    torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
    (step,) = (task for task in compiled.report.tasks if task.trials)
    assert (step.weight, step.trials, step.source) == (200, 5, "tuned")

    again = roulade.compile(model, (x,)).report
    assert again.estimated_latency == compiled.report.estimated_latency > 0
    assert [t.source for t in again.tasks] == [t.source for t in compiled.report.tasks]
    assert not any(task.trials for task in again.tasks)

    last = (tmp_path / "total_latency.tsv").read_text().splitlines()[-1].split("\t")
    assert last[::2] == ["ElapsedTime(s)", "EstimatedLatency(ms)", "Trials"]
    assert (float(last[3]), last[5]) == (pytest.approx(again.estimated_latency * 1e3, 1e-3), "5")
    entry = json.loads((tmp_path / "rounds.jsonl").read_text())
    assert (entry["task"], entry["trials"]) == (step.key, 5)
    assert "expected to gain" in entry["reason"]
    assert step.name in (tmp_path / "tuning.html").read_text()


def test_models_share_a_budget_and_their_common_tasks():
    models = [(torch.nn.Linear(24, 32).eval(), (torch.randn(8, 24),)) for _ in range(2)]
    roulade.tune(models, Tuning(trials=2))
    assert len({json.dumps([r["task"], r["knobs"]]) for r in stored()}) == 3
    assert [task.source for task in roulade.compile(*models[1]).report.tasks] == ["tuned"]


def test_a_faster_schedule_wins_and_is_dropped_once_it_is_slower(monkeypatch, caplog):
    template = dense(T)
    slow_default(monkeypatch.setattr, template)
    tuned = choose(template, trials=2)
    assert tuned.knobs != template.default()
    assert choose(template).knobs == tuned.knobs

    timed(monkeypatch.setattr, lambda knobs: 1e-3 if knobs == template.default() else 2e-3)
    assert choose(template, trials=1).knobs == template.default()
    assert choose(template).knobs == template.default()
    assert "slower than the default" in caplog.text


def test_round_robin_gives_every_task_a_turn():
    choices = choose(dense(64), dense(4), trials=9, policy="round-robin")
    assert [choice.trials for choice in choices] == [8, 1]


def test_a_space_that_is_used_up_ends_the_run_on_any_thread():
    template = only_task(lambda x: x + 1, (1000,))
    with ThreadPoolExecutor(1) as thread:
        choice = thread.submit(choose, template, trials=1000, early_stop=False).result()
    assert 0 < choice.trials < 50
    assert choice.trials == len({json.dumps(record["knobs"]) for record in stored()}) - 1


def test_seconds_are_kept(clock, monkeypatch):
    def lasting(function, seconds):
        def slowly(*arguments):
            clock.now += seconds
            return function(*arguments)

        return slowly

    template = dense()
    timed(monkeypatch.setattr, lambda knobs: 1e-3)
    monkeypatch.setattr(type(template), "build", lasting(type(template).build, 2.0))
    monkeypatch.setattr(Worker, "ask", lasting(Worker.ask, 0.5))
    choice = choose(template, seconds=60, early_stop=False)
    assert clock.now == pytest.approx(60, rel=0.1)
    assert choice.latency and choice.trials


def test_no_time_gives_the_default():
    choice = choose(dense(), seconds=0)
    assert (choice.source, choice.latency, choice.trials) == ("default", None, 0)


def test_a_log_dir_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="log_dir"):
        choose(dense(), trials=1, log_dir=tmp_path / "file")


def history():
    return History(NASTY, "key", "family", 10, 2000, 1e-6, 5e-7, [1.0, 1.25], trials=8, failures=3)


def show():
    tuning, histories = Tuning(seconds=50), [history()]
    with Progress(histories, tuning, Budget(tuning)) as progress:
        progress.round(histories[0])
        progress.finish("the end")


def test_progress_is_plain_lines_on_stderr_by_default(capsys):
    show()
    out, err = capsys.readouterr()
    assert not out and "\x1b" not in err
    assert "Estimated total 10.00 us, 1.25x" in err and "s left" in err


def test_progress_is_a_table_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    show()
    text = terminal.getvalue()
    assert all(part in text for part in ("GFLOP/s", "100%", "1.25x", "[bold]", "s left", "\x1b["))
    assert "\x1b[2J" not in text and "Round 1" not in text


@pytest.mark.parametrize(("logger", "level"), [("roulade", logging.WARNING), (None, logging.ERROR)])
def test_progress_can_be_silenced(logger, level, capsys, caplog):
    caplog.set_level(level, logger)
    show()
    assert capsys.readouterr().err == caplog.text == ""


def test_progress_goes_to_handlers_that_want_it(capsys, caplog):
    caplog.set_level(logging.INFO, "roulade")
    show()
    assert "Round 1" in caplog.text and not capsys.readouterr().err


def test_the_page_escapes_names_and_fetches_nothing():
    html = page([history()], [(1, 2e-5), (9, 1e-5)], {"building": 4.0}, "done", Tuning())
    assert "&lt;script&gt;" in html and "<polyline" in html and "50%" in html
    assert not any(part in html for part in ("<script", "src=", "href=", "url("))

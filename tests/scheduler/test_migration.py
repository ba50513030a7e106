"""Records outlive a new default, a new code generator and a new format."""

import json
from dataclasses import asdict, replace

import pytest
from graphs import normal
from tuning_cases import TARGET, choose, dense, only_task, others, record_files, save, stored, timed

from roulade import ops
from roulade.ir import Symbol
from roulade.scheduler import Choice
from roulade.scheduler.format_1 import keys_in_format_1
from roulade.scheduler.records import Store, cpu_model, family_of, new_record
from roulade.schedules import template_for


def store():
    return Store(None, TARGET, cpu_model())


def save_in_format_1(template, results, key=None):
    """`results` are knobs, a speedup and whether it is confirmed. Returns the file."""
    task, lines = template.task, []
    for knobs, speedup, confirmed in [(template.default(), 1.0, True), *results]:
        latency, error = (1 / speedup, None) if speedup else (None, "it crashed")
        record = new_record(template, knobs, latency=latency, speedup=speedup, error=error)
        line = asdict(replace(record, task=key or keys_in_format_1(task)[0], confirmed=confirmed))
        del line["generator"]
        lines.append(json.dumps({"format": 1, **store()._header, **line}) + "\n")
    path = store().folder / f"{family_of(task)}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(lines)
    return path


def test_an_unchanged_kernel_keeps_all_its_records_of_format_1(caplog):
    template = dense()
    best, slow, broken, *_ = others(template)
    results = [(best, 2.0, True), (slow, 0.5, False), (broken, None, False)]
    path = save_in_format_1(template, results)
    original = path.read_bytes()
    assert choose(template) == Choice(best, "tuned", 0.5)
    assert record_files() == [path]  # Only tuning writes.

    for _ in range(2):
        choose(template, trials=0)
    assert path.read_bytes() == original
    path.unlink()
    assert choose(template) == Choice(best, "tuned", 0.5)
    migrated = [(r["knobs"], r["speedup"], r["confirmed"]) for r in stored()]
    assert len(migrated) == 4 and all(result in migrated for result in results)
    assert {(r["format"], r["task"]) for r in stored()} == {(3, template.task.key)}
    assert "skipping" not in caplog.text


def test_kernels_that_were_tuned_apart_share_the_best_schedule():
    def function(x):
        return [ops.matmul(ops.select(x, 0, k), ops.constant(normal(32, 64))) for k in range(2)]

    template = only_task(function, (2, 12, 32))
    first, second = (template_for(x, TARGET) for x in template.task.specializations)
    fair, good, *_ = others(template)
    save_in_format_1(second, [(good, 2.0, True)])
    save_in_format_1(first, [(good, 1.01, False), (fair, 1.5, True)])
    assert choose(template) == Choice(good, "tuned", 0.5)


@pytest.mark.parametrize("wins", [True, False])
@pytest.mark.parametrize("change", ["kernel", "generator", "knobs"])
def test_any_other_record_is_a_starting_point_that_tuning_measures(change, wins, monkeypatch):
    template = dense()
    old = others(template)[-1]
    if change == "kernel":
        save_in_format_1(template, [(old, 3.0, True)], key="0" * 20)
    else:
        knobs = old | {"gone": 1} if change == "knobs" else old
        record = new_record(template, knobs, latency=1.0, speedup=3.0, confirmed=True)
        store().add(template.task, [replace(record, task="0" * 20, generator=-1)])
    untuned = choose(template)
    assert untuned.latency is None
    assert (untuned.knobs, untuned.source) == (old, "transferred") or change == "knobs"

    timed(monkeypatch.setattr, lambda knobs: 1e-3 if (knobs == old) == wins else 2e-3)
    expected = Choice(old if wins else template.default(), "tuned", 1e-3, 0)
    assert choose(template, trials=0) == expected
    count = len(stored())
    assert choose(template, trials=0) == expected and len(stored()) == count


def test_a_default_that_was_only_timed_gives_way_to_a_new_one(monkeypatch):
    template = dense()
    save(template, template.default(), 1.0)
    new = others(template)[0]
    monkeypatch.setattr(type(template), "guess", lambda _: new)
    assert choose(dense()) == Choice(new)


@pytest.mark.parametrize("seconds", [1.25e-3, 0.5e-3])
def test_the_stored_best_outlives_a_default_and_is_compared_with_the_new_one(seconds, monkeypatch):
    template = dense()
    best, fair, new, *_ = others(template)
    for knobs, speedup in (template.default(), 1.0), (fair, 1.5), (best, 2.0):
        save(template, knobs, speedup)
    monkeypatch.setattr(type(template), "guess", lambda _: new)
    assert choose(dense()) == Choice(best, "tuned", 0.5)

    timed(monkeypatch.setattr, lambda knobs: seconds if knobs == new else 1e-3)
    winner, latency = (best, 1e-3) if seconds > 1e-3 else (new, seconds)
    assert choose(dense(), trials=0) == Choice(winner, "tuned", latency)
    speedups = {json.dumps(r.knobs): r.speedup for r in store().of(dense())}
    assert speedups[json.dumps(fair)] == pytest.approx(seconds / 1e-3 * 1.5 / 2)


def test_records_still_apply_to_a_size_that_may_now_be_0():
    def template_at(low):
        return only_task(lambda x: ops.matmul(x, weight), (Symbol("T", low).size, 32))

    weight = ops.constant(normal(32, 64))
    best, *_ = others(old := template_at(1))
    save_in_format_1(old, [(best, 2.0, True)])
    assert choose(template_at(0)) == Choice(best, "tuned", 0.5)

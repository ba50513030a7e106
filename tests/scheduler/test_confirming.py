"""A run of tuning against the model as a whole, whose times are scripted."""

import pytest
from tuning_cases import TARGET, choose, dense, timed

from roulade import Tuning
from roulade.scheduler import Inference, choose_schedules, workload
from roulade_runtime.report import KernelTime


class Scripted:
    """A model whose kernels take `seconds(template, is_tuned)`, and whose call takes `more`."""

    def __init__(self, templates, choices, seconds, more):
        tuned = [choices[t.task].knobs != t.default() for t in templates]
        self.times = {t.task.key: seconds(t, x) for t, x in zip(templates, tuned, strict=True)}
        self.total = sum(self.times.values()) + more(any(tuned))

    def profile_feeds(self, feeds):
        return [KernelTime("", key, "", seconds, 1) for key, seconds in self.times.items()]

    def reset(self):
        pass


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Alone, any other schedule is twice as fast as the default."""
    templates = dense(64), dense(4)
    defaults = [template.default() for template in templates]
    timed(monkeypatch.setattr, lambda knobs: 2e-3 if knobs in defaults else 1e-3)
    monkeypatch.setattr(workload, "_timed", lambda model, feeds: model.total)

    def tune(seconds, more=lambda tuned: 0):
        def build(choices):
            return [Inference(Scripted(templates, choices, seconds, more), {})]

        monkeypatch.setattr("roulade.scheduler.rounds.ROUND_TRIALS", 2)
        tuning = Tuning(trials=4, policy="round-robin", log_dir=tmp_path)
        choices = choose_schedules([t.task for t in templates], TARGET, tuning, None, build)
        assert [c.knobs for c in choose(*templates)] == [c.knobs for c in choices.values()]
        kept = [choices[t.task].knobs != t.default() for t in templates]
        return kept, sum(choice.latency for choice in choices.values())

    tune.first = templates[0]
    return tune


def test_the_curve_starts_at_the_models_latency_and_falls_by_what_wins(tuned, tmp_path):
    kept, estimate = tuned(lambda _, is_tuned: 4e-3 if is_tuned else 8e-3)
    lines = (tmp_path / "total_latency.tsv").read_text().splitlines()
    assert [float(line.split("\t")[3]) for line in lines] == pytest.approx([16, 12, 8])
    assert (kept, estimate) == ([True, True], pytest.approx(8e-3))


def test_a_schedule_that_is_slower_in_the_model_is_dropped(tuned):
    def seconds(template, is_tuned):
        return 8e-3 if not is_tuned else 20e-3 if template is tuned.first else 4e-3

    assert tuned(seconds) == ([False, True], pytest.approx(12e-3))


def test_all_are_dropped_if_none_is_to_blame(tuned):
    result = tuned(lambda _, is_tuned: 4e-3 if is_tuned else 8e-3, lambda any_: 10e-3 * any_)
    assert result == ([False, False], pytest.approx(16e-3))


def test_the_estimate_follows_a_gain_that_is_less_than_promised(tuned):
    result = tuned(lambda _, is_tuned: 7e-3 if is_tuned else 8e-3)
    assert result == ([True, True], pytest.approx(14e-3))

"""A disk that fills up while tuning. The writes really fail: nothing is mocked."""

import resource
from contextlib import contextmanager

import pytest
from tuning_cases import choose, dense, record_files, slow_default, stored

from roulade import RouladeError
from roulade.scheduler import task_tuner


@contextmanager
def no_file_beyond(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def tuned(monkeypatch):
    """A template, and the schedule that an earlier run has found for it."""
    template = dense()
    slow_default(monkeypatch.setattr, template)
    best = choose(template, trials=1).knobs
    assert best != template.default()
    return template, best


def test_a_full_cache_is_one_warning_and_the_next_run_goes_on(tuned, caplog):
    (template, best), (path,) = tuned, record_files()
    earlier = b" " * (1 << 22) + path.read_bytes()  # The largest file, so it alone cannot grow.
    path.write_bytes(earlier)
    with no_file_beyond(len(earlier) + 20):
        assert choose(template, trials=2).trials == 2
    assert caplog.text.count("cannot store tuning records") == 1
    assert path.read_bytes()[:-20] == earlier
    assert choose(template).knobs == best

    assert choose(template, trials=1).trials == 1
    assert path.read_bytes().startswith(earlier) and len(stored()) > earlier.count(b"\n")


def test_full_logs_are_one_warning(tmp_path, caplog):
    for name in "total_latency.tsv", "rounds.jsonl":
        (tmp_path / name).symlink_to("/dev/full")
    assert choose(dense(), trials=1, log_dir=tmp_path).source == "tuned"
    assert caplog.text.count("No space left on device") == 1


def test_no_room_to_start_is_an_error_that_loses_nothing(tuned):
    template, best = tuned
    with pytest.raises(RouladeError, match="cannot write to a temporary"), no_file_beyond(1000):
        choose(template, trials=1)
    assert choose(template).knobs == best


def test_no_room_to_build_candidates_loses_nothing(tuned, monkeypatch):
    (template, best), attempt = tuned, task_tuner.TaskTuner._try

    def with_no_room(*arguments):
        with no_file_beyond(1000):
            return attempt(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(task_tuner.TaskTuner, "_try", with_no_room)
        assert choose(template, trials=1000).knobs == best
    again = choose(template, trials=1)
    assert (again.knobs, again.trials) == (best, 1)

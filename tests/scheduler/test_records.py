"""Records, and what a compile that does not tune makes of them."""

import json
import multiprocessing
from dataclasses import replace

import pytest
from graphs import T
from tuning_cases import TARGET, choose, dense, others, record_files, save, script, stored

from roulade import InputError
from roulade.scheduler import Choice
from roulade.scheduler.records import Store


def test_the_best_confirmed_record_is_used():
    template = dense()
    good, fair, lucky, *_ = others(template)
    save(template, good, 2.0)
    save(template, fair, 1.5)
    save(template, lucky, 4.0, confirmed=False)
    assert choose(dense()) == Choice(good, "tuned", 0.5, 0)
    assert {record["format"] for record in stored()} == {3}


def test_a_later_record_of_a_schedule_replaces_an_earlier_one():
    template = dense()
    save(template, template.default(), 1.0)
    save(template, others(template)[0], 2.0)
    save(template, others(template)[0], 0.5, confirmed=False)
    assert choose(template).knobs == template.default()


def test_a_task_that_was_only_measured_has_a_latency_but_is_not_tuned():
    template = dense()
    save(template, template.default(), 1.0)
    assert choose(template) == Choice(template.default(), "default", 1.0)


@pytest.mark.parametrize("where", [{"target": replace(TARGET, threads=2)}, {"cpu": "another"}])
def test_records_of_other_hardware_or_threads_are_not_used(where):
    template = dense()
    save(template, others(template)[0], **where)
    assert choose(template) == Choice(template.default())


@pytest.mark.parametrize(
    "change",
    [
        {"knobs": {"gone": 1}},
        {"generator": None},
        {"format": 4},
        {"latency": "fast"},
        {"speedup": float("nan")},
        {"knobs": None},
        {"extents": ["x"]},
    ],
)
def test_a_record_that_does_not_apply_is_skipped_with_a_warning(change, caplog):
    template = dense()
    save(template, others(template)[0])
    record_files()[0].write_text(json.dumps(stored()[0] | change) + "\n")
    assert choose(template) == Choice(template.default())
    assert "skipping" in caplog.text


@pytest.mark.parametrize("tail", [b'{"format": 2, "ta', b"\xff\x00\x00"])
def test_a_torn_last_record_loses_nothing_before_or_after_it(tail):
    template = dense()
    first, second, *_ = others(template)
    save(template, first)
    with record_files()[0].open("ab") as file:
        file.write(tail)
    assert choose(template).knobs == first
    save(template, second, 3.0)
    assert [record["knobs"] for record in stored()] == [first, second]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_a_cache():
    template = dense()
    knobs = others(template)[0]

    def write():
        for _ in range(30):
            save(template, knobs)

    writers = [multiprocessing.get_context("fork").Process(target=write) for _ in range(2)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(stored()) == 60


def test_a_new_shape_borrows_from_its_nearest_neighbour():
    near, far, new = dense(48, 64, 128), dense(48, 192, 128), dense(48, 72, 128)
    first, second, *_ = [k for k in others(near) if far.valid(k) and new.valid(k)]
    save(near, first)
    save(far, second)
    assert choose(new) == Choice(first, "transferred")
    assert choose(dense(1, 64, 128)).source == "default"


def test_another_typical_size_is_a_neighbour_too():
    tuned = dense(T, typical=40)
    save(tuned, others(tuned)[0])
    assert choose(dense(T, typical=40)).source == "tuned"
    choice = choose(dense(T, typical=60))
    assert (choice.source, choice.latency) == ("transferred", None)


def test_cache_dir_comes_before_the_environment(tmp_path):
    assert Store(tmp_path, TARGET, "cpu").folder.is_relative_to(tmp_path)
    with pytest.raises(InputError, match=r"cache_dir must be .* got 3"):
        Store(3, TARGET, "cpu")


def test_using_records_imports_nothing_of_the_search(tmp_path):
    template = dense()
    save(template, others(template)[0])
    heavy = "{'xgboost', 'rich.live', 'roulade.scheduler.workers'}"
    code = f"print(choose(dense()).source, {heavy} & set(sys.modules))"
    assert script(tmp_path, code).communicate()[0] == "tuned set()\n"

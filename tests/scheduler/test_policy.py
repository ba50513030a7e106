"""The policy, on simulated tasks whose curves are known."""

import copy

import pytest

from roulade.scheduler.policy import PATIENCE, History, choose, finished


def task(name="task", family=None, weight=1, flops=0, latency=1e-3, **facts):
    return History(name, name, family or name, weight, flops, latency, **facts)


def picked(*histories, early_stop=True):
    pick = choose(histories, "gradient", early_stop)
    return pick and histories[pick.task].name


def simulate(policy, seconds):
    """A round takes a task a third of the way to the best it can do. Returns (time, total)s."""
    tasks = [task("cell", weight=300, latency=1e-4, floor=4e-5), task("gemm", latency=8e-3)]
    tasks += [task(f"small {k}", latency=1e-4) for k in range(8)]
    tasks += [task("costly", latency=1e-2, floor=9.5e-3, trial_seconds=3.0)]
    bests = [5e-5, 4e-3, *[5e-5] * 8, 9.9e-3]
    curve = [(0.0, sum(t.total for t in tasks))]
    while curve[-1][0] < seconds:
        k = choose(tasks, policy, False).task
        old, tasks[k].latency = tasks[k].latency, (2 * tasks[k].latency + bests[k]) / 3
        tasks[k].speedups.append(tasks[k].speedups[-1] * old / tasks[k].latency)
        curve.append((curve[-1][0] + 8 * tasks[k].trial_seconds, sum(t.total for t in tasks)))
    return curve


def test_gradient_reaches_round_robins_result_in_a_quarter_of_the_time():
    seconds, goal = simulate("round-robin", 300)[-1]
    assert next(t for t, total in simulate("gradient", 300) if total <= goal) < seconds / 4


def test_the_first_round_goes_by_weight_times_latency():
    assert picked(task("once", latency=5e-3), task("cell", weight=316, latency=1e-4)) == "cell"


def test_gain_counts_per_second_of_tuning():
    assert picked(task("costly", latency=2e-3, trial_seconds=5), task("cheap")) == "cheap"


def test_room_below_the_limit_counts_and_not_latency():
    assert picked(task("tight", latency=2e-3, floor=1.7e-3), task("loose", floor=1e-4)) == "loose"


def test_a_task_that_is_improving_is_preferred():
    flat, rising = task("flat", speedups=[1.5] * 3), task("rising", speedups=[1.0, 1.2, 1.5])
    assert picked(flat, rising) == "rising"


def test_a_task_far_behind_a_similar_one_is_preferred_until_that_hope_fades():
    fast = task("fast", "gemm", flops=10**8, closed="done")
    other = task("other", latency=1.2e-3, speedups=[1.0, 1.01])
    slow = task("slow", "gemm", flops=10**7, speedups=[1.0, 1.01])
    assert choose([fast, other, slow], "gradient", True).reason.startswith("a similar task")
    assert picked(fast, other, slow) == "slow"
    assert picked(other, slow) == "other"
    slow.speedups += [1.01] * 3
    assert picked(fast, other, slow) == "other"


def test_rounds_of_earlier_runs_count():
    assert picked(task("old", latency=2e-3, earlier_rounds=5), task("new")) == "new"


@pytest.mark.parametrize("floor", [0.95e-3, 1.2e-3, 1.74e-3])
def test_the_limit_stops_no_task(floor):
    assert picked(task(floor=floor, speedups=[1.0, 1.1])) == "task"


def test_early_stop_can_be_turned_off():
    history = task(speedups=[1.0] * (PATIENCE + 1))
    assert finished(history, early_stop=True) == f"no gain in {PATIENCE} rounds"
    assert (picked(history), picked(history, early_stop=False)) == (None, "task")


def test_a_limit_that_a_task_is_far_past_is_ignored():
    assert picked(task(floor=0.1, speedups=[1.0, 1.0])) == "task"


@pytest.mark.parametrize("policy", ["gradient", "round-robin"])
def test_closed_and_unmeasured_tasks_get_nothing(policy):
    assert choose([task(closed="used up"), task(latency=None)], policy, False) is None


def test_round_robin_takes_turns():
    tasks, order = [task("a", weight=100), task("b", closed="used up"), task("c")], ""
    for _ in range(5):
        chosen = tasks[choose(tasks, "round-robin", True).task]
        chosen.speedups.append(1.0)
        order += chosen.name
    assert order == "acaca"


def test_choosing_changes_nothing():
    tasks = [task("a", flops=5), task("b", speedups=[1.0, 2.0])]
    before = copy.deepcopy(tasks)
    assert choose(tasks, "gradient", True) == choose(tasks, "gradient", True)
    assert tasks == before

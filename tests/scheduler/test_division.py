"""How a task's rounds are divided between its searches, on simulated curves."""

from collections import Counter

from roulade.scheduler.division import Effort, next_search


def simulate(rounds, promise=1.0, **searches):
    """Each search is its speedups, round by round, and the seconds of a round."""
    efforts, best, order = {name: Effort() for name in searches}, 1.0, []
    efforts["traces"].promise = promise
    for _ in range(rounds):
        order.append(name := next_search(efforts, best))
        curve, seconds = searches[name]
        speedup = curve[min(len(efforts[name].speedups), len(curve) - 1)]
        efforts[name].add(speedup, seconds)
        best = max(best, speedup)
    return order, best


def test_the_search_that_gains_gets_the_rounds():
    rising = [1.3**n for n in range(1, 20)]
    assert simulate(10, knobs=([1], 1), traces=(rising, 1))[0] == ["knobs"] + ["traces"] * 9
    assert set(simulate(10, knobs=(rising, 1), traces=([1], 1))[0]) == {"knobs"}


def test_equal_gains_go_to_the_cheaper_search():
    shares = Counter(simulate(20, knobs=([1], 1), traces=([1], 4))[0])
    assert shares["knobs"] >= 3 * shares["traces"] > 0


def test_a_search_that_climbs_from_behind_is_followed_until_it_leads():
    climbing = [0.6, 0.75, 0.95, 1.3, 1.8]
    order, best = simulate(12, knobs=([1], 1), traces=(climbing, 1))
    assert best == 1.8 and order[-5:] == ["traces"] * 5


def test_a_search_that_stays_far_behind_is_left():
    assert simulate(20, knobs=([1], 1), traces=([0.3], 2))[0].count("traces") == 1


def test_one_of_little_promise_waits_until_the_other_stalls():
    order, _ = simulate(8, promise=0.6, knobs=([1.1, 1.2, 1.2], 1), traces=([0.5], 1))
    assert order.index("traces") == 4


def test_rounds_that_all_fail_and_searches_that_end():
    assert simulate(6, knobs=([1], 1), traces=([0.0], 1))[0].count("traces") == 1
    efforts = {"knobs": Effort(closed=True), "traces": Effort(0.1)}
    assert next_search(efforts, 1.0) == "traces"
    efforts["traces"].closed = True
    assert next_search(efforts, 1.0) is None

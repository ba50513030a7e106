"""The search, on a simulated template with no compiler behind it."""

import math
from types import SimpleNamespace

import numpy as np
from tuning_cases import TARGET

from roulade.scheduler.evolution import CostModel
from roulade.scheduler.search import Search
from roulade.schedules import Template


class Bowl(Template):
    """Fastest where every knob is 9. Odd sums are invalid."""

    def __init__(self, key="bowl", knobs=4, values=12):
        super().__init__(SimpleNamespace(key=key, looped=False), TARGET)
        self.values = {f"k{k}": list(range(values)) for k in range(knobs)}

    def space(self):
        return self.values

    def default(self):
        return dict.fromkeys(self.values, 0)

    def valid(self, knobs):
        return super().valid(knobs) and sum(knobs.values()) % 2 == 0

    def features(self, knobs):
        return {"sum": sum(knobs.values())}

    def speedup(self, knobs):
        return 20 / (2 + math.dist(knobs.values(), [9] * len(knobs)))


def explore(template, rounds, costs=None, seed=0, borrowed=()):
    search = Search(template, costs or CostModel([template], seed), seed)
    tried = [template.default()]
    search.observe(tried[0], template.speedup(tried[0]))
    for _ in range(rounds):
        search.train()
        for knobs in search.propose(8, max(tried, key=template.speedup), borrowed):
            search.observe(knobs, template.speedup(knobs))
            tried.append(knobs)
    search.train()
    return tried


def test_it_nears_the_best_of_ten_thousand_schedules_in_eighty_trials():
    bowl = Bowl()
    tried = explore(bowl, 10)
    assert all(map(bowl.valid, tried))
    assert len({tuple(knobs.values()) for knobs in tried}) == 81
    assert min(math.dist(knobs.values(), [9] * 4) for knobs in tried) <= 2


def test_one_task_teaches_the_cost_model_about_another():
    first, second = Bowl("first"), Bowl("second")
    costs = CostModel([first, second], 0)
    explore(first, 6, costs)
    taught, untaught = (max(map(second.speedup, explore(second, 1, c))) for c in (costs, None))
    assert taught > untaught


def test_small_spaces_are_gone_through_to_their_end():
    assert len(explore(Bowl(knobs=2, values=4), 3)) == 8
    assert len(explore(Bowl(knobs=2, values=6), 4)) == 18


def test_borrowed_schedules_come_first():
    bowl = Bowl()
    best = dict.fromkeys(bowl.values, 9)
    assert explore(bowl, 1, borrowed=[bowl.default(), best])[1] == best


def test_the_seed_alone_decides():
    np.random.seed(1)
    first = explore(Bowl(), 2, seed=3)
    assert first == explore(Bowl(), 2, seed=3) != explore(Bowl(), 2, seed=4)
    assert np.random.random() == np.random.RandomState(1).random()

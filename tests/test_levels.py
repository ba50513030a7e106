"""One library for several x86-64 levels. systems/test_old_cpus.py has more kinds of model."""

import pickle
import platform

import numpy as np
import pytest
import torch
from graphs import close, normal
from levels import LEVELS, V1, V2, V3, V4, at_level, runnable, weight_bytes
from torch import nn

import roulade
from roulade.backend.host.moves import Rule, rules_for
from roulade.codegen import make_targets, target
from roulade.scheduler import budgets_for

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
X = torch.tensor(normal(5, 1, 40))


@pytest.fixture(scope="module")
def lstm():
    torch.manual_seed(0)
    model = nn.LSTM(40, 150).eval().requires_grad_(False)
    return model, roulade.compile(model, (X,), target=[V2, V4, V1, V3, V2])


def test_the_best_level_runs(lstm):
    model, compiled = lstm
    best = runnable()[0]
    assert (compiled.report.levels, compiled.report.level) == (LEVELS, best)
    assert f"Chosen here: {best}" in str(compiled.report)
    assert pickle.loads(pickle.dumps(compiled)).report.level == best
    assert weight_bytes(compiled) < 1.15 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize("level", runnable())
def test_a_cap_gives_a_lower_level(lstm, level, tmp_path):
    model, capped = lstm[0], at_level(lstm[1], level, tmp_path, reserve=True)
    assert capped.report.level == level
    close(capped(X), model(X))
    assert [(x.task, x.calls) for x in capped.profile(X)] == [
        (x.key, x.weight) for x in capped.report.tasks
    ]


def test_an_unknown_cap_is_refused(lstm, tmp_path):
    with pytest.raises(roulade.ModelError, match="ROULADE_MAX_LEVEL must be x86-64, "):
        at_level(lstm[1], "avx2", tmp_path)


@pytest.mark.parametrize(
    ("levels", "got"),
    [
        ([], "none"),
        ([V3, "aarch64"], "'aarch64'"),
        ((V3, "cuda"), "'cuda'"),
        (["cpu", V2], "'cpu'"),
        ([{"kind": "llvm"}], "{'kind'"),
        ([[V3]], r"\['x86"),
    ],
)
def test_a_list_has_only_levels(levels, got):
    with pytest.raises(roulade.InputError, match=f"a list of targets must have .* got {got}"):
        roulade.compile(torch.relu, (X,), target=levels)


def test_a_budget_is_shared_by_the_levels_that_run_here(monkeypatch, tmp_path):
    targets = make_targets([V2, V3, V4])
    monkeypatch.setattr(target, "host_features", lambda: targets[1].features)
    with pytest.warns(roulade.RouladeWarning, match="x86-64-v4 is not tuned, .* lacks avx512f"):
        none, *shares = budgets_for(targets, roulade.Tuning(7, 10, log_dir=tmp_path))
    assert none is None
    assert shares == [roulade.Tuning(n, 5, log_dir=tmp_path / x) for n, x in ((4, V3), (3, V2))]
    monkeypatch.setattr(target, "host_features", frozenset)
    with pytest.raises(roulade.UnsupportedError, match="which this machine lacks"):
        roulade.compile(torch.relu, (X,), target=[V3, V4], tune=True)


def followed(rules, number, at):
    """The places that a rule gathers. `at` holds where the last move ended."""
    kind, a, b = rules[number]
    if kind in (Rule.PAIR, Rule.REPEAT):
        parts = (a, b) if kind == Rule.PAIR else [b] * a
        return [place for part in parts for place in followed(rules, part, at)]
    if kind == Rule.CLEAR:
        return [-1] * a
    at[0] += b + a
    return list(range(at[0] - a, at[0]))


def test_rules_give_any_places_and_few_give_those_of_loops():
    nest = np.pad(np.arange(24000).reshape(50, 30, 4, 4), [(0, 1), *[(0, 0)] * 3], "constant") - 1
    nest = nest.transpose(1, 2, 0, 3).ravel()
    for places in nest, np.random.default_rng(0).integers(-1, 9, 999), np.array([-1]), np.arange(9):
        assert followed(rules_for(places, 1), -1, [0]) == places.tolist()
    assert len(rules_for(nest, 1)) < 50

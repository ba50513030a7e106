"""The benchmarks' own machinery works. Nothing here judges a speed."""

import importlib
from pathlib import Path

import pytest
import torch

from roulade import Tuning


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_one_import_serves_several_builds(script):
    model, x = torch.nn.Linear(24, 32).requires_grad_(False), torch.randn(8, 24)
    lowered = script("builds").Lowered(model, x)
    tuned, choices = lowered.tune(Tuning(trials=0))
    for compiled in tuned, lowered.build(lowered.defaults()), lowered.build(choices):
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
    assert all(choice.latency for choice in choices.values())


def test_metaschedule_is_given_what_our_kernels_compute(script):
    rival = script("metaschedule")
    tasks = rival.Lowered(torch.nn.LSTM(8, 16), torch.randn(5, 1, 8)).tasks
    with rival.endless_bench() as bench:
        arena = rival.Arena(tasks, bench)
        for task in tasks:
            arena.check(rival.module_of(task))
        arena.expected[task] = bytes(len(arena.expected[task]))
        with pytest.raises(AssertionError, match="wrong result"):
            arena.check(rival.module_of(task))


def test_results_outlast_a_failure(script, tmp_path):
    results, path = script("results"), tmp_path / "results.json"
    assert results.each(lambda n: results.save(path, n, 1 / int(n)), "102") == "failed: 0"
    assert results.load(path) == {"1": 1.0, "2": 0.5}


def test_a_gru_written_as_a_loop_has_the_kernels_of_the_layer(script):
    gru, x = torch.nn.GRU(8, 16).eval().requires_grad_(False), torch.randn(6, 2, 8)
    for model in script("written_loops").forms(gru, x).values():
        before, step = model.report.tasks
        assert (before.name, before.weight, step.weight) == ("matmul_add[12x8x48]", 1, 6)
        assert len(model.report.kernels) == 2
        torch.testing.assert_close(torch.as_tensor(model(x[:5].numpy())), gru(x[:5])[0])

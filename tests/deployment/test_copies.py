"""Clones, deep copies and pickles of a model."""

import copy
import pickle
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import built
from programs import history

import roulade


class Sums(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("total", torch.full((3,), 10.0))

    def forward(self, x):
        self.calls += 1
        self.total += x
        return self.total * self.calls


ONES = np.ones(3, "float32")
COPIERS = [roulade.Model.clone, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.fixture(scope="module", params=["graph", "vm"])
def compiled(request):
    return roulade.compile(Sums().eval(), (torch.ones(3),), executor=request.param)


@pytest.fixture(params=["compiled", "loaded"])
def model(compiled, request, tmp_path):
    compiled.reset()
    compiled.export(tmp_path / "sums.so")
    return compiled if request.param == "compiled" else roulade.load(tmp_path / "sums.so")


@pytest.mark.parametrize("copier", COPIERS, ids=["clone", "deepcopy", "pickle"])
def test_a_copy_goes_on_from_the_present_state_by_itself(model, copier):
    unused = copier(model)
    assert model(ONES)[0] == 11
    twin = copier(model)
    assert [twin(ONES)[0] for _ in range(2)] == [12 * 2, 13 * 3]
    assert (model(ONES)[0], unused(ONES)[0]) == (12 * 2, 11)
    twin.reset()
    assert (twin(ONES)[0], model(ONES)[0]) == (11, 13 * 3)
    assert twin.report == model.report


def test_clones_share_the_library_and_outlive_their_model(compiled, tmp_path):
    compiled.export(tmp_path / "sums.so")
    model = roulade.load(tmp_path / "sums.so")
    model(ONES)
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    clones = [model.clone() for _ in range(100)]
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors
    del model
    assert {clone(ONES)[0] for clone in clones} == {12 * 2}


def test_state_whose_extents_vary():
    model = built(history())
    model(np.array([2, 3]))
    with pytest.raises(roulade.InputError):
        model(np.array([10]))
    for copier in COPIERS:
        assert copier(model)(np.array([4])).tolist() == [4, 9, 16]
    assert model(np.array([5])).tolist() == [4, 9, 25]


def test_a_result_of_a_local_class_is_pickled_as_its_like():
    Pair = namedtuple("Pair", "low high")
    model = roulade.compile(lambda x: Pair(x - 1, x + 1), (torch.ones(3),))
    assert type(model.clone()(ONES)) is Pair
    assert pickle.loads(pickle.dumps(model))(ONES).high[0] == 2


def test_a_shallow_copy_shares_the_state(model):
    copy.copy(model)(ONES)
    assert model(ONES)[0] == 12 * 2


def test_a_pickle_runs_in_another_process():
    model = roulade.compile(Sums().eval(), (torch.ones(3),))
    model(ONES)
    script = "import pickle, sys; f, x = pickle.load(sys.stdin.buffer); print(f(x)[0])"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps((model, ONES))
    )
    assert float(printed) == 12 * 2

"""Writes to arguments reach the caller, and the user's classes come back as they were made."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_checks import assert_same, check, randn

import roulade


class Cache:
    made = 0

    def __init__(self):
        Cache.made += 1
        self.layers, self.dtype = (
            [{"h": torch.zeros(3)}, collections.deque(maxlen=2)],
            torch.float32,
        )
        self.total, self.started = torch.zeros(3), False


def contents(cache):
    first, frames = cache.layers
    return first, list(frames), cache.total, torch.tensor([cache.started, frames.maxlen])


def test_a_write_in_place_reaches_the_caller(tmp_path):
    def step(x, rows, at):
        rows[at] = x
        x.mul_(2)
        return rows.sum(0)

    example = torch.ones(3), torch.zeros(4, 3), torch.tensor([1])
    compiled = roulade.compile(step, example)
    assert example[0].tolist() == [1, 1, 1] and not example[1].any()
    compiled.export(tmp_path / "step.so")
    assert "float *inout_rows" in (tmp_path / "step.h").read_text()
    mine, theirs = torch.zeros(3, 4).T, torch.zeros(4, 3)
    for k in range(3):
        a, b, at = randn(3) + k, randn(3) + k, torch.tensor([k])
        assert_same((compiled(a, mine, at), a, mine), (step(b, theirs, at), b, theirs))


def test_a_new_tensor_in_the_callers_dict(tmp_path):
    def step(x, cache):
        cache["h"] = cache["h"].tanh() + x
        return cache["h"] * 2

    compiled = roulade.compile(step, (randn(3), {"h": torch.zeros(3)}))
    compiled.export(tmp_path / "step.so")
    assert "float *inout_cache_h" in (tmp_path / "step.h").read_text()
    first = np.ones(3, "f")
    mine, theirs, loaded = {"h": first}, {"h": torch.ones(3)}, roulade.load(tmp_path / "step.so")
    for k in range(3):
        got, want = loaded((randn(3) * k).numpy(), mine), step(randn(3) * k, theirs)
        assert_same([torch.tensor(got), torch.tensor(mine["h"])], [want, theirs["h"]])
    assert first.tolist() == [1, 1, 1]


def test_a_cache_object_that_changes_form():
    def step(x, cache):
        cache.total += x.to(cache.dtype)
        cache.layers[0]["h"] = cache.layers[0]["h"] + x if cache.started else x * 3
        cache.layers[1].append(x + 1)
        cache.started = True
        return sum(cache.layers[1]) + cache.total, cache

    mine, theirs = Cache(), Cache()
    made, compiled = Cache.made, roulade.compile(step, (randn(3), mine))
    assert not mine.started and not mine.layers[1]
    for k in range(5):
        (got, same), (want, _) = compiled(randn(3) * k, mine), step(randn(3) * k, theirs)
        assert same is mine
        assert_same((got, contents(mine)), (want, contents(theirs)))
    assert Cache.made == made


def test_a_cache_argument_that_grows_is_compiled_once():
    def step(x, cache):
        cache[0] = torch.cat([cache[0], x])
        return cache[0].sum(0)

    mine, theirs, shapes = [torch.zeros(0, 3)], [torch.zeros(0, 3)], (None, [{0: Dim("past")}])
    compiled = roulade.compile(step, (randn(2, 3), mine), dynamic_shapes=shapes)
    report = compiled.report
    for k in range(3):
        assert_same(
            (compiled(randn(2, 3) * k, mine), mine), (step(randn(2, 3) * k, theirs), theirs)
        )
    assert compiled.report.tasks == report.tasks


@dataclasses.dataclass(frozen=True)
class Scores:
    values: torch.Tensor
    best: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "values", self.values.softmax(-1))
        object.__setattr__(self, "best", self.values.argmax())


class Batch(dict):
    __getattr__ = dict.get


class Doubled(collections.namedtuple("Doubled", "x")):
    def __new__(cls, x):
        return super().__new__(cls, x * 2)


def test_classes_come_back_as_they_were_made(tmp_path):
    def model(batch, scores, mapping):
        y = batch.x + scores.values * scores.best + mapping["a"]
        lists = collections.defaultdict(list, {"y": [y]})
        return Scores(y), Batch(y=y), Doubled(y), lists, collections.UserDict(y=y)

    args = Batch(x=randn(3)), Scores(randn(3)), collections.UserDict(a=randn(3))
    compiled, want = roulade.compile(model, args), model(*args)
    compiled.export(tmp_path / "model.so")
    for got in compiled(*args), roulade.load(tmp_path / "model.so")(*args):
        assert list(map(type, got)) == list(map(type, want))
        parts = [(vars(x[0]), x[1].y, x[2].x, x[3]["y"], x[4]["y"]) for x in (got, want)]
        assert_same(*parts)
    assert compiled(*args)[3]["other"] == []


def write_through_reshape(x):
    y = x * 1
    y.reshape(-1).add_(1)
    return y


@pytest.mark.parametrize(
    "model", [lambda x: x.as_strided((2, 2), (1, 2)) * 1, write_through_reshape]
)
def test_strides_that_would_change_the_result_are_refused(model):
    compiled = check(model, randn(4, 3))
    with pytest.raises(roulade.InputError, match="'x' must be contiguous"):
        compiled(randn(3, 4).T)


def test_other_models_take_any_strides():
    def model(x):
        y = (x * 2).reshape(-1)
        y += 1
        return y

    check(model, randn(4, 3), also=[(randn(3, 4).T,)])


def test_the_hooks_of_a_wrapper_run():
    model = torch.compile(nn.Linear(2, 1), backend="eager")
    model.register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    model.register_forward_hook(lambda module, args, y: y * 10 + module.bias)
    check(model, randn(2))


def test_a_model_that_names_a_gpu_is_traced_on_the_cpu():
    def model(x):
        return x.cuda().to("cuda:0") + torch.ones(3, device="cuda")

    compiled = roulade.compile(model, (randn(3),))
    assert_same(compiled(randn(3)), randn(3) + 1)


def test_an_argument_has_the_type_that_the_caller_gave_it():
    linear = nn.Linear(3, 3).eval()

    def step(x):
        is_plain = type(x) in {torch.Tensor, list} and type(linear.weight) is nn.Parameter
        return linear(x) if is_plain else x

    x = randn(2, 3)
    assert_same(roulade.compile(step, (x,))(x), linear(x))

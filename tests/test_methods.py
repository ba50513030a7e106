"""Several entry points in one library, over one state."""

import copy
import pickle
from random import Random

import pytest
import torch
from torch import nn
from torch.export import Dim

import roulade
from roulade import Method

T = Dim("T")


class Transcriber(nn.Module):
    """`step` reads what `encode` leaves, and has a cache that grows. `join` has no state."""

    def __init__(self):
        super().__init__()
        self.project, self.embed = nn.Linear(256, 256), nn.Embedding(10, 256)
        self.memory = self.cache = None

    def encode(self, audio):
        self.memory, self.cache = self.project(audio), None

    def step(self, token):
        x = self.project(self.embed(token))
        self.cache = x if self.cache is None else torch.cat([self.cache, x])
        return (x @ self.memory.T).softmax(-1) @ self.memory + self.cache.mean(0)

    def join(self, a, b):
        return {"sum": self.project(a + b)}


@pytest.fixture(scope="module")
def transcriber():
    model, row = Transcriber().eval().requires_grad_(False), torch.randn(1, 256)
    methods = {
        "encode": Method((torch.randn(6, 256),), dynamic_shapes=({0: T},)),
        "step": Method((torch.tensor([1]),)),
        "join": Method((row,), {"b": row}),
    }
    return model, roulade.compile(model, methods=methods)


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_methods_share_one_state_in_any_order(transcriber, tmp_path):
    eager, compiled = copy.deepcopy(transcriber)
    compiled.export(tmp_path / "net.so")
    loaded = roulade.load(tmp_path / "net.so")
    assert loaded.methods == ["encode", "step", "join"]
    for length, steps in (9, 4), (1, 1), (3, 0), (17, 5):
        audio = torch.randn(length, 256)
        assert eager.encode(audio) is compiled.encode(audio) is loaded.encode(audio) is None
        for token in torch.randint(10, (steps, 1)):
            expected = eager.step(token)
            close(compiled.step(token), expected)
            close(loaded.step(token), expected)
            close(compiled.join(expected, b=expected), eager.join(expected, expected))
    close(torch.from_numpy(loaded.state["cache"]), eager.cache)


def test_a_method_is_refused_where_the_original_fails(transcriber):
    compiled = transcriber[1].clone()
    for _ in range(2):
        with pytest.raises(roulade.InputError, match="'step' cannot be called in this state"):
            compiled.step(torch.tensor([1]))
        compiled.encode(torch.randn(2, 256))
        compiled.step(torch.tensor([1]))
        compiled.reset()
    with pytest.raises(roulade.InputError, match="only the methods"):
        compiled(torch.randn(2, 256))


def test_a_copy_goes_its_own_way(transcriber):
    compiled, token = transcriber[1].clone(), torch.tensor([3])
    compiled.encode(torch.randn(4, 256))
    compiled.step(token)
    twins = compiled.clone(), pickle.loads(pickle.dumps(compiled)), transcriber[1].clone()
    twins[-1].state = compiled.state
    expected = [compiled.step(token + k) for k in range(2)]
    for twin in twins:
        close([twin.step(token + k) for k in range(2)], expected)


def test_a_weight_is_stored_once(transcriber, tmp_path):
    transcriber[1].export(tmp_path / "net.so")
    weight = transcriber[0].project.weight[5, 7].numpy().tobytes()
    assert (tmp_path / "net.so").read_bytes().count(weight) == 1


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(x * self.total)

    def add(self, x):
        self.total += self.linear(x)


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_a_buffer_that_one_method_writes_is_no_constant_to_another(executor):
    model, x = Counter().eval().requires_grad_(False), torch.randn(3)
    methods = {"add": Method((x,)), "again": Method((x,), model=model.linear)}
    compiled = roulade.compile(model, (x,), methods=methods, executor=executor)
    assert [state.name for state in compiled.report.state] == ["total"]
    for _ in range(3):
        close(compiled(x), model(x))
        close(compiled.again(x), model.linear(x))
        compiled.add(x), model.add(x)
    assert roulade.verify(model.linear, compiled.again, (x,)).ok


class Modes(nn.Module):
    """A flag, a constant that is swapped for another, and state that only a later form writes."""

    def __init__(self):
        super().__init__()
        self.loud, self.gains = False, (torch.tensor(2.0), torch.tensor(3.0))
        self.gain, self.sum, self.last = self.gains[0], torch.zeros(2), None

    def toggle(self):
        self.loud = not self.loud
        self.gain = self.gains[self.loud]

    def push(self, x):
        if self.loud:
            self.sum += x.sum(0)
        self.last = x * self.gain

    def pull(self):
        return self.sum * self.gain + (0 if self.last is None else self.last.mean(0))


def test_any_order_of_calls_gives_what_the_original_does():
    model, random = Modes().eval(), Random(0)
    push = Method((torch.ones(4, 2),), dynamic_shapes=({0: T},))
    methods = {"pull": Method(()), "push": push, "toggle": Method(())}
    compiled = roulade.compile(model, methods=methods)
    for _ in range(10):
        eager, twin = copy.deepcopy((model, compiled))
        for name in random.choices(list(methods), k=12):
            args = [torch.randn(random.randint(1, 7), 2)] * (name == "push")
            expected, got = getattr(eager, name)(*args), getattr(twin, name)(*args)
            close(got if got is None else torch.as_tensor(got), expected)


def test_a_number_that_never_settles_is_refused():
    class Cursor(nn.Module):
        at = 0

        def step(self, x):
            self.at = self.at + 1
            return x * self.at

    with pytest.raises(roulade.UnsupportedError, match="'at', which takes more than 12 forms"):
        roulade.compile(Cursor().eval(), methods={"step": Method((torch.ones(1),))})


def test_common_tasks_are_one():
    model, x = nn.ModuleDict({"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}), torch.randn(2, 8)
    compiled = roulade.compile(model.eval(), methods={"a": Method((x,)), "b": Method((x,))})
    assert [task.weight for task in compiled.report.tasks] == [2]
    close(compiled.b(x), model.b(x).detach())


def test_the_check_calls_the_methods_in_turn():
    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kept", torch.zeros(3))

        def put(self, x):
            self.kept = x * (2 if torch.compiler.is_exporting() else 3)

        def get(self, x):
            return self.kept + x

    methods = dict.fromkeys(["put", "get"], Method((torch.ones(3),)))
    with pytest.warns(roulade.RouladeWarning, match="in turn.*'get'"):
        roulade.compile(Hidden().eval(), methods=methods)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, "must be a dict of roulade.Method"),
        ({"add": (1,)}, "must be a roulade.Method"),
        ({"reset": Method(())}, "cannot be named 'reset'"),
        ({"a b": Method(())}, "letters, digits"),
        ({"subtract": Method(())}, "no method 'subtract'"),
        ({"add": Method()}, "'add' needs example inputs"),
    ],
)
def test_wrong_methods_are_refused(methods, message):
    with pytest.raises(roulade.InputError, match=message):
        roulade.compile(Counter(), methods=methods)

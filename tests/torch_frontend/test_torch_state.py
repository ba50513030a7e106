"""State is found by what `forward` does, wherever the model keeps it."""

import collections
import copy
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_checks import Net, assert_same, randn

import roulade
from roulade.frontend.torch.mutation.heap import Heap

zeros = torch.zeros


def streams(make, calls=None, **options):
    """Equal to eager PyTorch call by call, again after a reset, and the model is left alone."""
    calls = calls or [(randn(3) * k + k,) for k in range(1, 7)]
    model, eager = (torch.manual_seed(0) and make() for _ in range(2))
    before = Heap({"": model})
    compiled = roulade.compile(model, calls[0], **options)
    after = Heap({"": model})
    assert after.values == before.values and list(after.traced) == list(before.traced)
    assert all(x is before.traced[path] for path, x in after.traced.items())
    with torch.no_grad():
        expected = [copy.deepcopy(eager(*call)) for call in calls]
        for _ in range(2):
            assert_same([compiled(*call) for call in calls], expected)
            compiled.reset()
        assert_same([copy.deepcopy(model(*call)) for call in calls], expected, tolerance=0)
    return compiled


def names_of(compiled):
    return sorted(x.name for x in compiled.report.state)


class Slotted:
    __slots__ = ("h",)

    def __init__(self):
        self.h = zeros(3)


def test_state_in_every_kind_of_place():
    def make():
        total, Pair = zeros(3), collections.namedtuple("Pair", "a b")

        class Shared:
            h = zeros(3)

        def step(self, x, kept=[zeros(3)]):  # noqa: B006, B008
            nonlocal total
            total = total + x
            Shared.h = Shared.h * 0.5 + x
            kept[0] = kept[0] - x
            self.frames.append(x * 2)
            self.space.h = self.space.h.tanh() + x
            self.slotted.h = self.slotted.h + self.pair.a.add_(x)
            self.nested["k"][0][1].mul_(2).add_(x)
            self.array.add_(x)
            self.counter.add_(1)
            held = self.space.h, self.slotted.h, self.nested["k"][0][1], self.array, self.pair.b
            return total, Shared.h, kept[0], sum(self.frames), torch.stack(held) * self.counter

        return Net(
            step,
            frames=collections.deque([zeros(3)] * 12, maxlen=12),
            space=types.SimpleNamespace(h=zeros(3)),
            slotted=Slotted(),
            pair=Pair(zeros(3), torch.ones(3)),
            nested={"k": [(None, zeros(3))]},
            array=torch.from_numpy(np.zeros(3, "f")),
            counter=torch.tensor(0),
        )

    compiled = streams(make, [(randn(3) * k,) for k in range(1, 16)])
    assert {"total", "space.h", "slotted.h", "frames[1]", "counter"} <= set(names_of(compiled))
    assert not {"frames[0]", "pair[1]"} & set(names_of(compiled))
    (counter,) = (x for x in compiled.report.state if x.name == "counter")
    assert (counter.dtype, counter.shape) == ("int64", ())


TOTAL = None


def accumulate(x):
    global TOTAL
    TOTAL = x if TOTAL is None else TOTAL + x
    return TOTAL


def test_state_in_a_global():
    compiled = roulade.compile(lambda x: accumulate(x) * 2, (torch.ones(2),))
    assert TOTAL is None and names_of(compiled) == ["TOTAL"]
    assert [compiled(torch.ones(2))[0].item() for _ in range(3)] == [2, 4, 6]


def test_state_that_a_class_gets_at_the_first_call():
    class Shared:
        pass

    def step(self, x):
        Shared.h = getattr(Shared, "h", 0) + x
        self.shape, self.window = x.shape, slice(1, None)
        return Shared.h

    unused, shapes = zip(k for k in range(3)), (({0: Dim("T")},),)
    compiled = roulade.compile(Net(step, unused=unused), (torch.ones(2),), dynamic_shapes=shapes)
    assert not hasattr(Shared, "h") and next(unused) == (0,)
    assert [compiled(torch.ones(3))[0].item() for _ in range(3)] == [1, 2, 3]


def test_state_written_through_data():
    def step(self, x):
        old = self.a[:2]
        self.a.data = self.a + x
        self.b.data.copy_(self.b * 0.5 + x)
        self.b.data[0] += 1
        self.weight.data = self.weight.clamp(-1, 1) * 0.9
        local = x * 1
        local.data = x * 3
        return old * 1, self.a + self.b * self.weight + local

    weight = functools.partial(nn.Parameter, requires_grad=False)
    streams(lambda: Net(step, {"a": zeros(3)}, b=zeros(3), weight=weight(randn(3) * 4)))


def test_one_tensor_under_several_names():
    def make():
        whole, total = zeros(2, 3), zeros(3)

        def step(self, x):
            self.top.add_(x)
            self.column.mul_(0.5)
            self.inner(x)
            self.h, self.c = self.h + x, self.c - x
            return whole * 1, self.total * 1, self.h * self.c

        inner, both = Net(lambda s, x: s.total.add_(x), {"total": total}), zeros(3)
        buffers = {"total": total, "h": both, "c": both}
        return Net(step, buffers, top=whole[0], column=whole[:, 1], inner=inner)

    streams(make)


def test_views_that_the_first_call_makes():
    def step(self, x):
        if self.whole is None:
            self.whole = zeros(2, 3)
            self.row = self.whole[1]
        self.row += x
        return self.whole * 2

    streams(lambda: Net(step, whole=None, row=None))


def first_none(self, x):
    y, self.kept = self.lstm(x[None], self.kept)
    return y


def first_number(self, x):
    self.kept = 0.8 * (self.kept or 0.0 if not torch.is_tensor(self.kept) else self.kept) + x
    return self.kept * 2


def first_flag(self, x):
    if self.kept is None:
        self.mean.copy_(x * 4)
        self.kept = True
    return x - self.mean.lerp_(x, 0.5)


def first_missing(self, x):
    self.made = getattr(self, "made", 1) * x
    return self.made


def filling(self, x):
    self.frames.append(x)
    return torch.stack(list(self.frames)).mean(0), torch.stack(list(self.frames))


def first_complex(self, x):
    self.kept = torch.complex(x, -x) + (0 if self.kept is None else self.kept * 0.5j)
    return self.kept.abs()


def initial(self, x):
    self.now = x if self.now is self.start else self.now + x
    return self.now + self.start


@pytest.mark.parametrize(
    "step", [first_none, first_number, first_flag, first_missing, filling, first_complex, initial]
)
def test_first_calls_that_differ(step):
    def make():
        frames, start = collections.deque(maxlen=3), torch.ones(3)
        parts = {"lstm": nn.LSTM(3, 4), "frames": frames, "start": start, "now": start}
        return Net(step, {"mean": zeros(3)}, kept=None, **parts)

    streams(make)


def test_what_only_first_calls_change_or_nothing_reads_is_no_state():
    def step(self, x):
        if not self.rescaled:
            self.layer.weight.div_(2)
            self.table, self.rescaled = torch.arange(3.0), True
        self.scratch = torch.zeros_like(x)
        self.scratch = self.scratch + x
        self.buffer.copy_(x * 2)
        self.last, self.debug = self.layer(self.scratch + self.buffer), torch.special.airy_ai(x)
        return self.last + self.table

    def make():
        buffers = {"scratch": zeros(0), "buffer": zeros(3)}
        return Net(step, buffers, layer=nn.Linear(3, 3), rescaled=False)

    compiled = streams(make)
    assert compiled.report.state == [] and not compiled.contexts.description["state"]


def test_a_result_of_a_symbolic_size_that_is_kept_is_no_state():
    def step(self, x):
        self.last, self.length = x * 2, x.shape[0]
        return self.last

    calls = [(randn(length),) for length in (4, 1, 7)]
    compiled = streams(lambda: Net(step), calls, dynamic_shapes=(({0: Dim("T")},),))
    assert not compiled.contexts.description["state"] and len(compiled.report.kernels) == 1


def test_state_of_a_symbolic_batch(tmp_path):
    def step(self, x):
        y, self.h = self.gru(x, self.h)
        self.seen += x.shape[0]
        return y * self.seen

    calls = [(randn(length, 3, 2),) for length in (4, 1, 7)]
    shapes = (({0: Dim("T"), 1: Dim("B")},),)
    compiled = streams(
        lambda: Net(step, gru=nn.GRU(2, 4), h=None, seen=0), calls, dynamic_shapes=shapes
    )
    compiled.export(tmp_path / "gru.so")
    loaded = roulade.load(tmp_path / "gru.so")
    assert {x.name: x.shape for x in loaded.report.state}["h"] == (1, None, 4)
    assert loaded(randn(2, 5, 2)).shape == (2, 5, 4)
    with pytest.raises(roulade.InputError):
        loaded(randn(2, 4, 2))


@pytest.mark.filterwarnings("ignore:the library serves only sizes with .*100")
def test_a_position_that_moves_by_a_symbolic_length():
    def step(self, x):
        self.start += x.shape[0]
        return x + self.table[self.start - x.shape[0] : self.start]

    calls, shapes = [(randn(length, 3),) for length in (5, 1, 2, 9)], (({0: Dim("T")},),)
    streams(lambda: Net(step, table=randn(100, 3), start=0), calls, dynamic_shapes=shapes)


@pytest.mark.parametrize("keep", [slice(None), slice(-5, None)])
@pytest.mark.parametrize("first", [None, zeros(0, 3)])
def test_a_cache_that_grows(first, keep):
    def step(self, x):
        self.keys = (x if self.keys is None else torch.cat([self.keys, x]))[keep]
        return (x @ self.keys.T).softmax(-1) @ self.keys

    streams(lambda: Net(step, keys=first), [(randn(2, 3) * k,) for k in range(1, 12)])


def test_a_counter_that_changes_nothing_warns():
    def step(self, x):
        self.h = x if self.calls == 0 else self.h + x
        self.calls += 1
        self.log.append(self.h)
        return self.h * 2

    with pytest.warns(roulade.RouladeWarning, match="'calls', 'log'"):
        compiled = streams(lambda: Net(step, calls=0, log=[]), [(randn(3) * k,) for k in range(12)])
    assert names_of(compiled) == ["h"]


def cursor(self, x):
    self.ring[self.place] = x
    self.place = (self.place + 1) % 4
    return self.ring.sum(0)


def offset(self, x):
    self.place += 1
    return x * self.place


def rarely(self, x):
    self.place += 1
    return x * 2 if self.place % 100 == 1 else x


def history(self, x):
    self.past.append(x)
    return sum(self.past)


@functools.cache
def cached_total():
    return zeros(3)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (cursor, "place"),
        (offset, "place"),
        (rarely, "place"),
        (history, "past"),
        (lambda self, x: x * next(self.cycle), "cycle"),
        (lambda self, x: x * self.random.random(), "random"),
        (lambda self, x: x * next(self.generator), "generator"),
        (lambda self, x: x * float(np.add(self.array, 1, self.array)[0]), "array"),
        (lambda self, x: torch.from_numpy(self.array).add_(x[:1]), "array"),
        (lambda self, x: cached_total().add_(x), "cached function"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(step, name):
    streams = {"cycle": itertools.cycle([1, 2]), "generator": (k for k in range(9))}
    parts = {"place": 0, "past": [], "random": random.Random(0), "array": np.zeros(1)}
    model, total = Net(step, {"ring": zeros(4, 3)}, **parts, **streams), cached_total()
    with pytest.raises(roulade.UnsupportedError, match=f"state in .*{name}"):
        roulade.compile(model, (randn(3),))
    assert (model.place, model.past, model.array[0]) == (0, [], 0)
    assert (next(model.cycle), next(model.generator)) == (1, 0)
    assert model.random.random() == random.Random(0).random()
    assert not model.ring.any() and not total.any()


def test_the_model_is_as_it_was_after_an_error():
    def step(self, x):
        self.count.add_(1)
        self.frames.append(x)
        self.new = x
        del self.old
        raise ValueError("no")

    model = Net(step, count=torch.tensor(0), frames=collections.deque(), old=1)
    with pytest.raises(roulade.ModelError, match="no"):
        roulade.compile(model, (randn(3),))
    assert (model.count.item(), len(model.frames), model.old) == (0, 0, 1)
    assert not hasattr(model, "new")


def hidden_state(rng):
    """A model with several states, each in a random place and updated in a random way."""
    root, updates = types.SimpleNamespace(), []
    for k in range(4):
        start = rng.choice([None, 0.0, zeros(3), zeros(3)])
        box, key = {"v": start}, "v"
        owner = box
        for _ in range(rng.randrange(4)):
            wrap = rng.choice(
                [
                    lambda x: ([x], lambda y: y[0]),
                    lambda x: ((0, x), lambda y: y[1]),
                    lambda x: (collections.deque([x]), lambda y: y[0]),
                    lambda x: (types.SimpleNamespace(a=x), lambda y: y.a),
                    lambda x: (Net(None, a=x), lambda y: y.a),
                    lambda x: (lambda: x, lambda y: y()),
                    lambda x: (functools.partial(lambda a: a, x), lambda y: y()),
                    lambda x: (
                        dataclasses.make_dataclass("Box", ["a"], slots=True)(x),
                        lambda y: y.a,
                    ),
                ]
            )
            owner, unwrap = wrap(owner)
            key = (unwrap, key)
        setattr(root, f"s{k}", owner)
        updates.append((f"s{k}", key, rng.choice(["new", "in place", "data", "slice", "out"])))

    def step(self, x):
        for name, key, way in updates:
            box = getattr(self.root, name)
            while key != "v":
                box, key = key[0](box), key[1]
            h = box["v"]
            if not torch.is_tensor(h) or way == "new":
                box["v"] = x + (0 if h is None else h * 0.5)
            elif way == "in place":
                h.mul_(0.5).add_(x)
            elif way == "data":
                h.data = h.tanh() + x
            elif way == "slice":
                h[1:] = h[:2] + x[1:]
            else:
                torch.add(h * 0.25, x, out=h)
            x = x + box["v"].sin()
        return x

    return Net(step, root=root)


@pytest.mark.parametrize("seed", range(5))
def test_state_hidden_in_random_places_and_ways(seed):
    streams(lambda: hidden_state(random.Random(seed)))

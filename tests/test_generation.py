"""The loop of a language model, written as `transformers` writes its models and caches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import roulade
from roulade import ops
from roulade.ir import Graph, Require, Value, building

WORDS, WIDTH = 30, 16


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Cache:
    def __init__(self):
        self.layers = []

    def update(self, layer, *new):
        if layer == len(self.layers):
            self.layers.append(list(new))
        else:
            self.layers[layer] = [
                torch.cat(x, 2) for x in zip(self.layers[layer], new, strict=True)
            ]
        return self.layers[layer]


class Decoder(nn.Module):
    """Four heads share two of keys and values."""

    def __init__(self, layers):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(layers))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids, cache):
        x, past = self.embed(ids), cache.layers[0][0].shape[2] if cache.layers else 0
        mask = torch.arange(past + ids.shape[1]) <= past + torch.arange(ids.shape[1])[:, None]
        for place, layer in enumerate(self.layers):
            heads = layer(x).view(1, -1, 8, WIDTH // 4).transpose(1, 2)
            keys, values = cache.update(place, heads[:, 4:6], heads[:, 6:])
            y = F.scaled_dot_product_attention(heads[:, :4], keys, values, mask, enable_gqa=True)
            x = x + 3 * y.transpose(1, 2).flatten(2)
        return self.head(x)


def test_the_whole_loop_is_one_library_whose_cache_grows_in_place(tmp_path, monkeypatch):
    model = Decoder(2).eval()

    def generate(ids, most, end):
        cache, new = Cache(), ids
        for _ in range(most):
            new = model(new, cache)[:, -1:].argmax(-1)
            ids = torch.cat([ids, new], 1)
            if new.item() == end:
                break
        return ids

    monkeypatch.setenv("ROULADE_DUMP", str(tmp_path))
    example = torch.randint(WORDS, (1, 5)), torch.tensor(4), torch.tensor(0)
    compiled = roulade.compile(generate, example, dynamic_shapes={"ids": {1: Dim("T", min=1)}})
    for length in 1, 2, 3, 9, 17, 40:
        ids, never = torch.randint(WORDS, (1, length)), torch.tensor(-1)
        fifth = generate(ids, 5, never)[0, -1]
        for most, end in (0, never), (1, never), (70, never), (70, fifth):
            call = ids, torch.tensor(most), end
            assert torch.equal(compiled(*call), generate(*call))
    assert not compiled.report.notes
    loop = next(tmp_path.glob("*-partition.txt")).read_text().partition("Loop(")[2]
    step = loop.partition("return")[0]
    assert step.count("Append") == 4 and "task=copy[1x" not in step and "Require" not in step


def test_an_endless_loop_that_returns():
    def model(x):
        rows = []
        while True:
            rows.append(x := x * 2)
            if x.sum() > 100 or len(rows) >= 9:
                return torch.stack(rows)

    compiled = roulade.compile(model, (torch.ones(2),))
    for x in torch.tensor([[0.0, 0], [1, 2], [90, 1]]):
        torch.testing.assert_close(compiled(x), model(x))


def test_a_limit_on_the_length_and_an_end_token():
    def model(x):
        last = None
        while x.shape[0] < 12 and not x[-1] > 500:
            last = x[-1:] * 2 if last is None else last + x[-1:]
            x = torch.cat([x, last])
        return x

    compiled = roulade.compile(model, (torch.ones(4),), dynamic_shapes=({0: Dim("T", min=1)},))
    for x in map(torch.ones, range(1, 15)):
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_loop_whose_first_trip_sets_an_object_up_must_make_one(is_counted):
    def step(cache, x):
        cache.total = cache.total * 2 + x if hasattr(cache, "total") else x
        return cache.total

    def counted(x, trips):
        cache = Cache()
        for _ in range(trips):
            x = step(cache, x)
        return x

    def conditional(x, trips):
        cache = Cache()
        while x.sum() < 3 * trips:
            x = step(cache, x)
        return x

    model, x = counted if is_counted else conditional, torch.ones(2)
    compiled = roulade.compile(model, (x, torch.tensor(3)))
    for trips in map(torch.tensor, (1, 2, 9)):
        torch.testing.assert_close(compiled(x, trips), model(x, trips))
    with pytest.raises(roulade.InputError, match="must make at least one trip"):
        compiled(x, torch.tensor(0))


@pytest.mark.parametrize(("added", "symbols"), [((1, 1, 1), 1), ((1, 2, 1), 2), ((0, 1, 2), 2)])
def test_carried_extents_share_a_symbol_if_they_stay_equal(added, symbols):
    def step(_, carried):
        grown = (
            ops.concat([x, ops.full((n,), 1.0, x.dtype)], 0)
            for x, n in zip(carried, added, strict=True)
        )
        return [x * 2 for x in grown], []

    with building(graph := Graph([Value((3,), "float32") for _ in added])):
        ops.for_loop(step, graph.inputs, 20)
    assert len(graph.nodes[-1].op.varying) == symbols
    assert not any(isinstance(node.op, Require) for node in graph.walk())


def test_extents_that_are_equal_only_at_first():
    def model(x):
        a, b = x, x + 1
        while a.sum() < 200:
            a, b = torch.cat([a, x[:1]]) + 1, torch.cat([b, b[1:]]) + 1  # 3, 4, 5 and 3, 5, 9.
        return a, b

    compiled = roulade.compile(model, (torch.ones(2),))
    for scale in 1, 30, 200:
        torch.testing.assert_close(compiled(torch.ones(2) * scale), model(torch.ones(2) * scale))


def test_a_cache_argument_is_compiled_for_once_whatever_its_length(tmp_path):
    model, mine, theirs = Decoder(1).eval(), Cache(), Cache()
    compiled, reports = roulade.compile(model, (torch.randint(WORDS, (1, 3)), mine)), []
    for length in 3, *[1] * 20:
        ids = torch.randint(WORDS, (1, length))
        torch.testing.assert_close(compiled(ids, mine), model(ids, theirs))
        reports.append(compiled.report)
    assert all(report is reports[1] for report in reports[1:])
    compiled.export(tmp_path / "step.so")
    torch.testing.assert_close(roulade.load(tmp_path / "step.so")(ids, mine), model(ids, theirs))
    torch.testing.assert_close(mine.layers, theirs.layers)


def test_growing_arguments_of_unequal_lengths():
    def step(x, rows):
        rows[:] = [torch.cat([old, x]) for old in rows]
        return rows[0].sum() - rows[1].sum()

    compiled = roulade.compile(step, (x := torch.ones(1), [torch.ones(2), torch.ones(2)]))
    for a, b in (2, 2), (1, 1), (9, 9), (2, 5), (7, 3), (0, 0):
        mine, theirs = ([torch.ones(a), torch.ones(b)] for _ in range(2))
        torch.testing.assert_close((compiled(x, mine), mine), (step(x, theirs), theirs))


def test_a_growing_argument_whose_length_must_be_a_number():
    def step(x, rows):
        rows[0] = torch.cat([rows[0], x])
        return x * {3: 5.0, 4: 7.0}.get(int(rows[0].shape[0]), 9.0)

    mine, theirs, x = [torch.ones(2)], [torch.ones(2)], torch.ones(1)
    compiled = roulade.compile(step, (x, mine))
    for _ in range(3):
        torch.testing.assert_close(compiled(x, mine), step(x, theirs))

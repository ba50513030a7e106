"""Python's own loops and conditions, compiled once and called at lengths that tracing never saw."""

import itertools
import math
import random
import runpy
from collections import deque
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map
from torch_checks import assert_same, check, randn, seeded

import roulade

W = randn(4, 4) / 2
ANY_LENGTH = ({0: Dim("T", min=1)},)
trips_made = 0


def as_tensors(result):
    """Numbers come back as tensors of rank 0."""
    types = {bool: torch.bool, int: torch.int64, float: torch.float64}
    return tree_map(
        lambda x: torch.tensor(x, dtype=types[type(x)]) if type(x) in types else x, result
    )


def at_any_length(model, lengths=(1, 2, 3, 9, 23)):
    compiled = roulade.compile(model, (randn(6, 4),), dynamic_shapes=ANY_LENGTH, check=False)
    for x in (sign * randn(length, 4) for length in lengths for sign in (1, -1)):
        with torch.no_grad():
            assert_same(compiled(x), as_tensors(model(x)), label=f"at {len(x)}: result")
    assert not compiled.report.notes
    return compiled


def ranges(x):
    h, stop = x[0], len(x)
    for t in range(1, stop - 1, 3):
        h = h / 2 + x[t - 1 : t + 1].sum(0)
    for t in reversed(range(stop)):
        for k in range(t):
            h = (h + x[k] * math.sqrt(t)).tanh()
    return h


def steps_that_differ(x):
    outputs, h, count = [], None, 0
    for t, row in enumerate(x):
        h = row if h is None else (h @ W + row).tanh()
        if t == 20:
            h = -h
        count += 2
        outputs.append(h * len(outputs) / count)
    return torch.stack(outputs, 1), count


def lists(x):
    ahead, back = [x[0] * 0, x[0]], [x[-1]]
    for a, b in zip(x.unbind(), reversed(x), strict=True):
        ahead.append((ahead[-2] * ahead[-1] + a).tanh())
        back.insert(0, back[0] / 2 + b)
    return torch.cat(ahead[2:]), torch.stack(back[::-2]), sum(back), ahead[len(x) // 2], len(back)


def ragged_pieces(x):
    return torch.cat([piece.softmax(0) for piece in x.split(4)])


def written_in_place(x):
    out, total = torch.empty_like(x), torch.zeros(4)
    half = total[:2]
    for t in range(len(x)):
        total += x[t]
        half.mul_(0.5)
        out[t] = total
    return out


@dataclass
class Memory:
    h: torch.Tensor
    window: deque

    @property
    def mean(self):
        return sum(self.window) / len(self.window)


def objects(x):
    memory, table = Memory(x[0], deque([x[0]] * 2, maxlen=2)), {"states": [x[0], x[0]]}
    slots = [None] * len(x)
    for t, row in enumerate(x):
        memory.window.append(row)
        memory.h = memory.h / 2 + memory.mean
        table["states"] = [state / 2 + memory.h for state in table["states"]]
        slots[t] = table["states"][1]
    return torch.stack(slots)


def generators(x):
    def running(rows):
        h = next(rows)
        for row in rows:
            h = h / 2 + row
            yield h

    total = reduce(lambda a, b: a / 2 + b, x)
    return torch.stack([x[0], *running(iter(x))]), total, any(row[0] > 1 for row in x)


def jumps(x):
    total = torch.zeros(4)
    for t, row in enumerate(x):
        if row[0] < -0.5:
            continue
        if row[1].item() > 1.5:
            return total, t
        total = total + row
        if total.sum() > 2:
            break
    else:
        total = total * 10
    return -total, -1


def whiles(x):
    start, means, size = 0, [], x.abs().sum()
    while start < len(x):
        means.append(x[start : start + 3].mean(0))
        start += 3
    for halvings in itertools.count():  # noqa: B007
        if size < 1:
            break
        size = size / 2
    return torch.stack(means), start, halvings


def perhaps_none(x):
    found = None
    for row in x:
        if row[0] > 0.8 and not row[1] < -1:
            found = row
    act = torch.sin if x[0, 0] > 0 else torch.cos
    return act(x[0] if found is None else found * 2)


def segments(x):
    found, start = [], None
    for t, level in enumerate(x[:, 0]):
        if level > 0.3 and start is None:
            start = t
        elif start is not None and level < 0:
            found.append({"start": start, "end": t})
            start = None
    return found


def converges(x):
    y = x.abs() + 1
    for _ in range(100):
        z = (y + x.abs() / y) / 2
        if torch.allclose(y, z, atol=1e-5):
            return z
        y = z
    raise RuntimeError("no convergence")


def other_joins(x):
    repeats = [row.repeat(int(row[0].abs()) + 1, 1) for row in x]
    return torch.hstack(list(x)), torch.cat(repeats), nn.utils.rnn.pad_sequence(repeats)


def other_iterators(x):
    h, seed = x[0], 1
    for a, b in itertools.pairwise(x):
        seed = (seed * 1103515245 + 12345) % (1 << 31)
        h = h / 2 + a * b * (seed >> 16 & 3)
    for t, k in itertools.product(range(len(x)), range(2)):
        h = h / 2 + x[t, k]
    return h


WRITTEN = [
    *(ranges, steps_that_differ, lists, ragged_pieces, written_in_place, objects, generators),
    *(jumps, whiles, perhaps_none, segments, converges, other_joins, other_iterators),
]


@pytest.mark.parametrize("model", WRITTEN)
def test_one_library_serves_every_length(model):
    at_any_length(model)


def test_a_fixed_index_binds_only_the_calls_that_reach_it():
    def model(x):
        y = x.clone()
        if x[0, 0] > 0:
            y[3] = x[4] * 2
        return y

    compiled = roulade.compile(model, (randn(9, 4),), dynamic_shapes=({0: Dim("T", min=1)},))
    for x in -randn(2, 4).abs(), -randn(4, 4).abs(), randn(5, 4).abs(), randn(30, 4).abs():
        assert_same(compiled(x), model(x))
    with pytest.raises(roulade.InputError):
        compiled(randn(4, 4).abs())


def test_lists_come_back_as_lists(tmp_path):
    def model(x):
        return [k for k in x.argmax(1).tolist() if k != 0], [(p, p.sum()) for p in x.split(2)]

    at_any_length(model).export(tmp_path / "model.so")
    x = randn(5, 4)
    words, pieces = roulade.load(tmp_path / "model.so")(x.numpy())
    assert isinstance(words, list) and words == model(x)[0] and words[0].shape == ()
    assert [piece.shape for piece, _ in pieces] == [(2, 4), (2, 4), (1, 4)]
    np.testing.assert_array_equal(pieces[2][0], x[4:])


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.GRUCell(4, 4) for _ in range(2))
        self.register_buffer("doubles", torch.tensor(True))

    @torch.inference_mode()
    def forward(self, x):
        states, outputs = [None, None], []
        for y in x:
            traced()
            for k in range(len(self.layers)):
                y = states[k] = self.layers[k](y, states[k])
            outputs.append(y * 2 if self.doubles else "never")
        return torch.stack(outputs)


def test_the_work_and_the_kernels_do_not_depend_on_the_length(monkeypatch):
    """What the model can reach is put back after each probe, so the calls are counted in C."""
    model, counts, reports = seeded(Cell), [], []
    for length in 32, 1000:
        monkeypatch.setitem(globals(), "traced", (seen := np.random.PCG64(0)).random_raw)
        reports.append(roulade.compile(model, (randn(length, 4),), check=False).report)
        counts.append(list(np.random.PCG64(0).random_raw(50)).index(seen.random_raw()))
    assert counts[0] == counts[1] < 16
    assert [[loop.trips for loop in report.loops] for report in reports] == [[32], [1000]]
    assert len(reports[0].kernels) == len(reports[1].kernels)


def traced():
    pass


def test_assertions_are_checked_at_each_call_in_the_users_words():
    def model(x):
        assert x.abs().max() < 100, "the signal is too loud"
        for t in range(len(x)):
            if t == 7 and x[t, 0] > 0:
                raise ValueError(f"frame {t} is positive")
        return torch.distributions.Categorical(logits=x).entropy()

    compiled = at_any_length(model, lengths=[1, 7])
    assert_same(compiled(-torch.ones(9, 4)), model(-torch.ones(9, 4)))
    with pytest.raises(roulade.InputError, match="the signal is too loud"):
        compiled(randn(3, 4) * 1000)
    with pytest.raises(roulade.InputError, match=r"ValueError: frame . is positive"):
        compiled(torch.ones(9, 4))


def test_an_integer_that_outgrows_64_bits_is_an_error():
    def model(x):
        n = 1
        for t in range(len(x)):
            n = n * 3 - round(t / 2)
        return max(x[0, 0], x[-1, 1], 0.5) * x[0], n

    compiled = at_any_length(model, lengths=[1, 30])
    with pytest.raises(roulade.InputError, match=r"(?s)outgrows 64 bits.*n = n \* 3"):
        compiled(randn(64, 4))


def named_by_step(x):
    h = x[0]
    for t in range(len(x)):
        h = h * {"step 17": 2.0}.get(f"step {t}", 0.5) + x[t]
    return h


def one_tensor_many_times(x):
    h, outputs = torch.zeros(4), []
    for row in x:
        h += row
        outputs.append(h)
    return torch.stack(outputs)


def draws_in_python(x):
    h = x[0]
    for row in x:
        h = h + row * (random.Random(0).random() > 0.5)
    return h


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (named_by_step, "turned into text"),
        (one_tensor_many_times, "written in place"),
        (draws_in_python, "random numbers"),
    ],
)
def test_what_cannot_be_captured_is_unrolled_or_refused_in_the_same_words(model, reason):
    line = f"{__file__}:{model.__code__.co_firstlineno + 2}: for "
    note = check(model, randn(18, 4)).report.notes[0]
    with pytest.raises(roulade.UnsupportedError) as refusal:
        roulade.compile(model, (randn(6, 4),), dynamic_shapes=ANY_LENGTH)
    for text in note, str(refusal.value):
        assert reason in text and line in text


def test_a_buffer_that_is_state_is_tested_and_indexes_at_each_call():
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(3, 4))
            self.register_buffer("place", torch.tensor(0))

        def forward(self, x):
            for row in x:
                self.cache[self.place] = row
                self.place += 1
                if self.place == 3:
                    self.place.zero_()
            return self.cache.clone()

    compiled = roulade.compile(model := Ring(), (randn(6, 4),), dynamic_shapes=ANY_LENGTH)
    for length in 2, 5, 1:
        assert_same(compiled(randn(length, 4)), model(randn(length, 4)))


def test_a_function_that_cannot_be_followed_is_given_no_run():
    def model(x):
        return torch.block_diag(*sorted([row * 2 for row in x], key=lambda row: 0))

    check(model, randn(17, 4))
    with pytest.raises(roulade.UnsupportedError, match=r"(?s)given to sorted.*test_python_loops"):
        roulade.compile(model, (randn(6, 4),), dynamic_shapes=ANY_LENGTH)


def test_a_loop_over_many_layers_just_runs():
    layers = seeded(lambda: nn.ModuleList(nn.Linear(4, 4) for _ in range(17)))

    def model(x):
        for k in range(len(layers)):
            x = layers[k](x)
        return x

    report = check(model, randn(2, 4)).report
    assert not report.loops and not report.notes


def test_the_users_code_and_globals_are_left_as_they_were():
    def model(x):
        global trips_made
        trips_made = 0
        for _ in x:
            trips_made += 1
        return x * trips_made

    code = model.__code__
    compiled = roulade.compile(model, (randn(6, 4),), dynamic_shapes=ANY_LENGTH)
    assert trips_made == 0 and model.__code__ is code
    assert_same(compiled(randn(3, 4)), randn(3, 4) * 3)


SUMMING = "def model(x):\n    h = x[0]\n    for row in x:\n        h = h + row\n    return h\n"


def test_a_file_that_has_changed_since_it_was_imported_is_not_believed(tmp_path):
    (path := tmp_path / "model.py").write_text(SUMMING)
    model = runpy.run_path(str(path))["model"]
    path.write_text(SUMMING.replace("+", "*"))
    check(model, randn(18, 4))


def test_a_function_from_exec_needs_its_text_to_be_at_hand():
    exec(SUMMING, found := {})
    at_any_length(found["model"], lengths=[9])
    exec(SUMMING.replace("+", "-"), found)
    with pytest.raises(roulade.UnsupportedError, match=r"model\(\) has no source"):
        roulade.compile(found["model"], (randn(6, 4),), dynamic_shapes=ANY_LENGTH)


def bound_on_one_side(x):
    if x[0, 0] > 0:
        y, scale = x * 2, 3
    if x[0, 1] > 0:
        return y * scale
    return x


def bound_by_no_trip(x):
    for row in x[: int((x[0] > 0).sum())]:
        last = row.tanh()
    return last


def bound_by_some_trips(x):
    total = x[0] * 0
    for row in x:
        if row[1] > 0:
            total = total + seen  # noqa: F821
        if (first := row[0]) > 0:
            seen = row * first  # noqa: F841
    return total


def deleted_and_added_to(x):
    count = 1
    if x[0, 0] < 0:
        del count
    if x[0, 1] > 0:
        count += 1
        x = x * count
    return x


def bound_and_read_by_closures(x):
    def keep():
        nonlocal kept
        if x[0, 0] > 0:
            kept = x + 1

    if x[0, 1] < 0:
        kept = -x
    keep()
    return (lambda: kept)()


@pytest.mark.parametrize(
    "model",
    [
        bound_on_one_side,
        bound_by_no_trip,
        bound_by_some_trips,
        deleted_and_added_to,
        bound_and_read_by_closures,
    ],
)
def test_reading_an_unbound_variable_fails_the_calls_in_which_python_would(model):
    compiled = roulade.compile(model, (torch.ones(6, 4),), dynamic_shapes=ANY_LENGTH, check=False)
    failures = 0
    for signs in itertools.product((1, -1), repeat=3):
        x = randn(5, 4).abs() * torch.tensor([*signs, signs[2]])
        try:
            expected = model(x)
        except NameError:
            failures += 1
            with pytest.raises(roulade.InputError, match="UnboundLocalError: the variable"):
                compiled(x)
        else:
            assert_same(compiled(x), expected)
    assert 0 < failures < 8

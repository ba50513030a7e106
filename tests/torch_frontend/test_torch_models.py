"""The kinds of model, argument and result that are taken, and those that are refused."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch_checks import assert_same, both_executors, randn, seeded

import roulade
from roulade.frontend.source import Call
from roulade.frontend.torch import TorchSource


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: dict


def program_of(model, *args, **kwargs):
    return TorchSource(model, Call(args, kwargs), {}).convert(None)


def nested(pair, table, scale=2.0, *, flags=None):
    total = (pair.low + pair.high * table["w"][0]) * scale
    return Scores(total, {"same": pair.low, "none": None, "max": total.max(0), "rank": total.ndim})


def test_nested_and_keyword_arguments():
    x, y = randn(3), randn(3).flip(0)
    compiled = roulade.compile(nested, (Pair(x, x),), {"table": {"w": [y]}})
    got, want = compiled(table={"w": [x]}, pair=Pair(y, x)), nested(Pair(y, x), {"w": [x]})
    assert type(got) is Scores and got.extra["max"].indices == want.extra["max"].indices
    assert_same(vars(got), vars(want))
    results = compiled.run({"pair.low": x, "pair.high": x, "table.w.0": y})
    assert list(results) == ["logits", "extra.same", "extra.max.values", "extra.max.indices"]
    with pytest.raises(roulade.InputError, match="scale"):
        compiled(Pair(x, x), {"w": [y]}, 3.0)


def test_without_an_example_each_kind_of_call_compiles_once(monkeypatch):
    traces, convert = [], TorchSource.convert
    monkeypatch.setattr(
        TorchSource,
        "convert",
        lambda self, call: traces.append(call.args[1]) or convert(self, call),
    )

    def model(x, power=2):
        return x[0] ** power

    compiled = roulade.compile(model)
    for x, power in (randn(2), 2), (-randn(2), 2), (randn(3), 2), (randn(2), 3):
        assert_same(compiled([x], power), x**power)
    np.testing.assert_allclose(compiled([randn(2).numpy()], 3), randn(2) ** 3, rtol=1e-6)
    assert_same(compiled.run({"x.0": randn(2)}), {"output": randn(2) ** 3})
    assert traces == [2, 2, 3]


def test_dynamic_axes_do_not_make_variants():
    source = TorchSource(torch.relu, None, {}, ({0: Dim("T")},))
    first, longer, wider = (Call((randn(*shape),), {}) for shape in ((2, 3), (5, 3), (2, 4)))
    assert source.variant(first) == source.variant(longer) != source.variant(wider)


def test_weights_are_shared_not_copied():
    layer = nn.Linear(300, 300)
    constants = [x.data for x in program_of(layer, randn(1, 300)).graph.captures()]
    assert any(np.shares_memory(x, layer.weight.detach().numpy()) for x in constants)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model, x = seeded(nn.GRU, 3, 4), randn(5, 3)
        assert_same(roulade.compile(model, (x,))(x), model(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, frames, *, gain):
        y, h = self.gru(frames)
        return {"tags": self.head(y).mul_(gain), "state": h}


def test_exported_program_with_a_recurrent_layer():
    model, x, gain = seeded(Tagger), randn(2, 5, 3), randn(2)
    with pytest.warns(UserWarning, match="_flat_weights"):
        program = torch.export.export(model, (x,), {"gain": gain})
    compiled = roulade.compile(program)
    assert_same(compiled(x, gain=gain), model(x, gain=gain))
    assert [loop.trips for loop in compiled.report.loops] == [5]


class Halves(nn.Module):
    def forward(self, x, scale):
        return x * scale if x.shape[0] % 3 else x


@pytest.mark.filterwarnings("ignore:the library serves only sizes with .*% 3")
def test_exported_program_keeps_its_names_and_guards(tmp_path):
    shapes = {"x": {0: Dim.DYNAMIC, 1: Dim("width")}, "scale": None}
    program = torch.export.export(Halves(), (randn(4, 2), 0.5), dynamic_shapes=shapes)
    sizes = TorchSource(program, None, {"width": 7}).convert(None).sizes
    assert {symbol.name: size for symbol, size in sizes.items()} == {"x_dim0": 4, "width": 7}
    torch.export.save(program, tmp_path / "model.pt2")
    compiled = roulade.compile(tmp_path / "model.pt2")
    assert_same(compiled(randn(1, 5), 0.5), randn(1, 5) / 2)
    with pytest.raises(roulade.InputError, match="x_dim0 % 3"):
        compiled(randn(6, 2), 0.5)


def test_damaged_files_are_named(tmp_path):
    layer, path = seeded(nn.Linear, 3, 2), tmp_path / "broken.pt2"
    with pytest.raises(roulade.ModelError, match=r"broken\.pt2"):
        roulade.compile(path)
    torch.export.save(torch.export.export(layer, (randn(1, 3),)), path)
    whole, weight = path.read_bytes(), layer.weight.detach().numpy().tobytes()
    for damaged in whole[: len(whole) // 2], whole.replace(weight, bytes(len(weight))):
        path.write_bytes(damaged)
        with pytest.raises(roulade.ModelError, match=r"broken\.pt2"):
            roulade.compile(path)


def test_unsupported_operators_are_listed_together():
    class Odd(nn.Module):
        def forward(self, x):
            torch.special.bessel_y0(x)  # Its result is not used, so it does not matter.
            return torch.linalg.qr(x)[0] + torch.special.airy_ai(x)

    with pytest.raises(roulade.UnsupportedError) as caught:
        program_of(nn.Sequential(nn.ReLU(), Odd()), randn(2, 2))
    message = str(caught.value)
    assert all(word in message for word in ("qr", "aten.special_airy_ai", "' in 1"))
    assert "bessel" not in message


def test_an_argument_without_a_parameter_is_refused_by_name():
    with pytest.raises(roulade.UnsupportedError, match="with the argument sorter"):
        program_of(lambda x: torch.searchsorted(x, x, sorter=x.argsort()), randn(3))


@pytest.mark.parametrize(
    "model", [nn.Dropout(), nn.BatchNorm1d(3), nn.GRU(3, 3, 2, dropout=0.1), nn.Dropout1d()]
)
def test_training_mode_is_refused_where_it_matters(model):
    before = {name: x.clone() for name, x in model.state_dict().items()}
    with pytest.raises(roulade.UnsupportedError, match=r"training mode.*model\.eval\(\)"):
        program_of(model, randn(4, 3))
    assert model.training
    assert_same(dict(model.state_dict()), before, tolerance=0)


def test_training_mode_is_taken_where_it_does_not():
    model = nn.Sequential(nn.Dropout(0), nn.BatchNorm1d(3, track_running_stats=False), nn.GRU(3, 3))
    assert program_of(model, randn(4, 3)).output_names == ["output.0", "output.1"]


@pytest.mark.parametrize(
    ("model", "argument", "error", "words"),
    [
        (lambda x: x if x.sum() > 0 else x[0], randn(3), roulade.UnsupportedError, "rank 0"),
        (nn.Linear(4, 2), randn(3), roulade.ModelError, "could not trace"),
        (nn.LSTM(4, 2), randn(5, 3), roulade.ModelError, r"the last of 4; got \[5, 3\]"),
        (lambda x, y: x, randn(3), roulade.InputError, "'y'"),
        (torch.relu, randn(3).to(torch.float8_e5m2), roulade.UnsupportedError, "float8"),
        (torch.fft.rfft, randn(4), roulade.UnsupportedError, "cannot be complex"),
        (lambda x: torch.fft.fft(x).sin().real, randn(4), roulade.UnsupportedError, "on complex"),
        (torch.relu, {1, 2}, roulade.UnsupportedError, "is a set"),
        (lambda x: object(), randn(3), roulade.UnsupportedError, "output is a object"),
        ({"weight": 1}, randn(3), roulade.ModelError, "got a dict"),
    ],
)
def test_errors_say_what_is_wrong(model, argument, error, words):
    with pytest.raises(error, match=words):
        program_of(model, argument)


def test_an_invalid_node_is_named():
    layer = nn.Sequential(nn.Identity(), nn.GRU(3, 4))
    layer[1].weight_hh_l0 = nn.Parameter(torch.zeros(12, 5))
    with pytest.raises(roulade.ModelError, match="node 'recurrent' in 1"):
        program_of(layer, randn(5, 3))


@both_executors
def test_a_token_beyond_the_vocabulary(executor):
    table = randn(5, 2)
    compiled = roulade.compile(
        lambda ids: F.embedding(ids, table), (torch.tensor([0, 4]),), executor=executor
    )
    for token in 5, -1:
        with pytest.raises(roulade.InputError):
            compiled(torch.tensor([0, token]))

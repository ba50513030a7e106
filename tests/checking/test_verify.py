"""`verify` names the first part that differs."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
from check_cases import Net, layers, plant, plant_in_onnx
from torch import nn

import roulade
from roulade.cli import main

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


class Cosine(nn.Module):
    def forward(self, x):
        return x.cos()


class Stream(nn.Module):
    """Its modules are registered in another order than they run in."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.body = nn.Sequential(nn.Linear(4, 4), Sine(), nn.Linear(4, 4))
        self.register_buffer("total", torch.zeros(6, 4))
        self.gain = 2.0

    def forward(self, x):
        return self.head(self.total.add_(self.body(x))) * self.gain


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model, path = Stream().requires_grad_(False), tmp_path_factory.mktemp("built") / "m.so"
    roulade.compile(model, (X,), check=False).export(path)
    return model, path


@pytest.fixture
def pair(built):
    return copy.deepcopy(built[0]), roulade.load(built[1])


def test_a_right_library_is_ok_and_both_stay_as_they_were(pair):
    model, library = pair
    verdict = roulade.verify(model, library, (X,))
    assert verdict.ok and verdict.first_difference is None
    assert str(verdict).count("float32[6, 2]") == 3 and "match" in str(verdict)
    assert not model.total.any()
    first = library(X)
    assert roulade.verify(model, library, (X,)).ok  # Only the library has gone on.
    torch.testing.assert_close(first, model(X))
    assert roulade.verify(model, library, (), {"x": X}, calls=1).ok  # Both have.
    torch.testing.assert_close(library(X), model(X))


@pytest.mark.parametrize(
    ("change", "blamed"),
    [
        (lambda m: m.head.bias.add_(1), "head"),
        (lambda m: (m.head.bias.add_(1), m.body[2].weight.mul_(1.1)), "body.2"),
        (lambda m: m.body.__setitem__(1, Cosine()), "body.1"),
        (lambda m: m.body.__setitem__(1, nn.Tanh()), "body.1"),
        (lambda m: setattr(m, "gain", 3.0), ""),
    ],
)
def test_other_weights_or_code_are_named(pair, change, blamed):
    model, library = pair
    change(model)
    verdict = roulade.verify(model, library, (X,))
    assert (verdict.ok, verdict.first_difference) == (False, blamed)
    assert f"first in {blamed!r}" in str(verdict) or not blamed


def test_an_exported_program_with_other_weights_is_named(pair):
    model, library = pair
    model.body[0].bias.add_(1)
    program = torch.export.export(model, (X,))
    assert roulade.verify(program, library, (X,)).first_difference == "body.0"


@pytest.mark.parametrize("form", [lambda x: x, lambda x: torch.export.export(x, (X,))])
def test_a_submodule_that_compiles_wrongly_is_named(monkeypatch, form):
    plant(monkeypatch, lambda y: -y)
    model = form(Net(lambda s, x: s.outer(x) + 1, outer=nn.Sequential(nn.Tanh(), Sine())))
    compiled = roulade.compile(model, check=False)
    assert roulade.verify(model, compiled, (X,)).first_difference == "outer.1"


def test_an_onnx_node_is_named(monkeypatch, tmp_path, capsys):
    x, compiled = X.numpy(), roulade.compile(layers())
    assert roulade.verify(layers(), compiled, (x,)).ok
    assert roulade.verify(layers(seed=1), compiled, (x,)).first_difference == "second"

    plant_in_onnx(monkeypatch)
    onnx.save(layers(), path := tmp_path / "m.onnx")
    assert main(["verify", str(path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["first_difference"] == "bend"
    for flags, count in ([], 1), (["--no-check"], 0):
        assert main(["compile", str(path), "-o", str(tmp_path / "m.so"), "--json", *flags]) == 0
        out, err = capsys.readouterr()
        assert len(json.loads(out)["warnings"]) == err.count("roulade: warning:") == count


def test_wrong_arguments_are_input_errors(pair):
    model, library = pair
    wrong = (model, model, (X,)), (3, library, (X,)), (model, library, X)
    for args in *wrong, (model, library, (X,), None, 0):
        with pytest.raises(roulade.InputError):
            roulade.verify(*args)
    with pytest.raises(roulade.RouladeError, match="PyTorch cannot run"):
        roulade.verify(model, library, (np.ones(3, "float32"),))

"""What a stream promises besides its values, and what is refused."""

import json

import numpy as np
import onnx
import pytest
import torch
from stream_checks import assert_streams_at, streamed
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import roulade
from roulade import InputError, UnsupportedError
from roulade.cli import main


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 8, 5, padding=2), nn.BatchNorm1d(8)
        self.gru = nn.GRU(8, 8, batch_first=True)

    def forward(self, x, first):
        return self.gru(self.norm(self.conv(x)).mT, first)


def test_a_stream_with_a_batch_and_a_first_state(tmp_path):
    model, x, first = Tagger().eval(), torch.randn(2, 4, 30), torch.randn(1, 2, 8)
    batch = {0: Dim("B")}, {1: Dim("B")}
    streamed(model, x, 2, first, dynamic_shapes=batch).export(tmp_path / "tagger.so")
    compiled = roulade.load(tmp_path / "tagger.so")
    assert (compiled.report.lookahead, compiled.report.time_axes) == (2, {"output.0": 1})
    assert "Look-ahead: 2 frame" in str(compiled.report)
    assert compiled.flush()[0].shape[1] == 0
    counts = [compiled(part, first)[0].shape[1] for part in x.split([1, 0, 1, 1, 27], 2)]
    assert counts == [0, 0, 0, 1, 27]
    shapes = {name: state.shape for name, state in compiled.state.items()}
    with pytest.raises(InputError, match="B must stay the same"):
        compiled(x[:1], first[:, :1])
    assert roulade.verify(model, compiled, (x, first), calls=1).ok
    torch.testing.assert_close(compiled.clone().flush()[1], model(x, first)[1])
    compiled(torch.randn(2, 4, 300), first)
    assert {name: state.shape for name, state in compiled.state.items()} == shapes
    compiled.state["conv.tail"] = np.zeros((1, 4, 4), "float32")
    with pytest.raises(InputError, match="does not fit"):
        compiled(x, first)
    compiled.reset()
    assert_streams_at((1, 2, 9), compiled, model, (3, 4, 0), 2, torch.randn(1, 3, 8))


def test_the_check_sees_a_stream_that_forgets(monkeypatch):
    from roulade.streaming.ledger import Ledger

    rows = Ledger.rows
    monkeypatch.setattr(Ledger, "rows", lambda *args: rows(*args) * 0)
    with pytest.warns(roulade.RouladeWarning, match="differs"):
        streamed(lambda x: x.cumsum(0), torch.randn(9), 0, check=True)


def test_an_inverse_stft_undoes_an_stft():
    options = {"n_fft": 16, "hop_length": 4, "window": torch.hann_window(16)}

    def model(x):
        spectrum = torch.stft(x, **options, return_complex=True)
        return torch.istft(spectrum * spectrum.abs().tanh(), **options, length=x.shape[1])

    compiled = streamed(model, torch.randn(1, 64), 1)
    assert compiled.report.lookahead == 15
    assert_streams_at((9, 16, 63), compiled, model, (1, 0), 1)
    compiled(torch.randn(1, 8))
    with pytest.raises(InputError):  # It is too short to be reflected.
        compiled.flush()


def test_a_short_stream_takes_its_own_branch_and_a_table_ends_a_long_one():
    table = torch.randn(40)

    def model(x):
        return x.cumsum(0) + table[: x.shape[0]] if x.shape[0] > 3 else -x

    compiled = streamed(model, torch.randn(20), 0)
    assert_streams_at((1, 3, 4, 40), compiled, model, (0,), 0)
    compiled(torch.randn(40))
    with pytest.raises(InputError, match="40"):
        compiled(torch.randn(1))


def test_onnx_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = """<ir_version: 10, opset_import: ["" : 18]>
    model (float[1, 1, time] x) => (float[1, 1, frames] y)
    <float[1, 1, 3] w = {1, 2, 3}, float[3] scales = {1, 1, 2}> {
        a = Conv <pads = [1, 1], strides = [2]> (x, w)
        y = Resize <mode = "linear"> (a, , scales)
    }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    assert main(["compile", "model.onnx", "--stream", "time", "-o", "model.so", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["lookahead"] == 2
    for length in 1, 2, 37:
        assert main(["verify", "model.onnx", "model.so", "--size", f"time={length}"]) == 0
    assert main(["inspect", "model.onnx", "--stream", "time"]) == 0
    assert "Look-ahead: 2" in capsys.readouterr().out
    assert main(["compile", "model.onnx", "--stream", "T", "-o", "other.so"]) == 2
    assert "'time'" in capsys.readouterr().err


class Around(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.culprit = layer

    def forward(self, x):
        return self.culprit(x * 2)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


REFUSED = {
    "backwards": nn.GRU(4, 4, batch_first=True, bidirectional=True),
    "over all of time": Calling(lambda x: x - x.mean(1, keepdim=True)),
    "window of fixed size": Calling(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)
    ),
    "from the end": Calling(lambda x: x.flip(1)),
    "random numbers": Calling(lambda x: x + torch.randn(4)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_the_layer(reason):
    with pytest.raises(UnsupportedError, match=f"'culprit.*{reason}"):
        streamed(Around(REFUSED[reason]).eval(), torch.randn(1, 9, 4), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": ({0: Dim("A"), 1: Dim("B")},)}, "one Dim"),
        ({"stream": {}}, "one Dim"),
        ({"stream": {"y": {0: Dim("T")}}}, r"stream names \['y'\]"),
        ({"stream": "T"}, "dynamic sizes"),
        ({"stream": ({0: Dim("T")},), "methods": {}}, "leave out"),
    ],
)
def test_a_wrong_option(options, message):
    with pytest.raises(InputError, match=message):
        roulade.compile(lambda x: x + 1, (torch.randn(3, 4),), **options)


def test_inputs_of_two_rates():
    def model(slow, fast):
        return F.pad(fast, (1, 0))[:-1:2] + slow.cumsum(0)

    slow, fast, time = torch.randn(9), torch.randn(18), Dim("T")
    compiled = roulade.compile(model, (slow, fast), stream=({0: time}, {0: 2 * time}))
    parts = map(compiled, slow.split([1, 0, 8]), fast.split([2, 0, 16]))
    torch.testing.assert_close(torch.cat([*parts, compiled.flush()]), model(slow, fast))

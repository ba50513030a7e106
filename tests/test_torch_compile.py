"""`torch.compile(model, backend="roulade")`, against eager PyTorch."""

import copy
import logging
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from roulade import InputError, Tuning
from roulade.dynamo import partitions


@pytest.fixture(autouse=True)
def reports(caplog):
    """Gives the report of each library so far. A warning that a test does not expect fails it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "roulade.dynamo")
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Roulade")
        yield lambda: [r.args[0] for r in caplog.records if r.name == "roulade.dynamo"]


def compiled(model, **options):
    return torch.compile(model, backend="roulade", **options)


def agree(fast, model, *args):
    assert_close(fast(*args), model(*args), atol=1e-4, rtol=1e-4)


def test_an_lstm_needs_no_import_and_no_setting():
    script = """
import logging, torch
logging.basicConfig(level=logging.INFO)
model, x = torch.nn.LSTM(4, 8, batch_first=True), torch.randn(2, 3000, 4)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="roulade")(x), model(x))
assert not torch._dynamo.config.allow_rnn
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "trips: 3000" in done.stderr and "eager" not in done.stderr


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        y, _ = self.rnn(x)
        return self.head(y).reshape(x.shape[0] * x.shape[1], 3)


def test_lengths_share_a_library_once_they_vary(reports):
    model = Tagger()
    fast = compiled(model, fullgraph=True)
    for length in 5, 9, 2, 300, 5:
        agree(fast, model, torch.randn(2, length, 4))
    first, second = ([loop.trips for loop in report.loops] for report in reports())
    assert first == [5] and isinstance(*second, str)


def test_dynamic_from_the_first_call(reports):
    model = nn.GRU(4, 8, dropout=0.5, num_layers=2).eval()
    fast = compiled(model, dynamic=True)
    for length, batch in (5, 3), (9, 6):
        agree(fast, model, torch.randn(length, batch, 4), torch.randn(2, batch, 8))
    assert len(reports()) == 1


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_attention(reports, norm_first):
    options = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first}
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    padding, causal = torch.arange(5) >= torch.tensor([[3], [5]]), torch.ones(5, 5).triu(1) > 0

    def function(x):
        y = layer(x, causal if norm_first else None, padding)
        return layer.self_attn(y, y, y, padding, average_attn_weights=norm_first)

    agree(compiled(function), function, torch.randn(2, 5, 8))
    assert len(reports()) == 1


def test_another_thread_gets_whole_layers_too(reports):
    model, x = nn.RNN(4, 8), torch.randn(6, 1, 4)
    fast = compiled(model)
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.inference_mode()(agree), fast, model, x).result()
    assert reports()[0].loops[0].trips == 6


def test_changed_weights_are_never_stale(reports, monkeypatch):
    monkeypatch.setattr(partitions, "BUILDS", 3)
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast, shared = compiled(model), model.weight.detach().numpy()
    for change in (
        lambda: None,
        lambda: model.weight.data.mul_(2),
        lambda: shared.__setitem__((3, 3), 7),
        lambda: model.bias.add_(1),
        lambda: model.load_state_dict(nn.Linear(4, 4).state_dict()),
        lambda: setattr(model, "weight", nn.Parameter(torch.randn(4, 4))),
    ):
        change()
        agree(fast, model, x)
    assert len(reports()) == 4  # The last takes the weights as inputs.


def test_instances_of_one_class_keep_their_own_weights(reports):
    models, x = [Tagger(), Tagger()], torch.randn(1, 5, 4)
    for fast, model in [(compiled(model), model) for model in models] * 2:
        agree(fast, model, x)
    assert len(reports()) == 2


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x):
        self.total += x.tanh() * self.last
        x.mul_(2)
        self.last = x + self.total
        return self.total


def test_writes_reach_buffers_and_inputs(reports):
    model = Streaming()
    twin, fast = copy.deepcopy(model), compiled(model)
    for _ in range(3):
        x = torch.randn(4)
        y = x.clone()
        assert fast(x) is model.total
        assert_close((twin(y), y, twin.last), (model.total, x, model.last))
    assert len(reports()) == 2


def test_a_write_shows_through_an_argument_that_shares_its_memory():
    def function(a, b):
        a.add_(1)
        return b * 2

    x = torch.zeros(4)
    assert compiled(function)(x[:3], x[1:]).tolist() == [2, 2, 0]


def test_results_keep_their_sharing_and_their_layout(reports):
    def function(x):
        y = x.t().sin()
        return y, y[0], x[1]

    x = torch.randn(3, 4)
    whole, row, given = compiled(function)(x)
    assert_close((whole, row, given), function(x), check_stride=True)
    assert (row.data_ptr(), given.data_ptr()) == (whole.data_ptr(), x[1].data_ptr())
    assert reports()


def test_only_what_is_unsupported_stays_eager_with_one_warning(reports):
    rnn = nn.GRU(4, 8)

    def function(x):
        return torch.linalg.svdvals(rnn(x)[0]).sqrt()

    fast = compiled(function)
    with pytest.warns(UserWarning, match="linalg_svdvals") as caught:
        for length in 5, 5, 7:
            agree(fast, function, torch.randn(length, 4))
    assert sum("Roulade" in str(w.message) for w in caught) == 1
    assert [len(report.loops) for report in reports()] == [1, 0, 1, 0]


def test_gradients_are_kept(reports):
    model, x = Tagger(), torch.randn(1, 5, 4)
    twin, fast = copy.deepcopy(model), compiled(model)
    agree(fast, twin, x)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="gradients"):
            fast(x).sum().backward()
        twin(x).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert len(reports()) == 1


def test_tangents_are_kept():
    fast, x = compiled(torch.sin), torch.randn(3)
    fast(x)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="forward-mode"):
        y = fast(forward_ad.make_dual(x, torch.ones(3)))
        assert_close(forward_ad.unpack_dual(y).tangent, x.cos())


def test_a_tensor_that_dynamo_freezes_is_never_stale():
    weight, x = torch.ones(3), torch.ones(3)
    torch._dynamo.mark_static_address(weight, guard=True)
    fast = compiled(lambda x: x * weight)
    with pytest.warns(UserWarning, match="froze"):
        fast(x)
    weight += 1
    assert fast(x).tolist() == [2, 2, 2]


def test_a_frozen_part_is_compiled_while_the_rest_trains(reports):
    model = Tagger()
    model.rnn.requires_grad_(False)
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients"):
        compiled(model)(torch.randn(1, 5, 4)).sum().backward()
    assert model.head.bias.grad.tolist() == [5] * 3 and reports()[0].loops


def test_training_mode_drops_out_and_updates_statistics():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5)), torch.randn(64, 4)
    twin, fast = copy.deepcopy(model), compiled(model)
    with pytest.warns(UserWarning, match="(?s)batch_norm.*dropout"):
        assert not torch.equal(fast(x), fast(x))
    twin(x), twin(x)
    assert_close(model.state_dict(), twin.state_dict())
    agree(fast.eval(), twin.eval(), x)


def test_numbers_that_change_are_followed():
    def function(x, n, scale):
        return x[:n] * scale + n

    fast = compiled(function)
    for n, scale in (2, 0.5), (3, 1.5), (4, 2.5):
        agree(fast, function, torch.arange(6.0), n, scale)


def test_errors_are_pytorchs():
    with pytest.raises(IndexError):
        compiled(nn.Embedding(3, 2))(torch.tensor([5]))


def test_autocast_stays_eager():
    model = nn.Linear(4, 4)
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
        assert compiled(model)(torch.randn(2, 4)).dtype == torch.bfloat16


def test_options(reports):
    compiled(torch.sin, options={"executor": "vm", "tune": Tuning(trials=0)})(torch.ones(3))
    assert reports()[0].executor == "vm" and reports()[0].estimated_latency
    with pytest.raises(InputError, match="threads"):
        compiled(torch.tanh, options={"threads": 0})(torch.ones(3))
    with pytest.raises(Exception, match=r"options has \['thread'\]"):
        compiled(torch.cos, options={"thread": 1})(torch.ones(3))

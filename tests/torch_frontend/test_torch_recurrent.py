"""Recurrent layers, cells and packed sequences."""

import queue
import threading

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch_checks import assert_same, both_executors, check, randn, seeded

import roulade
from roulade.frontend.source import Call
from roulade.frontend.torch import TorchSource


@pytest.mark.parametrize(
    ("kind", "options", "shape", "state"),
    [
        (nn.LSTM, {}, (5, 2, 3), None),
        (nn.LSTM, {"bias": False, "num_layers": 2, "dropout": 0.5}, (5, 3), (2, 6)),
        (nn.GRU, {"bidirectional": True, "batch_first": True}, (2, 5, 3), (2, 2, 6)),
        (nn.GRU, {"bias": False, "num_layers": 2, "batch_first": True}, (5, 3), None),
        (nn.RNN, {"bidirectional": True}, (2, 2, 3), None),
        (nn.RNN, {"nonlinearity": "relu", "dtype": torch.float64}, (4, 1, 3), (1, 1, 6)),
    ],
)
def test_layer_options(kind, options, shape, state):
    dtype = options.get("dtype", torch.float32)
    h = state and randn(*state, dtype=dtype)
    given = (h, -h) if state and kind is nn.LSTM else h
    compiled = check(seeded(kind, 3, 6, **options), randn(*shape, dtype=dtype), given)
    loops = options.get("num_layers", 1) * (1 + options.get("bidirectional", 0))
    assert len(compiled.report.loops) == loops


@both_executors
def test_stacked_projected_two_way_lstm(executor):
    lstm = seeded(nn.LSTM, 5, 6, 2, bidirectional=True, batch_first=True, proj_size=3)
    check(lstm, randn(2, 4, 5), (randn(4, 2, 3), randn(4, 2, 6)), executor=executor)


def test_cells():
    lstm, gru = seeded(nn.LSTMCell, 3, 4), seeded(nn.GRUCell, 3, 4, bias=False)
    rnn = seeded(nn.RNNCell, 3, 4, nonlinearity="relu")
    check(lambda x, h: (lstm(x, (h, -h)), lstm(x[0]), gru(x, h), rnn(x)), randn(2, 3), randn(2, 4))


def test_a_layer_called_as_a_function_keeps_its_length_symbolic():
    weights = [x.detach() for x in seeded(nn.GRU, 3, 4).parameters()]

    def model(x):
        return torch.gru(x, x.new_zeros(1, 2, 4), weights, True, 1, 0.0, False, False, False)

    check(model, randn(5, 2, 3), also=[(randn(1, 2, 3),)], dynamic_shapes=({0: Dim("T")},))


def test_the_graph_does_not_grow_with_the_length():
    def nodes(length):
        example = Call((torch.zeros(length, 1, 3),), {})
        return len(list(TorchSource(nn.GRU(3, 4), example, {}).convert(None).graph.walk()))

    assert nodes(8) == nodes(100_000)


def test_other_threads_run_layers_as_usual_during_a_trace():
    lstm, x, results = seeded(nn.LSTM, 3, 4), randn(5, 1, 3), queue.SimpleQueue()
    others, original = [seeded(nn.LSTM, 3, 4)], nn.LSTM.forward

    def model(y):
        thread = threading.Thread(target=lambda: results.put(others[0](x)))
        thread.start()
        thread.join()
        return lstm(y)

    TorchSource(model, Call((x,), {}), {}).convert(None)
    assert_same(results.get_nowait(), others[0](x))
    assert nn.LSTM.forward is original


class Packed(nn.Module):
    def __init__(self, kind=nn.LSTM, whole=True, ordered=False):
        super().__init__()
        self.rnn, self.whole, self.ordered = kind(3, 4, bidirectional=True), whole, ordered

    def forward(self, x, lengths, state=None):
        y, last = self.rnn(pack_padded_sequence(x, lengths, True, self.ordered), state)
        return pad_packed_sequence(y, True, -1.0, x.shape[1] if self.whole else None), last


@both_executors
def test_packed_rows_stop_at_their_lengths(executor):
    x, state = randn(3, 5, 3), (randn(2, 3, 4), randn(2, 3, 4).flip(1))
    others = [(x, torch.tensor([5, 1, 5]), state)]
    check(seeded(Packed), x, torch.tensor([1, 4, 2]), state, also=others, executor=executor)


def test_packed_with_symbolic_sizes():
    shapes = {0: Dim("B"), 1: Dim("T")}, {0: Dim("B")}
    others = [(randn(1, 1, 3), torch.tensor([1])), (randn(4, 9, 3), torch.tensor([8, 8, 3, 1]))]
    model, lengths = seeded(Packed, nn.GRU, ordered=True), torch.tensor([4, 2])
    compiled = check(model, randn(2, 5, 3), lengths, also=others, dynamic_shapes=shapes)
    assert compiled.report.executor == "graph"
    for bad in [6, 2], [3, 0], [2, 3]:
        with pytest.raises(roulade.InputError, match="lengths of a packed sequence"):
            compiled(randn(2, 5, 3), torch.tensor(bad))


def test_unpacking_to_the_longest_row():
    x = randn(2, 6, 3)
    check(seeded(Packed, whole=False), x, torch.tensor([2, 4]), also=[(x, torch.tensor([1, 1]))])


def test_computing_on_packed_data():
    gru = seeded(nn.GRU, 3, 4)

    def model(x, lengths):
        packed = pack_padded_sequence(x, lengths.tolist(), enforce_sorted=False)
        y, h = gru(PackedSequence(packed.data.tanh(), *packed[1:]))
        return y.data, y.batch_sizes, h

    check(model, randn(5, 3, 3), torch.tensor([2, 4, 1]))


def test_a_packed_argument_is_refused():
    packed = pack_padded_sequence(randn(4, 2, 3), [4, 2])
    with pytest.raises(roulade.UnsupportedError, match="built inside the model"):
        roulade.compile(nn.GRU(3, 4), (packed,))

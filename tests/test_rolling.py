"""Python loops become loops again, and steps that only look alike stay right."""

import pytest
import torch
from torch import nn

import roulade

WIDTH = 12


class Cells(nn.Module):
    """Weights for every way of writing a cell below."""

    def __init__(self, run):
        super().__init__()
        self.run = run
        self.lstm, self.gru = nn.LSTMCell(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.layer, self.norm = nn.LSTM(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.gates = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(4))
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(48))
        self.first, self.table = (
            nn.Parameter(torch.randn(2, WIDTH)),
            nn.Parameter(torch.randn(48, WIDTH)),
        )

    def forward(self, x):
        return self.run(self, x, x.new_zeros(x.shape[1:]))


def stacked_cells(m, x, zero):
    state, h, out = None, zero, []
    for frame in x:
        state = m.lstm(frame, state)
        h = m.gru(state[0], h)
        out.append(h)
    return torch.stack(out, 1), state[1]


def backwards_into_a_buffer(m, x, zero):
    h, out = m.first, torch.zeros_like(x)
    for t in reversed(range(len(x))):
        h = m.norm(m.gru(x[t] + m.table[t], h))
        out[t] = h
    return out


def gates_over_a_concatenation(m, x, zero):
    h, c, out = zero, zero, x[:0]
    for t in range(len(x)):
        i, f, g, o = (gate(torch.cat([x[t], h], 1)) for gate in m.gates)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        out = torch.cat([out, h[None]])
    return out


def a_layer_a_frame_at_a_time(m, x, zero):
    state, out = None, []
    for t in range(len(x)):
        y, state = m.layer(x[t : t + 1], state)
        out.append(m.linears[0](y[0]))
    return torch.cat(out, 1)


def last_result_only(m, x, zero):
    h = zero
    for t, frame in enumerate(x.unbind()):
        h = h * (1 - 1 / (t + 2)) + frame
    return h


def both_ways_then_a_layer(m, x, zero):
    ahead, back, out = [zero], [zero], [zero]
    for t in range(len(x)):
        ahead.append(m.gru(x[t], ahead[-1]))
        back.append(m.gru(x[-1 - t], back[-1]))
    for a, b in zip(ahead[1:], back[:0:-1], strict=True):
        out.append(m.linears[1](out[-1] + a * b).tanh())
    return torch.stack(out[1:]), ahead[3]


def compare(run, steps):
    torch.manual_seed(0)
    model, x = Cells(run).eval().requires_grad_(False), torch.randn(steps, 2, WIDTH)
    compiled = roulade.compile(model, (x,))
    torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
    return compiled.report


@pytest.mark.parametrize(
    ("run", "loops", "per_step"),
    [
        (stacked_cells, 1, 3),
        (backwards_into_a_buffer, 1, 2),
        (gates_over_a_concatenation, 1, 1),
        (a_layer_a_frame_at_a_time, 1, 1),
        (last_result_only, 1, 1),
        (both_ways_then_a_layer, 2, 4),
    ],
)
def test_a_python_loop_is_rolled(run, loops, per_step):
    short, long = compare(run, 16), compare(run, 35)
    assert len(short.kernels) == len(long.kernels)
    assert [loop.trips for loop in long.loops] == [35] * loops
    assert sum(task.weight // 35 for task in long.tasks) <= per_step


def one_step_differs(m, x, zero):
    h, out = zero, []
    for t in range(len(x)):
        h = m.gru(x[t], h if t != 9 else out[3])
        out.append(h.relu() if t == 14 else h.tanh())
    return torch.stack(out)


def shuffled_frames(m, x, zero):
    h = zero
    for t in range(len(x)):
        h = m.gru(x[t * t % len(x)], h.flip(1) if t % 2 else h)
    return h


def two_steps_back(m, x, zero):
    out = [zero, zero]
    for frame in x:
        out.append(m.gru(frame + out[-2], out[-1]))
    return out[-1]


def always_the_first_result(m, x, zero):
    out = [m.gru(x[0], zero)]
    for frame in x[1:]:
        out.append(m.gru(frame * out[0], out[-1]))
    return torch.stack(out)


@pytest.mark.parametrize(
    "run", [one_step_differs, shuffled_frames, two_steps_back, always_the_first_result]
)
def test_steps_that_only_look_alike_stay_right(run):
    compare(run, 20)


def test_the_report_says_why_steps_were_left_unrolled():
    def halfway_back(m, x, zero):
        out = [zero]
        for t in range(len(x)):
            out.append(m.gru(x[t] + out[t // 2], out[-1]))
        return out[-1]

    report = compare(halfway_back, 20)
    assert not report.loops
    assert "left unrolled" in report.notes[0]
    assert "read further back than the step before" in str(report)


def test_layers_with_weights_of_their_own_are_no_loop():
    def layers(m, x, zero):
        for linear in m.linears:
            x = m.norm(linear(x).relu() + x)
        return x

    assert not compare(layers, 3).loops

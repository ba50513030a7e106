"""Loops over sequences and buffers, as TorchScript's exporter writes them."""

import io
import warnings

import onnx
import pytest
import torch
from onnx_models import check, normal, program_of
from torch import nn

from roulade import pipeline
from roulade.ir import Loop
from roulade.partition import Kernel


class Scripted(nn.Module):
    """Each takes [time, 2, 4]."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)


class Unbound(Scripted):
    def forward(self, x):
        rows, h, outputs = x.unbind(0), torch.zeros(2, 4), []
        for t in range(len(rows)):
            h = torch.tanh(self.a(rows[t]) + self.b(h))
            outputs += [h]
        return torch.stack(outputs)


class Backwards(Scripted):
    def forward(self, x):
        h, t, outputs = torch.zeros(2, 4), x.size(0) - 1, []
        while t >= 0:
            h = torch.tanh(self.a(x[t]) + self.b(h))
            outputs.insert(0, h)
            t -= 1
        return torch.stack(outputs, 1)


class Written(Scripted):
    def forward(self, x):
        h, out = torch.zeros(2, 4), torch.zeros_like(x)
        for t in range(x.size(0)):
            h = torch.tanh(self.a(x[t]) + self.b(h))
            out[t] = h
        return out


class WrittenBatchFirst(Scripted):
    def forward(self, x):
        x = x.transpose(0, 1)
        h, out = torch.zeros(2, 4), torch.ones(2, x.size(1) + 1, 4)
        for t in range(x.size(1)):
            h = torch.tanh(self.a(x[:, t]) + self.b(h))
            out[:, t + 1] = h
        return out


class Strided(Scripted):
    def forward(self, x):
        h = torch.zeros(2, 4)
        for t in range(1, x.size(0), 2):
            h = torch.tanh(self.a(x[t - 1 : t + 1].sum(0)) + self.b(h))
        return h


class ListOfStates(Scripted):
    def forward(self, x):
        states = [torch.zeros(2, 4), torch.ones(2, 4)]
        for t in range(x.size(0)):
            states[0] = torch.tanh(self.a(x[t]) + states[0])
            states[1] = torch.tanh(self.b(states[0]) * states[1])
        return torch.stack(states)


class StatesByLayer(Scripted):
    def forward(self, x):
        states = [torch.zeros(2, 4), torch.ones(2, 4), torch.ones(2, 4)]
        for t in range(x.size(0)):
            h = x[t]
            for layer in range(len(states)):
                h = torch.tanh(self.a(h) + states[layer])
                states[layer] = h
        return torch.cat(states, 1)


class ReadsItsLast(Scripted):
    def forward(self, x):
        outputs = [x[0]]
        for t in range(1, x.size(0)):
            outputs.append(torch.tanh(self.a(outputs[-1]) + x[t] / len(outputs)))
        return torch.stack(outputs)


class Windows(Scripted):
    def forward(self, x):
        spans = []
        for t in range(x.size(0)):
            spans.append(self.a(x[t : t + 3] + x[t]))
        return torch.cat(spans)


class Chunks(Scripted):
    def forward(self, x):
        total, outputs = torch.zeros(2, 4), []
        for chunk in x.split(3):
            total = total + chunk.sum(0)
            outputs.append(self.a(chunk) - total)
        return torch.cat(outputs), outputs[-1]


class Emitting(Scripted):
    def forward(self, x):
        words, before = [], torch.zeros(1, dtype=torch.long)
        for t in range(x.size(0)):
            word = x[t].argmax().reshape(1)
            if t == 0 or (bool(word > 2) and bool(word != before)):
                words.append(word)
            before = word
        return torch.cat(words)


class LastThree(Scripted):
    def forward(self, x):
        past, outputs = [x[0]], []
        for t in range(x.size(0)):
            past.append(x[t])
            if len(past) > 3:
                past.pop(0)
            outputs.append(torch.stack(past).mean(0))
        return torch.stack(outputs)


class Nested(Scripted):
    def forward(self, x):
        outputs = []
        for t in range(x.size(0)):
            for row in range(x.size(1)):
                outputs.append(self.a(x[t, row]))
                outputs.append(x[t, row])
        return torch.stack(outputs)


class TwoPasses(Scripted):
    def forward(self, x):
        h, seen = torch.zeros(2, 4), []
        for t in range(x.size(0)):
            h = torch.tanh(h + x[t])
            seen.append(h)
        for t in range(len(seen)):
            h = h / 2 + self.a(seen[len(seen) - 1 - t])
        return h


def exported(kind):
    torch.manual_seed(0)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "T"}}, "opset_version": 17}
        torch.onnx.export(
            torch.jit.script(kind()), (torch.ones(5, 2, 4),), file, dynamo=False, **options
        )
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("kind", Scripted.__subclasses__())
def test_one_program_serves_every_length(kind):
    compiled = check(exported(kind), *({"x": normal(n, 2, 4)} for n in (7, 1, 2, 6)))
    assert compiled.report.executor == "graph"


@pytest.mark.parametrize("kind", [Unbound, Backwards, Written, WrittenBatchFirst, Strided])
def test_a_cell_is_one_kernel_in_a_counted_loop(kind):
    program = program_of(exported(kind))
    pipeline.lower(program)
    (loop,) = [node for node in program.graph.walk() if isinstance(node.op, Loop)]
    assert not any(node.op.defines() for node in program.graph.walk())
    assert (loop.op.conditional, loop.op.carried) == (False, 1)
    assert sum(isinstance(node.op, Kernel) for node in loop.bodies[0].nodes) == 1

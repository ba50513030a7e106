"""Small models, and faults to plant in the compiler."""

import dataclasses

import numpy as np
import onnx
import torch
from torch import nn

from roulade.frontend.torch.registry import CONVERTERS


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.run(self, *args)


def plant(monkeypatch, fault):
    """Makes the compiler's `sin` give `fault` of what it should."""
    right = CONVERTERS[torch.ops.aten.sin.default]

    def wrong(*args, **kwargs):
        return fault(right.function(*args, **kwargs))

    changed = dataclasses.replace(right, function=wrong)
    monkeypatch.setitem(CONVERTERS, torch.ops.aten.sin.default, changed)


def onnx_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    for name, x in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
    return model


def layers(seed=0):
    """Its nodes are named `first`, `bend` and `second`."""
    text = "g (float[T, 4] x) => (float[T, 4] y) { a = MatMul(x, u) b = Sin(a) y = MatMul(b, w) }"
    u, w = (np.random.default_rng(k).standard_normal((4, 4), "float32") for k in (9, seed))
    model = onnx_model(text, u=u, w=w)
    for node, name in zip(model.graph.node, ("first", "bend", "second"), strict=True):
        node.name = name
    return model


def plant_in_onnx(monkeypatch):
    """Makes every sine a cosine."""
    from roulade.frontend.onnx.importer import Scope

    convert = Scope._convert_node

    def wrong(self, node, found):
        if node.op_type == "Sin":
            node = onnx.helper.make_node("Cos", node.input, node.output)
            found = self.support.find(node, self.opsets)
        return convert(self, node, found)

    monkeypatch.setattr(Scope, "_convert_node", wrong)

"""Nearest resizing picks the very elements that ONNX Runtime and PyTorch pick."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_models import check, ints, parse
from torch.export import Dim

import roulade

SCALES = 0.3, 0.7, 0.8, 1.02, 1.6, 2.05, 10 / 3, 41.0
TRANSFORMS = (
    *("asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
    *("align_corners", "tf_half_pixel_for_nn"),
)
ROUNDINGS = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"


def numbered(*shape):
    return np.arange(np.prod(shape), dtype="f").reshape(shape)


def model_of(inputs, nodes, opset=19, **initializers):
    outputs = ", ".join(f"float[] y{k}" for k in range(len(nodes)))
    body = "\n".join(f"y{k} = {node}" for k, node in enumerate(nodes))
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **initializers)


def resizes(operands, transforms=TRANSFORMS, roundings=ROUNDINGS):
    return [
        f'Resize <coordinate_transformation_mode = "{t}", nearest_mode = "{r}"> ({given})'
        for t, r, given in itertools.product(transforms, roundings, operands)
    ]


@pytest.mark.parametrize("length", [10, 100])
def test_onnx_scales_and_sizes(length):
    scales = {f"s{k}": np.float32([scale]) for k, scale in enumerate(SCALES)}
    sizes = {f"n{n}": ints(n) for n in (1, 6, 14, 22, 55)}
    nodes = resizes([*(f'x, "", {s}' for s in scales), *(f'x, "", "", {n}' for n in sizes)])
    check(model_of(f"float[{length}] x", nodes, **scales, **sizes), {"x": numbered(length)})


def test_onnx_symbolic_sizes():
    nodes = resizes(['x, "", "", n', 'x, "", s'], TRANSFORMS[:2], ROUNDINGS[::2])
    model = model_of("float[T] x, float[U] like", nodes, s=np.float32([1.1]))
    model.graph.node.insert(0, model_of("", ["Shape(like)"]).graph.node[0])
    model.graph.node[0].output[0] = "n"
    pairs = itertools.product(range(1, 45), range(1, 60, 3))
    check(model, *({"x": numbered(t), "like": numbered(u)} for t, u in pairs))


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_onnx_before_opset_11(operator, opset):
    chosen = [scale for scale in SCALES if scale > 1 or operator == "Resize"]
    pairs = [*itertools.pairwise(chosen), (1.0, 1.02)]
    scales = {f"s{k}": np.float32([1, 1, *pair]) for k, pair in enumerate(pairs)}
    nodes = [f"{operator}(x, {name})" for name in scales]
    model = model_of("float[1, 1, 10, 35] x", nodes, opset, **scales)
    check(model, {"x": numbered(1, 1, 10, 35)})


def same_as_torch(function, example, *others, **options):
    compiled = roulade.compile(function, (example,), check=False, **options)
    for x in example, *others:
        torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_torch_at_fixed_sizes(mode):
    def resize(line):
        square = line[..., None, :] + line[..., None] * 10
        tall, cube = square.repeat(1, 1, 13, 1), square[:, :, None, :2]
        by_pixel = tall.repeat(1, 4, 1, 1).contiguous(memory_format=torch.channels_last)
        tensors = line, line.double(), square, tall, by_pixel, cube
        return [
            *(F.interpolate(x, scale_factor=s, mode=mode) for x in tensors for s in (1.02, 2.05)),
            *(F.interpolate(x, size=n, mode=mode) for x in tensors for n in (7, 47)),
            F.interpolate(line, scale_factor=41.0, mode=mode),
        ]

    same_as_torch(resize, torch.from_numpy(numbered(1, 1, 10)))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_torch_at_symbolic_sizes(mode):
    def resize(x):
        given = {"scale_factor": 2.05}, {"scale_factor": 3.0}, {"size": 47}
        return [F.interpolate(y, mode=mode, **how) for y in (x, x[0]) for how in given]

    calls = (torch.from_numpy(numbered(1, 1, 2, n)) for n in range(2, 90))
    same_as_torch(resize, *calls, dynamic_shapes=({3: Dim("W", min=2)},))

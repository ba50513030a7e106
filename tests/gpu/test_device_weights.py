"""Quantised and smaller weights on a GPU."""

import numpy as np
import pytest
import torch
from devices import need
from graphs import close, compiled, normal

import roulade
from roulade import ops
from roulade.ops.quantized import block_matmul, block_weight, dequantize


def test_bfloat16_is_widened_in_the_kernel_and_int4_is_refused():
    model, x = torch.nn.Linear(128, 130).requires_grad_(False), torch.randn(2, 128)
    model.weight.copy_(model.weight.bfloat16())
    small = roulade.compile(model, (x,), target=need("opencl"), weights="bfloat16")
    torch.testing.assert_close(small(x), model(x))
    with pytest.raises(roulade.UnsupportedError, match="int4"):
        roulade.compile(model, (x,), target="opencl", weights="int4")


def test_quantised_weights_are_widened_while_compiling():
    codes = np.random.default_rng(0).integers(0, 16, (300, 220), "uint8")
    blocks = block_weight(4, 32, codes, np.ones((10, 220)), np.array(8))

    def function(x):
        wide = dequantize(ops.constant(codes), ops.constant(2, "float32"))
        return ops.matmul(x, wide), block_matmul(x, *blocks)

    x = normal(2, 300)
    close(compiled(function, x, target=need("opencl"))(x), (x @ codes * 2, x @ (codes - 8.0)), 1e-3)

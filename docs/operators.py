"""Prints operators.md from the frontends' registries."""

import textwrap

from roulade.frontend import onnx, torch

TEXT = """\
# Operators

`make docs` generates this page. See [limits](limits.md) for what is refused.

## PyTorch

These have converters. So, in effect, does every operator that PyTorch decomposes into them.

{}

## ONNX

These have converters. An operator that ONNX defines by a function of them works too. Up to
opset 9, so do the experimental `Affine`, `ConstantFill`, `Crop`, `DynamicSlice`, `ImageScaler`,
`ParametricSoftplus`, `Scale` and `ScaledTanh`.

{}"""


def page():
    names = (", ".join(f"`{name}`" for name in f.supported_operators()) for f in (torch, onnx))
    return TEXT.format(*(textwrap.fill(text, 100) for text in names))


if __name__ == "__main__":
    print(page())

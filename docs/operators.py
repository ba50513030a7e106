"""Prints operators.md from the frontends' registries."""

import textwrap

from roulade.frontend import onnx, torch
from roulade.frontend.onnx.registry import CONVERTERS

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

{}

These are not of the standard. See [quantisation](quantization.md#what-is-refused) for their limits.

{}"""


def page():
    others = sorted(name for name in CONVERTERS if "::" in name)
    lists = torch.supported_operators(), onnx.supported_operators(), others
    names = (", ".join(f"`{name}`" for name in each) for each in lists)
    return TEXT.format(*(textwrap.fill(text, 100) for text in names))


if __name__ == "__main__":
    print(page())

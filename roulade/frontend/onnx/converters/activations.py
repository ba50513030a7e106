"""The activations that an attribute may name, of a recurrent layer or of a fused operator."""

from collections.abc import Callable
from typing import NamedTuple

from .... import ops
from ....ir import Value


class Named(NamedTuple):
    function: Callable[..., Value]
    defaults: tuple[float, ...] = ()  # Of the parameters after its operand.


_COMMON = {
    "Relu": Named(ops.relu),
    "Tanh": Named(ops.tanh),
    "Sigmoid": Named(ops.sigmoid),
    "Softplus": Named(ops.softplus),
    "Softsign": Named(lambda x: x / (1 + ops.absolute(x))),
    "Elu": Named(ops.elu, (1.0,)),
    "LeakyRelu": Named(ops.leaky_relu, (0.01,)),
    "HardSigmoid": Named(ops.hard_sigmoid, (0.2, 0.5)),
}
OF_LAYERS = _COMMON | {
    "Affine": Named(lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "ThresholdedRelu": Named(lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "ScaledTanh": Named(lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
}
FUSED = _COMMON | {
    "Identity": Named(lambda x: x),
    "HardSwish": Named(lambda x: x * ops.hard_sigmoid(x)),
    "Clip": Named(ops.clamp, (-float("inf"), float("inf"))),
}

"""Activation functions."""

import math

import numpy as np

from ..kernels.language import functions as f
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Map, Tensor
from .arithmetic import scalar_of
from .registry import operator

_erf = Function("erf", "erf_{T}({0})", np.vectorize(math.erf, [float]), double="erf({0})", library="erf", cost=16)
tanh = Function("tanh", "tanh_{T}({0})", np.tanh, double="tanh({0})", library="tanh", cost=16)

operator("Tanh")(lambda x: tanh(x))


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    # Exporters divide by the square root of 2 here. Ahead of erf, a rounding more or less cannot show.
    if isinstance(x, Map) and x.function is f.divide and (divisor := scalar_of(x.operands[1])):
        x = x.operands[0] * (1 / divisor) if x.operands[0].rank == x.rank else x
    return _erf(x)


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return f.maximum(x, 0)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    x = x if min is None else f.maximum(x, min)
    return x if max is None else f.minimum(x, max)


@operator("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + f.exp(-x))


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor | float) -> Tensor:
    return f.where(x < 0, x * slope, x)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * (0.5 + 0.5 * _erf(x * math.sqrt(0.5)))

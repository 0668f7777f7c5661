"""Activation functions."""

import math

import numpy as np

from ..kernels.language import functions as f
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Map, Tensor, scalar_of
from .arithmetic import as_float, expm1, log1p
from .registry import operator

_erf = Function("erf", "erf_{T}({0})", np.vectorize(math.erf, [float]), double="erf({0})", library="erf", cost=16)
tanh = Function("tanh", "tanh_{T}({0})", np.tanh, double="tanh({0})", library="tanh", cost=16)

operator("Tanh")(lambda x: tanh(x))


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    # Exporters divide by the square root of 2 here. Ahead of erf, a rounding more or less cannot show.
    if isinstance(x, Map) and x.function is f.divide and (divisor := scalar_of(x.operands[1])):
        x = x.operands[0] * (1 / divisor) if x.operands[0].rank == x.rank else x
    return _erf(as_float(x)).astype(x.dtype)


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


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return prelu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return f.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return f.where(x < 0, alpha * expm1(x), x)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return f.where(x < 0, alpha * expm1(x / alpha), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1) -> Tensor:
    return x * sigmoid(x if alpha == 1 else alpha * x)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return relu(x) + log1p(f.exp(-f.absolute(x)))


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + f.absolute(x))


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), which takes one exponential. Past 20 it is 1.
    power = f.exp(f.minimum(x, 20))
    n = power * (power + 2)
    return x * (n / (n + 2))


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0, lambd: float = 0.5) -> Tensor:
    y = as_float(x)
    return f.where(y < -lambd, y + bias, f.where(y > lambd, y - bias, 0)).astype(x.dtype)

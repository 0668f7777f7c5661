"""Elementwise arithmetic, comparisons, logic and casts."""

import functools

import numpy as np
import onnx

from ..kernels.language import functions as f
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Constant, Tensor
from .registry import operator

power = Function("power", "pow({0}, {1})", np.power, cost=32)
truncated_modulo = Function(
    "fmod", "fmod({0}, {1})", np.fmod, "{0} - truncated_divide_{T}({0}, {1}) * {1}", library="integers", cost=16
)

UNARY = {"Abs": f.absolute, "Neg": f.negate, "Floor": f.floor, "Sqrt": f.sqrt, "Exp": f.exp, "Log": f.log}
UNARY |= {"Not": f.logical_not, "IsNaN": f.is_nan}
BINARY = {"Add": f.add, "Sub": f.subtract, "Mul": f.multiply, "Div": f.divide, "And": f.logical_and, "Or": f.logical_or}
BINARY |= {"Equal": f.equal, "Less": f.less, "LessOrEqual": f.less_equal}
VARIADIC = {"Sum": f.add, "Max": f.maximum, "Min": f.minimum}


def _register(name: str, function: Function) -> None:
    if name in UNARY:
        operator(name)(lambda x: function(x))
    elif name in BINARY:
        operator(name)(lambda a, b: function(a, b))
    else:
        operator(name)(lambda first, *rest: functools.reduce(function, rest, first))


for _name, _function in (UNARY | BINARY | VARIADIC).items():
    _register(_name, _function)

operator("Greater")(lambda a, b: a > b)
operator("GreaterOrEqual")(lambda a, b: a >= b)
operator("Where")(lambda condition, a, b: f.where(condition, a, b))


def scalar_of(x: Tensor) -> float | None:
    """The value of a constant with one element."""
    return float(x.value.item()) if isinstance(x, Constant) and x.known and x.size == 1 else None


@operator("Pow")
def pow_(x: Tensor, exponent: Tensor) -> Tensor:
    value = scalar_of(exponent) if exponent.rank <= x.rank else None
    if value in (1, 2, 3, 4):
        return functools.reduce(f.multiply, [x] * int(value))
    return power(x, exponent.astype(x.dtype))


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    return x.astype(onnx.helper.tensor_dtype_to_np_dtype(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return x.astype(like.dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return truncated_modulo(a, b) if fmod else f.modulo(a, b)

"""Elementwise arithmetic, comparisons and logic."""

import functools
import math
from typing import Any

import numpy as np

from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Tensor, scalar_of
from ..kernels.language.types import DOUBLE, FLOAT, INT64, is_float
from .registry import choose, operator


def _builtin(name: str, numpy: Any, cost: int = 16) -> Function:
    return Function(name, f"{name}({{0}})", numpy, cost=cost, magnifies=name in ("sin", "tan", "ceil", "rint"))


def _integer_power(base: Any, exponent: Any) -> Any:
    return np.where(exponent < 0, np.where(abs(base) == 1, base ** (exponent & 1), 0), base ** np.maximum(exponent, 0))


sin = _builtin("sin", np.sin)
cos = Function("cos", "cos_{T}({0})", np.cos, library="cos", cost=16, magnifies=True)
expm1, log1p = _builtin("expm1", np.expm1), _builtin("log1p", np.log1p)
ceil, round_even = _builtin("ceil", np.ceil, 1), _builtin("rint", np.rint, 1)
power = Function("power", "pow({0}, {1})", np.power, cost=32)
integer_power = Function("power", "integer_power({0}, {1})", _integer_power, vectors=False, library="power", cost=32)
copy_sign = Function("copy_sign", "copysign({0}, {1})", np.copysign)
truncated_modulo = Function(
    "fmod", "fmod({0}, {1})", np.fmod, "truncated_modulo_{T}({0}, {1})", library="integers", cost=16, magnifies=True
)

UNARY = {"Abs": f.absolute, "Neg": f.negate, "Floor": f.floor, "Sqrt": f.sqrt, "Exp": f.exp}
UNARY |= {"Ceil": ceil, "Round": round_even, "Expm1": expm1, "Log1p": log1p, "Sin": sin, "Cos": cos}
UNARY |= {name.title(): _builtin(name, getattr(np, name)) for name in ("tan", "sinh", "cosh")}
UNARY |= {name.title(): _builtin(name, getattr(np, name)) for name in ("asin", "acos", "atan")}
UNARY |= {name.title(): _builtin(name, getattr(np, name)) for name in ("asinh", "acosh", "atanh")}
UNARY |= {"Not": f.logical_not, "IsNaN": f.is_nan, "BitwiseNot": f.bitwise_not}
BINARY = {"Add": f.add, "Sub": f.subtract, "Mul": f.multiply, "Div": f.divide}
BINARY |= {"And": f.logical_and, "Or": f.logical_or, "Xor": f.bitwise_xor}
BINARY |= {"BitwiseAnd": f.bitwise_and, "BitwiseOr": f.bitwise_or, "BitwiseXor": f.bitwise_xor}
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
operator("Reciprocal")(lambda x: 1 / x)
operator("Mean")(lambda first, *rest: functools.reduce(f.add, rest, first) / (1 + len(rest)))
operator("Sign")(lambda x: f.where(x > 0, x.astype(bool).astype(x.dtype), f.where(x < 0, -1, x)))


def as_float(x: Tensor) -> Tensor:
    """`x` as float32 or float64, for work that its own type is too narrow for."""
    return x.astype(DOUBLE if x.dtype.itemsize >= (8 if is_float(x.dtype) else 4) else FLOAT)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = as_float(x)
    return f.equal(x, math.inf if detect_positive else math.nan) | f.equal(
        x, -math.inf if detect_negative else math.nan
    )


@operator("Pow")
def pow_(x: Tensor, exponent: Tensor) -> Tensor:
    value = scalar_of(exponent) if exponent.rank <= x.rank else None
    if value in (1, 2, 3, 4):
        return functools.reduce(f.multiply, [x] * int(value))
    if is_float(x.dtype):
        return power(x, exponent.astype(x.dtype if x.dtype == exponent.dtype else as_float(x).dtype))
    exact = integer_power(x.astype(INT64), exponent.astype(INT64)).astype(x.dtype)
    if not is_float(exponent.dtype):
        return exact
    # `pow` may fall just short of a whole number, which the cast would then round down.
    rough = power(as_float(x), exponent.astype(as_float(x).dtype)).astype(x.dtype)
    return f.where(f.equal(f.floor(exponent), exponent), exact, rough)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod:
        return truncated_modulo(a, b)
    if not is_float(a.dtype):
        return f.modulo(a, b)
    rest = truncated_modulo(a, b)
    return copy_sign(f.where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest), b)


@operator("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    if x.dtype.kind not in "iu":
        raise Invalid(f"got {x.dtype}, expected integers")
    shift, bits = choose("direction", direction, {"LEFT": f.shift_left, "RIGHT": f.shift_right}), 8 * x.dtype.itemsize
    # OpenCL C takes the count modulo the width, where ONNX shifts everything out.
    return f.where((count >= 0) & (count < bits), shift(x, count), shift(shift(x, bits - 1), 1))

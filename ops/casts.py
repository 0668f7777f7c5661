"""Conversions between element types."""

import numpy as np

from ..kernels.formats import BitCast
from ..kernels.language import functions as f
from ..kernels.language.tensor import Tensor
from ..kernels.language.types import FLOAT, POWER_OF_TWO, DType, float_limits, is_minifloat
from .registry import choose, operator, type_of

_ONE = 1 << 23  # a step of a float32's exponent

# What is added to a float32's bits before its mantissa is dropped, and the least subnormal that goes to 2**-126.
ROUNDINGS = {"up": (_ONE - 1, _ONE // 2 + 1), "nearest": (_ONE // 2, _ONE * 3 // 4), "down": (0, _ONE)}


def _to_power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    nudge, threshold = choose("round_mode", round_mode, ROUNDINGS)
    bits = BitCast(f.absolute(x), np.dtype(np.uint32))
    code = f.where(bits < _ONE, (bits >= threshold).astype(np.uint32), f.shift_right(bits + nudge, 23))
    code = f.minimum(code, 254) if saturate else f.where((bits < _ONE // 2) | (bits > 254 * _ONE), 255, code)
    return BitCast(f.where(f.is_nan(x), 255, code).astype(np.uint8), POWER_OF_TWO)


def convert(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """ONNX's Cast. `saturate` holds for floats of at most 8 bits."""
    if dtype == POWER_OF_TWO and x.dtype != dtype:
        return _to_power_of_two(x.astype(FLOAT), saturate, round_mode)
    if saturate and is_minifloat(dtype):
        largest = float(float_limits(dtype).max)
        x = f.minimum(f.maximum(x.astype(FLOAT), -largest), largest)
    return x.astype(dtype)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, type_of(to), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, bool(saturate), round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return BitCast(x, type_of(to))

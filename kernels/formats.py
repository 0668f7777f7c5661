"""How each element type lies in device memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from .language import functions as f
from .language.errors import Invalid, Unsupported
from .language.expression import Expr, Index
from .language.formula import Fetch
from .language.functions import Function, reinterpretation
from .language.tensor import Map, Tensor
from .language.types import (
    BFLOAT,
    BOOL,
    FLOAT,
    HALF,
    INT32,
    NARROW_INTEGERS,
    POWER_OF_TWO,
    DType,
    is_minifloat,
    minifloat_layout,
    register_type,
)
from .launch import Array

_BYTE, _SHORT = np.dtype(np.uint8), np.dtype(np.uint16)


def _unchanged(x: Expr) -> Expr:
    return x


@dataclass(frozen=True)
class Format:
    """Memory holds `cell`, a type that OpenCL C can load. `decode` and `encode` lead to and from registers."""

    cell: DType
    decode: Callable[[Expr], Expr] = _unchanged
    encode: Callable[[Expr], Expr] = _unchanged


def _float_from(bits: Expr, shift: int) -> Expr:
    return reinterpretation(FLOAT)(f.shift_left(bits.astype(INT32), shift))


def _bits_of(x: Expr, shift: int, cell: DType) -> Expr:
    return f.shift_right(reinterpretation(INT32)(x), shift).astype(cell)


def _power_of_two(code: Expr) -> Expr:
    return f.where(f.equal(code, 255), np.nan, f.where(f.equal(code, 0), 2.0**-127, _float_from(code, 23)))


def _minifloat(dtype: DType) -> Format:
    def function(name: str, numpy: Callable[[Array], Array]) -> Function:
        return Function(name, f"{name}_minifloat{{n}}({{0}}, {minifloat_layout(dtype)})", numpy, library="minifloat")

    decode = function("decode", lambda code: code.astype(_BYTE).view(dtype))
    encode = function("encode", lambda x: x.astype(dtype).view(_BYTE))
    return Format(_BYTE, lambda code: decode(code.astype(FLOAT)), lambda x: encode(x).astype(_BYTE))


@cache
def format_of(dtype: DType) -> Format:
    if dtype == BOOL:
        return Format(_BYTE, lambda x: x.astype(BOOL), lambda x: x.astype(_BYTE))
    if dtype == HALF or register_type(dtype) == dtype:
        return Format(dtype)
    if dtype == BFLOAT:
        return Format(_SHORT, lambda x: _float_from(x, 16), lambda x: _bits_of(x.astype(BFLOAT), 16, _SHORT))
    if dtype == POWER_OF_TWO:
        return Format(_BYTE, _power_of_two, lambda x: _bits_of(x, 23, _BYTE))
    if is_minifloat(dtype):
        return _minifloat(dtype)
    if bits := NARROW_INTEGERS.get(dtype):
        return Format(_BYTE, lambda x: x.astype(dtype), lambda x: f.bitwise_and(x.astype(_BYTE), (1 << bits) - 1))
    raise Unsupported(f"tensors of type {dtype} are not supported")


def _half_bits(name: str, source: DType, target: DType) -> Function:
    code = f"half_{name}({{0}})"
    return Function(
        name, code, lambda x: x.astype(source).view(target), result=target, vectors=False, library="half_bits"
    )


_HALF_AS_BITS = Format(_SHORT, _half_bits("from_bits", _SHORT, HALF), _half_bits("to_bits", HALF, _SHORT))


class BitCast(Map):
    """The operand's bits in memory, read as another type."""

    def __init__(self, x: Tensor, dtype: DType) -> None:
        if x.dtype.itemsize != dtype.itemsize:
            raise Invalid(f"{x.dtype} and {dtype} differ in width")
        super().__init__(reinterpretation(dtype), [x], dtype)

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        (x,) = self.operands
        source, target = (_HALF_AS_BITS if each == HALF else format_of(each) for each in (x.dtype, self.dtype))
        return target.decode(reinterpretation(target.cell)(source.encode(fetch(x, index, guard))))

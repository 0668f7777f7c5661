"""Element types: what each is computed in, and what OpenCL C calls it."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
HALF: DType = np.dtype(np.float16)
FLOAT: DType = np.dtype(np.float32)
DOUBLE: DType = np.dtype(np.float64)

BFLOAT: DType = np.dtype(ml_dtypes.bfloat16)
POWER_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)

# Integers of fewer than 8 bits, by their width. Each has a byte to itself, as in NumPy.
NARROW_INTEGERS = {np.dtype(getattr(ml_dtypes, f"{u}int{bits}")): bits for u in ("", "u") for bits in (2, 4)}

HALF_MAX = 65504.0

_C_NAMES = {
    "bool": "int",
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "int64": "long",
    "uint64": "ulong",
    "float32": "float",
    "float64": "double",
}
_C_TYPES = {np.dtype(name): c_name for name, c_name in _C_NAMES.items()}
_FLOATS = {np.dtype(getattr(ml_dtypes, name)) for name in ml_dtypes.__all__ if "float" in name} | {HALF, FLOAT, DOUBLE}


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_minifloat(dtype: DType) -> bool:
    """Whether it has a sign, an exponent and a mantissa within one byte."""
    return is_float(dtype) and dtype.itemsize == 1 and dtype != POWER_OF_TWO


def float_limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def minifloat_layout(dtype: DType) -> str:
    """The arguments that describe a type to library/minifloat.cl."""
    limits = float_limits(dtype)
    codes = np.array([limits.max, np.inf, np.nan], np.float32).astype(dtype).view(np.uint8)
    return ", ".join(map(str, (limits.nmant, limits.minexp, 1 << limits.bits - 1, *codes)))


def register_type(dtype: DType) -> DType:
    """What kernels hold a value in. Narrow floats widen to float32, and narrow integers to a byte."""
    if dtype in _C_TYPES:
        return dtype
    return FLOAT if is_float(dtype) else np.dtype(np.uint8 if dtype.name.startswith("u") else np.int8)


def c_type(dtype: DType, width: int = 1) -> str:
    """The C type of `width` values in registers. A bool is an int: 1 alone, and -1 in a vector."""
    return _C_TYPES[register_type(dtype)] + suffix(width)


def suffix(width: int) -> str:
    return "" if width == 1 else str(width)

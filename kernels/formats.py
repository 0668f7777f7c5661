"""How each element type lies in device memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .language.errors import Unsupported
from .language.expression import Expr
from .language.types import BOOL, HALF, DType, register_type


def _unchanged(x: Expr) -> Expr:
    return x


@dataclass(frozen=True)
class Format:
    """Memory holds `cell`, a type that OpenCL C can load. `decode` and `encode` lead to and from registers."""

    cell: DType
    decode: Callable[[Expr], Expr] = _unchanged
    encode: Callable[[Expr], Expr] = _unchanged


_BYTE = np.dtype(np.uint8)
_FORMATS = {BOOL: Format(_BYTE, lambda x: x.astype(BOOL), lambda x: x.astype(_BYTE))}


def format_of(dtype: DType) -> Format:
    if dtype in _FORMATS:
        return _FORMATS[dtype]
    if dtype == HALF or register_type(dtype) == dtype:
        return Format(dtype)
    raise Unsupported(f"tensors of type {dtype} are not supported")

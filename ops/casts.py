"""Conversions between element types."""

from ..kernels.language.tensor import Tensor
from .registry import operator, type_of


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    return x.astype(type_of(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return x.astype(like.dtype)

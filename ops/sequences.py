"""Sequences and optionals. While tracing, a sequence is a tuple of tensors, and an empty optional is None."""

from typing import Any

import numpy as np

from ..kernels.language import views
from ..kernels.language.errors import Invalid
from ..kernels.language.tensor import Tensor, tensor
from .registry import axis_of, ints, operator, sizes

Tensors = tuple[Tensor, ...]


def _position(position: Tensor, length: int, last: int) -> int:
    (at,) = ints(position)
    if not -length <= at <= last:
        raise Invalid(f"position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at


@operator("Identity", "Optional")
def identity(x: Any = None, *, type: object = None) -> list[Any]:
    return [x]


@operator("OptionalHasElement")
def has_element(x: Any = None) -> Tensor:
    return tensor(x is not None)


@operator("OptionalGetElement")
def get_element(x: Any = None) -> list[Any]:
    if x is None:
        raise Invalid("the optional is empty")
    return [x]


@operator("SequenceEmpty", "SequenceConstruct")
def construct(*tensors: Tensor, dtype: int = 0) -> list[Any]:
    return [tensors]


@operator("SequenceLength")
def length(tensors: Tensors) -> Tensor:
    return tensor(len(tensors), np.int64)


@operator("SequenceAt", host=["position"])
def at(tensors: Tensors, position: Tensor) -> Tensor:
    return tensors[_position(position, len(tensors), len(tensors) - 1)]


@operator("SequenceInsert", host=["position"])
def insert(tensors: Tensors, x: Tensor, position: Tensor | None = None) -> list[Any]:
    at = len(tensors) if position is None else _position(position, len(tensors), len(tensors))
    return [(*tensors[:at], x, *tensors[at:])]


@operator("SequenceErase", host=["position"])
def erase(tensors: Tensors, position: Tensor | None = None) -> list[Any]:
    at = _position(tensor(-1) if position is None else position, len(tensors), len(tensors) - 1)
    return [tensors[:at] + tensors[at + 1 :]]


@operator("SplitToSequence", host=["split"])
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    total = x.shape[axis := axis_of(axis, x.rank)]
    lengths = [1] if split is None else sizes(split)
    if split is None or split.rank == 0:
        if lengths[0] < 1:
            raise Invalid(f"cannot split into parts of {lengths[0]}")
        whole, rest = int(total // lengths[0]), total % lengths[0]
        lengths = lengths * whole + ([rest] if rest else [])
    parts = views.split(x, axis, lengths)
    if split is None and not keepdims:
        parts = [views.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return [tuple(parts)]


@operator("ConcatFromSequence")
def concat_from_sequence(tensors: Tensors, *, axis: int, new_axis: int = 0) -> Tensor:
    if not tensors:
        raise Invalid("the sequence is empty")
    axis = axis_of(axis, tensors[0].rank + new_axis)
    parts = [views.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) if new_axis else x for x in tensors]
    return views.concatenate(parts, axis)

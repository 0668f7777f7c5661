"""Constants, shapes, and operators that only rearrange elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..kernels.language import views
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.sizes import ceil_div, same
from ..kernels.language.tensor import Tensor, tensor
from ..kernels.launch import Array
from .registry import Numbers, axes_of, axis_of, ints, operator, sizes

CONSTANT_TYPES = {"value": None, "value_float": np.float32, "value_floats": np.float32}
CONSTANT_TYPES |= {"value_int": np.int64, "value_ints": np.int64}  # type: ignore[dict-item]


@operator("Constant")
def constant(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    if name not in CONSTANT_TYPES or np.asarray(value).dtype.kind in "OSU":
        raise Unsupported("only numeric constants are supported")
    return tensor(value, CONSTANT_TYPES[name])


@operator("ConstantOfShape", host=["shape"])
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    return views.broadcast(tensor(np.float32(0) if value is None else value.reshape(())), sizes(shape))


@operator("Shape", shape_only=True)
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return tensor(x.shape[start:end], np.int64)


@operator("Size", shape_only=True)
def size(x: Tensor) -> Tensor:
    return tensor(x.size, np.int64)


@operator("Reshape", host=["shape"])
def reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    wanted = [x.shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(sizes(shape))]
    if -1 in wanted:
        axis = wanted.index(-1)
        others = math.prod(wanted[:axis] + wanted[axis + 1 :])
        if others <= 0 or x.size % others != 0:
            raise Invalid(f"cannot reshape {x.shape} to {tuple(wanted)}")
        wanted[axis] = x.size // others
    return views.reshape(x, wanted)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return views.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", host=["axes"])
def squeeze(x: Tensor, axes: Numbers | None = None) -> Tensor:
    dropped = [axis for axis, size in enumerate(x.shape) if size == 1] if axes is None else axes_of(axes, x.rank)
    return views.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze", host=["axes"])
def unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    rank, old = x.rank + len(ints(axes)), iter(x.shape)
    added = axes_of(axes, rank)
    if len(set(added)) < len(added):
        raise Invalid(f"the axes {added} repeat")
    return views.reshape(x, [1 if axis in added else next(old) for axis in range(rank)])


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return views.permute(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand", host=["shape"])
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return views.broadcast(x, sizes(shape))


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return views.concatenate(parts, axis_of(axis, parts[0].rank))


@operator("Split", host=["split"])
def split(
    x: Tensor, split: Numbers | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Tensor]:
    length = x.shape[axis := axis_of(axis, x.rank)]
    each = ceil_div(length, outputs)
    lengths = [max(0, min(each, length - at * each)) for at in range(outputs)] if split is None else sizes(split)
    return views.split(x, axis, lengths)


@operator("Slice", host=["starts", "ends", "axes", "steps"])
def slice_(
    x: Tensor, starts: Numbers, ends: Numbers, axes: Numbers | None = None, steps: Numbers | None = None
) -> Tensor:
    begins, stops = sizes(starts), sizes(ends)
    chosen = range(len(begins)) if axes is None else axes_of(axes, x.rank)
    shape, firsts, strides = list(x.shape), [0] * x.rank, [1] * x.rank
    for axis, start, stop, step in zip(
        chosen, begins, stops, [1] * len(begins) if steps is None else ints(steps), strict=True
    ):
        if step == 0:
            raise Invalid("a step is 0")
        length = x.shape[axis]
        start, stop = (each + length if each < 0 else each for each in (start, stop))
        if step > 0:
            start, stop = min(max(start, 0), length), min(max(stop, 0), length)
        else:
            start, stop = min(max(start, 0), length - 1), min(max(stop, -1), length - 1)
        shape[axis] = max(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
        firsts[axis], strides[axis] = start, 1 if same(shape[axis], 1) else step
    return views.strided(x, shape, firsts, strides)

"""Operators that read elements at indices."""

import math

from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index, checked
from ..kernels.language.functions import equal, where
from ..kernels.language.tensor import Constant, Tensor, compute, current_label
from ..kernels.language.types import INT32, INT64
from ..kernels.language.views import full, iota, narrow, replace, reshape
from .registry import axis_of, choose, operator


def position(index: Expr, size: int) -> Expr:
    """An index from data, which counts from the end if it is negative."""
    limit = f"{size} entries" if isinstance(size, int) else "the axis"
    return checked(
        index + where(index < 0, size, 0).astype(index.dtype),  # a branch would read the index again
        size,
        f'node "{current_label.get()}": an index is out of range for {limit}',
    )


def check_not_empty(size: int, indices: Tensor) -> None:
    """No kernel reads an empty tensor, so none would notice."""
    if size == 0 and indices.size != 0:
        raise Invalid("an index is out of range for an empty axis")


def check_elements_fit(x: Tensor, indices: Tensor, axis: int) -> None:
    sizes = zip(replace(indices.shape, axis, 0), x.shape, strict=False)
    if indices.rank != x.rank or any(own > size for own, size in sizes):
        raise Invalid(f"indices of shape {indices.shape} do not fit data of shape {x.shape} along axis {axis}")


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    end, length = axis + indices.rank, x.shape[axis]
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    check_not_empty(length, indices)
    if isinstance(indices, Constant) and indices.size == 1 and -length <= (only := indices.sizes()[0]) < length:
        return reshape(narrow(x, axis, only + length if only < 0 else only, 1), shape)

    def body(index: Index) -> Expr:
        return x[*index[:axis], position(indices[index[axis:end]], length), *index[end:]]

    return compute(shape, body, x.dtype)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    check_elements_fit(x, indices, axis)
    check_not_empty(x.shape[axis], indices)
    return compute(indices.shape, lambda at: x[replace(at, axis, position(indices[at], x.shape[axis]))], x.dtype)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end, chosen = indices.rank - 1, x.shape[batch_dims : batch_dims + int(indices.shape[-1])]
    if len(chosen) != indices.shape[-1] or batch_dims > end or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise Invalid(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    check_not_empty(math.prod(chosen), indices)

    def body(at: Index) -> Expr:
        found = [position(indices[*at[:end], number], size) for number, size in enumerate(chosen)]
        return x[*at[:batch_dims], *found, *at[end:]]

    return compute((*indices.shape[:-1], *x.shape[batch_dims + len(chosen) :]), body, x.dtype)


@operator("OneHot", host=["depth"])
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis, (count,) = axis_of(axis, indices.rank + 1), depth.astype(INT64).sizes()
    wanted = reshape(indices.astype(INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    hot = equal(where(wanted < 0, wanted + count, wanted), iota(count, axis, wanted.rank).astype(INT64))
    off, on = (narrow(reshape(values, [2]), 0, each, 1) for each in (0, 1))
    return where(hot, on, off)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if lengths.shape != (x.shape[batch_axis],):
        raise Invalid(f"got lengths of shape {lengths.shape}, expected ({x.shape[batch_axis]},)")
    message = f'node "{current_label.get()}": a length is negative or longer than the sequence'

    def body(at: Index) -> Expr:
        length, time = checked(lengths[at[batch_axis]], x.shape[time_axis] + 1, message), at[time_axis]
        return x[replace(at, time_axis, where(time < length, length - 1 - time, time))]

    return compute(x.shape, body, x.dtype)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis, wraps = axis_of(axis, cache.rank), choose("mode", mode, {"linear": False, "circular": True})
    room, length = cache.shape[axis], update.shape[axis]
    firsts = full(cache.shape[:1], 0, INT64) if starts is None else starts
    if replace(update.shape, axis, room) != cache.shape or length > room or firsts.shape != cache.shape[:1]:
        raise Invalid(f"an update of shape {update.shape} at {firsts.shape} does not fit a cache of {cache.shape}")
    message = f'node "{current_label.get()}": the update does not fit in the cache at its write index'

    def body(at: Index) -> Expr:
        first = (firsts[at[0]] % room).astype(INT32) if wraps else checked(firsts[at[0]], room - length + 1, message)
        step = where(at[axis] < first, at[axis] - first + room, at[axis] - first)
        return where(step < length, update[replace(at, axis, step)], cache[at])

    return compute(cache.shape, body, cache.dtype)

"""Operators in which the order of elements matters: running totals, TopK and scatters."""

import math
from functools import partial

from ..kernels.language import functions as f
from ..kernels.language import views
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index, flatten
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Tensor, compute
from ..kernels.language.types import INT32, INT64, is_float
from ..kernels.ordered.scan import scan
from ..kernels.ordered.scatter import scatter
from ..kernels.ordered.sort import argsort
from .arithmetic import as_float
from .indexing import check_elements_fit, check_not_empty, position
from .registry import axes_of, axis_of, choose, operator


def _running(combine: Function, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return scan(combine, x, axes_of(axis, x.rank)[0], bool(exclusive), bool(reverse))


operator("CumSum", host=["axis"])(partial(_running, f.add))
operator("CumProd", host=["axis"])(partial(_running, f.multiply))


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return scan(f.log_add_exp, x, axis_of(axis, x.rank))


@operator("TopK", host=["k"])
def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    axis, (count,) = axis_of(axis, x.rank), k.sizes() if isinstance(k, Tensor) else [k]
    if not 0 <= count <= x.shape[axis]:
        raise Invalid(f"got k = {count}, expected at most the {x.shape[axis]} elements along axis {axis}")
    found = argsort(x, axis, count, descending=bool(largest))
    return [compute(found.shape, lambda at: x[views.replace(at, axis, found[at])], x.dtype), found.astype(INT64)]


COMBINATIONS = {"none": None, "add": f.add, "mul": f.multiply, "max": f.maximum, "min": f.minimum, "mean": f.add}


def _scatter(data: Tensor, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    combine = choose("reduction", reduction, COMBINATIONS)
    if reduction != "mean":
        return scatter(data, places, updates, combine)
    wide = as_float(data).dtype if is_float(data.dtype) else data.dtype if data.dtype.itemsize == 8 else INT64
    totals = scatter(data.astype(wide), places, updates.astype(wide), combine)
    counts = scatter(views.full(data.shape, 1, INT32), places, views.full(updates.shape, 1, INT32), combine).astype(
        wide
    )
    return (totals / counts if is_float(wide) else totals // counts).astype(data.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    axis = axis_of(axis, x.rank)
    check_elements_fit(x, indices, axis)
    check_not_empty(x.shape[axis], indices)
    if updates.shape != indices.shape:
        raise Invalid(f"got updates of shape {updates.shape}, expected that of the indices, {indices.shape}")

    def lines(y: Tensor, fill: int = 0) -> Tensor:
        y = views.pad(y, views.replace(x.shape, axis, y.shape[axis]), fill=fill)
        return views.reshape(y, (math.prod(x.shape[:axis]), y.shape[axis], math.prod(x.shape[axis + 1 :])))

    # Exporters stretch a list of rows to the updates' shape. It is checked and stored before that.
    own = indices.operands[0] if isinstance(indices, views.Broadcast) else indices
    places = views.broadcast(compute(own.shape, lambda at: position(own[at], x.shape[axis])), indices.shape)
    return views.reshape(_scatter(lines(x), lines(places, -1), lines(updates), reduction), x.shape)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth, count = int(indices.shape[-1]), math.prod(indices.shape[:-1])
    chosen, rest = x.shape[:depth], x.shape[depth:]
    if depth > x.rank or updates.shape != indices.shape[:-1] + rest:
        raise Invalid(f"indices of shape {indices.shape} and updates of {updates.shape} do not fit data of {x.shape}")
    check_not_empty(math.prod(chosen), indices)
    tuples, shape = views.reshape(indices, (count, depth)), (1, count, math.prod(rest))

    def place(at: Index) -> Expr:
        return flatten([position(tuples[at[1], number], size) for number, size in enumerate(chosen)], chosen)

    data, places = views.reshape(x, (1, math.prod(chosen), shape[2])), compute((1, count, 1), place)
    return views.reshape(
        _scatter(data, views.broadcast(places, shape), views.reshape(updates, shape), reduction), x.shape
    )

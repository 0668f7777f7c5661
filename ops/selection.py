"""Operators whose results are as long as the data decides.

Each has two parts. The first returns a count and a tuple of tensors. The count is downloaded, and the second part,
registered in the domain `COUNTED`, makes the outputs from both.
"""

import math
from typing import Any

from ..kernels.language import functions as f
from ..kernels.language import views
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index, unflatten
from ..kernels.language.tensor import Tensor, compute, tensor
from ..kernels.language.types import BOOL, INT32, INT64, is_float
from ..kernels.ordered.scan import scan
from ..kernels.ordered.scatter import scatter
from ..kernels.ordered.sort import argsort
from ..kernels.ordered.suppress import Suppress
from ..kernels.reduce import total
from .indexing import gather
from .registry import COUNTED, axis_of, operator

State = tuple[Tensor, ...]


def _flat(x: Tensor) -> Tensor:
    return views.reshape(x, (x.size,))


def _placed(values: Tensor, places: Tensor) -> Tensor:
    """Rows of int32, with each of `values` moved to its place. A negative place drops it."""
    shape = (math.prod(places.shape[:-1]), places.shape[-1], 1)
    updates = views.reshape(views.broadcast(values, places.shape), shape)
    return views.reshape(scatter(views.full(shape, 0, INT32), views.reshape(places, shape), updates), places.shape)


def _taken(x: Tensor, order: Tensor) -> Tensor:
    """Each row of `x` at the positions in that row of `order`, which are in range."""
    return compute(order.shape, lambda index: x[*index[:-1], order[index]], x.dtype)


def _selected(mask: Tensor) -> tuple[Tensor, Tensor]:
    """How many elements are true, and a list that starts with their flat positions."""
    mask = _flat(mask)
    places = f.where(mask, scan(f.add, mask.astype(INT32), 0) - 1, -1)
    return total(mask.astype(INT32), [0], keep=False), _placed(views.iota(mask.size), places)


def _first(count: Tensor, x: Tensor) -> Tensor:
    return views.narrow(x, 0, 0, count.sizes()[0])


@operator("NonZero")
def count_nonzero(x: Tensor) -> list[Any]:
    count, positions = _selected(x.astype(BOOL))
    return [count, (positions, tensor(x.shape, INT64))]


@operator("NonZero", domain=COUNTED, host=["count"])
def nonzero(count: Tensor, state: State) -> Tensor:
    positions, shape = _first(count, state[0]), state[1].sizes()

    def coordinate(index: Index) -> Expr:
        result = index[0]
        for axis, at in enumerate(unflatten(positions[index[1]], shape)):
            result = f.where(f.equal(index[0], axis), at, result)
        return result.astype(INT64)

    return compute((len(shape), positions.size), coordinate)


@operator("Compress")
def count_compressed(x: Tensor, condition: Tensor, *, axis: int | None = None) -> list[Any]:
    count, positions = _selected(condition)
    return [count, (positions, x)]


@operator("Compress", domain=COUNTED, host=["count"])
def compress(count: Tensor, state: State, *, axis: int | None = None) -> Tensor:
    positions, x = state
    return gather(_flat(x) if axis is None else x, _first(count, positions), axis=axis or 0)


def _groups(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: the order that sorts it, where in that order a new value starts, and each key's rank."""
    order = argsort(keys, 1)
    now = _taken(keys, order)
    before = views.pad(now, now.shape, (0, 1))
    repeats = (
        f.equal(now, before) | (f.is_nan(now) & f.is_nan(before)) if is_float(keys.dtype) else f.equal(now, before)
    )
    starts = ~repeats | f.equal(views.iota(keys.shape[1]), 0)
    return order, starts, _placed(scan(f.add, starts.astype(INT32), 1) - 1, order)


@operator("Unique")
def count_unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Any]:
    x, axis = (_flat(x), 0) if axis is None else (x, axis_of(axis, x.rank))
    keys, length = views.move_axis(x, axis, -1), x.shape[axis]
    keys = views.reshape(keys, (math.prod(keys.shape[:-1]), length))
    keys = views.pad(keys.astype(INT32) if x.dtype == BOOL else keys, (max(1, keys.shape[0]), length))
    # Slices compare element by element. Two neighbouring ranks make one key, which halves the elements each round.
    while keys.shape[0] > 1:
        shape = ((keys.shape[0] + 1) // 2, length)
        ranks = views.pad(_groups(keys)[2], (2 * shape[0], length)).astype(INT64)
        major, minor = (views.strided(ranks, shape, (start, 0), (2, 1)) for start in (0, 1))
        keys = major * length + minor
    order, starts, ranks = map(_flat, _groups(keys))
    count, positions = _selected(starts)
    return [count, (x, order, positions, ranks)]


@operator("Unique", domain=COUNTED, host=["count"])
def unique(count: Tensor, state: State, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, order, positions, inverse = state
    starts = _first(count, positions)
    firsts = _taken(order, starts)
    counts = compute(starts.shape, lambda i: f.where(i[0] + 1 < starts.size, starts[i[0] + 1], order.size) - starts[i])
    if not sorted:
        seen = argsort(firsts, 0)
        firsts, counts = _taken(firsts, seen), _taken(counts, seen)
        inverse = _taken(_placed(views.iota(seen.size), seen), inverse)
    return [gather(x, firsts, axis=axis or 0), *(each.astype(INT64) for each in (firsts, inverse, counts))]


@operator("NonMaxSuppression")
def count_unsuppressed(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> list[Any]:
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise Invalid(f"got boxes of shape {boxes.shape} and scores of shape {scores.shape}")
    most, overlap = (views.reshape(tensor(0) if each is None else each, ()) for each in (most, overlap))
    eligible = views.full(scores.shape, True, BOOL) if least is None else scores > views.reshape(least, ())
    order = argsort(f.where(eligible, scores, -math.inf), 2, descending=True)
    a, b = views.narrow(boxes, 2, 0, 2), views.narrow(boxes, 2, 2, 2)
    corners = views.concatenate([a - b / 2, a + b / 2] if center_point_box else [f.minimum(a, b), f.maximum(a, b)], 2)
    ranked = compute((4, *scores.shape), lambda index: corners[index[1], order[index[1:]], index[0]])
    kept = Suppress(ranked, _taken(eligible, order), most.astype(INT64), overlap.astype(ranked.dtype))
    count, positions = _selected(kept.astype(BOOL))
    return [count, (positions, order)]


@operator("NonMaxSuppression", domain=COUNTED, host=["count"])
def unsuppressed(count: Tensor, state: State, *, center_point_box: int = 0) -> Tensor:
    positions, order = _first(count, state[0]), state[1]

    def entry(index: Index) -> Expr:
        image, kind, _ = at = unflatten(positions[index[0]], order.shape)
        return f.where(index[1] < 1, image, f.where(index[1] < 2, kind, order[at])).astype(INT64)

    return compute((positions.size, 3), entry)

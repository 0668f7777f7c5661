"""Operators that work from each element's position: ranges, triangles, padding and tiling."""

from collections.abc import Callable, Sequence

from ..kernels.language import functions as f
from ..kernels.language import views
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index
from ..kernels.language.sizes import ceil_div, same, varies
from ..kernels.language.tensor import Constant, Tensor, settle
from ..kernels.language.types import BOOL, DOUBLE, INT64, is_float, register_type
from .arithmetic import ceil
from .registry import Numbers, axes_of, choose, operator, sizes, type_of


@operator("Range", host=["start", "limit", "delta"])
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype, wide = start.dtype, register_type(start.dtype)
    start, limit, delta = (views.reshape(each, ()).astype(wide) for each in (start, limit, delta))
    if delta.array() == 0:
        raise Invalid("the step is 0")
    if is_float(dtype):
        (count,) = ceil((limit.astype(DOUBLE) - start.astype(DOUBLE)) / delta.astype(DOUBLE)).astype(INT64).sizes()
    else:
        (first,), (last,), (step,) = start.sizes(), limit.sizes(), delta.sizes()
        count = ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step)
    return (start + views.iota(max(count, 0)).astype(wide) * delta).astype(dtype)


def _diagonals(rows: int, columns: int) -> Tensor:
    """Each element's distance above the main diagonal."""
    return views.iota(columns, 1, 2) - views.iota(rows, 0, 2)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    distance = _diagonals(*x.shape[-2:])
    limit = 0 if k is None else f.minimum(f.maximum(k, -(2**30)), 2**30).astype(distance.dtype)
    return f.where(distance >= limit if upper else distance <= limit, x, 0)


@operator("EyeLike", shape_only=True)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    return f.equal(_diagonals(*x.shape).astype(INT64), k).astype(x.dtype if dtype is None else type_of(dtype))


def _reflect(at: Expr, size: int) -> Expr:
    last = size - 1
    once = at.bounds is not None and not varies(size, *at.bounds) and -last <= at.bounds[0] and at.bounds[1] <= 2 * last
    return at * 0 if size == 1 else last - f.absolute((f.absolute(at) if once else at % (2 * last)) - last)


# Where a position outside [0, size) reads from.
BORDERS: dict[str, Callable[[Expr, int], Expr]] = {
    "edge": lambda at, size: f.minimum(f.maximum(at, 0), size - 1),
    "reflect": _reflect,
    "wrap": lambda at, size: at % size,
}


def _extended(x: Tensor, shape: Sequence[int], before: Sequence[int], mode: str) -> Tensor:
    border, old = choose("mode", mode, BORDERS), x.shape
    if any(own == 0 and size != 0 for own, size in zip(old, shape, strict=True)):
        raise Invalid(f"cannot extend the empty shape {old} to {tuple(shape)}")

    def source(at: Expr, size: int) -> Expr:
        """Written so that the inside is read in whole vectors, as a remainder already is."""
        return border(at, size) if mode == "wrap" else f.where((at >= 0) & (at < size), at, border(at, size))

    def locate(index: Index) -> list[Expr]:
        axes = zip(index, before, old, shape, strict=True)
        return [at if same(own, size) else source(at - gap, own) for at, gap, own, size in axes]

    return settle(views.View(x, shape, locate))


@operator("Pad", host=["pads", "axes"])
def pad(
    x: Tensor, pads: Numbers, value: Tensor | float | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    chosen, widths = range(x.rank) if axes is None else axes_of(axes, x.rank), sizes(pads)
    if len(widths) != 2 * len(chosen):
        raise Invalid(f"got {len(widths)} pads, expected {2 * len(chosen)}")
    shape, before = list(x.shape), [0] * x.rank
    for axis, head, tail in zip(chosen, widths, widths[len(chosen) :], strict=False):
        shape[axis], before[axis] = shape[axis] + head + tail, max(head, 0)
        if mode == "constant":
            before[axis] = head
        elif head < 0 or tail < 0:  # what is cut off is not reflected or wrapped
            x = views.narrow(x, axis, max(-head, 0), x.shape[axis] + min(head, 0) + min(tail, 0))
    if mode != "constant":
        return _extended(x, shape, before, mode)
    if isinstance(value, Constant) and value.known:
        value = value.value.item() if value.size else 0
    if not isinstance(value, Tensor):
        return views.pad(x, shape, before, value or 0)
    inside = views.pad(views.full(x.shape, True, BOOL), shape, before)
    return f.where(inside, views.pad(x, shape, before), views.reshape(value, ()))


@operator("Tile", host=["repeats"])
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes(repeats)
    if len(counts) != x.rank:
        raise Invalid(f"got {len(counts)} repeats, expected {x.rank}")
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    return _extended(x, shape, [0] * x.rank, "wrap")


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, depth, height, width), side = x.shape, blocksize
    channels, channel_first = depth // side**2, choose("mode", mode, {"DCR": False, "CRD": True})
    x = views.reshape(x, (batch, *((channels, side, side) if channel_first else (side, side, channels)), height, width))
    x = views.permute(x, (0, 1, 4, 2, 5, 3) if channel_first else (0, 3, 4, 1, 5, 2))
    return views.reshape(x, (batch, channels, height * side, width * side))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    x = views.reshape(x, (batch, channels, height // side, side, width // side, side))
    x = views.permute(x, choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}))
    return views.reshape(x, (batch, channels * side**2, height // side, width // side))

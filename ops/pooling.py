"""Pooling."""

import math
from collections.abc import Sequence

from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index, all_of, checked, constant, flatten, within
from ..kernels.language.functions import Function
from ..kernels.language.tensor import MAX_ELEMENTS, Tensor, compute, current_label
from ..kernels.language.types import INT64, register_type
from ..kernels.language.views import full, move_axis, reshape
from ..kernels.ordered.scatter import scatter
from ..kernels.reduce import identity, mean, reduce, total
from ..kernels.windows import Windows, patches
from .convolution import Ints, geometry, slide
from .normalization import lp_norm
from .registry import operator, sizes


def pool(combine: Function, x: Tensor, windows: Windows) -> Tensor:
    return _over_taps(combine, patches(move_axis(x, 1, -1), windows, identity(combine, x.dtype)))


def _over_taps(combine: Function, view: Tensor) -> Tensor:
    return move_axis(reduce(combine, view, range(view.rank // 2, view.rank - 1), keep=False, window=True), -1, 1)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int,
) -> list[Tensor]:
    windows = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)[0]
    y = pool(f.maximum, x, windows)
    return [y, _positions(x, y, windows, bool(storage_order))] if outputs > 1 else [y]


def _positions(x: Tensor, largest: Tensor, windows: Windows, column_major: bool) -> Tensor:
    """Where in `x`, flattened, the first of each window's largest elements lies."""
    spatial, rank = x.shape[2:], x.rank - 2

    def candidate(index: Index) -> Expr:
        plane, window = (index[0], index[-1]), index[1 : 1 + rank]
        at = windows.positions(window, index[1 + rank : -1])
        value = x[*plane, *at]
        wins = f.equal(value, largest[*plane, *window]) | ~f.equal(value, value)
        position = f.where(wins, flatten((*plane, *at), x.shape), MAX_ELEMENTS)
        return f.where(all_of(map(within, at, spatial)), position, MAX_ELEMENTS)

    shape = (x.shape[0], *windows.count, *windows.kernel, x.shape[1])
    found = _over_taps(f.minimum, compute(shape, candidate, order=tuple(range(len(shape))))).astype(INT64)
    if not column_major:
        return found
    area = math.prod(spatial)
    moved = (found // math.prod(spatial[a + 1 :]) % size * math.prod(spatial[:a]) for a, size in enumerate(spatial))
    return sum(moved, found // area * area)


@operator("MaxUnpool", host=["output_shape"])
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    rank = x.rank - 2
    strides, _, pads = geometry(rank, kernel_shape, strides, None, pads)
    axes = zip(x.shape[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True)
    spatial = [(count - 1) * stride + size - before - after for count, stride, size, before, after in axes]
    shape = [*x.shape[:2], *spatial] if output_shape is None else sizes(output_shape)
    if indices.shape != x.shape or len(shape) != x.rank:
        raise Invalid(f"values {x.shape} and indices {indices.shape} cannot fill a result of shape {tuple(shape)}")
    flat, room = reshape(indices, (1, x.size, 1)), math.prod(shape)
    message = f'node "{current_label.get()}": an index is out of range for the result'
    places = compute(flat.shape, lambda index: checked(flat[index], room, message))
    return reshape(scatter(full((1, room, 1), 0, x.dtype), places, reshape(x, flat.shape)), shape)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows, afters = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = pool(f.add, x, windows)
    # The specification is silent on what `ceil_mode` adds. PyTorch and ONNX Runtime never count it. ONNX's
    # own example of dilated windows with no declared pads does, so that form follows the example.
    counts_overhang = count_include_pad and pads is None and max(windows.dilations) > 1
    if counts_overhang or (not ceil_mode and (count_include_pad or not any([*windows.before, *afters]))):
        return sums / math.prod(kernel_shape)

    def count(index: Index) -> Expr:
        """The taps that fall on the input, or on its declared padding."""
        taps = constant(1)
        for axis, size in enumerate(x.shape[2:]):
            low, high = (-windows.before[axis], size + afters[axis]) if count_include_pad else (0, size)
            start, step = index[axis] * windows.strides[axis] - windows.before[axis], windows.dilations[axis]
            first, end = ((limit - start + step - 1) // step for limit in (low, high))
            taps *= f.minimum(end, kernel_shape[axis]) - f.maximum(first, 0)
        return f.maximum(taps, 1).astype(register_type(x.dtype))

    return sums / compute(windows.count, count)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)[0]
    return lp_norm(x, p, lambda powers: pool(f.add, powers, windows)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce(f.maximum, x, range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return lp_norm(x, p, lambda powers: total(powers, range(2, x.rank))).astype(x.dtype)

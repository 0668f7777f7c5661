"""Operators that read an image at coordinates that come from data.

They work channels-last, so that a point's coordinates and weights serve a whole vector of channels.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..kernels.contraction.convolution import Convolution
from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index, all_of, checked, constant, unflatten, within
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Copy, Tensor, compute, current_label
from ..kernels.language.types import INT32, is_float, register_type
from ..kernels.language.views import full, move_axis, reshape
from ..kernels.ragged import Ragged
from ..kernels.windows import Windows
from .arithmetic import as_float, ceil, round_even
from .convolution import Ints, per_channel, slide
from .registry import operator, sizes
from .resize import clamp, cubic

MAX_SAMPLES = 4096  # along each side of a region's bin

# A weight of zero gives zero, even for an infinite pixel.
_weighed = Function("weighed", "{1} == ({T})0 ? ({T})0 : {0} * {1}", lambda x, weight: np.where(weight, x * weight, 0))

Tap = tuple[Expr, Expr]  # a pixel along one axis, and its weight


def _channels_last(x: Tensor) -> Tensor:
    x = move_axis(x, 1, -1)
    return x if x.order == tuple(range(x.rank)) else Copy(x)


def _whole(x: Expr) -> Expr:
    """A whole number as an int. Any that is too large, or NaN, lands far outside every image."""
    return f.where(f.absolute(x) < 2**30, x, -(2**30)).astype(INT32)


def _taps(at: Expr, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(_whole(round_even(at)), constant(1, at.dtype))]
    left, part = _whole(f.floor(at)), at - f.floor(at)
    if mode == "linear":
        return [(left, 1 - part), (left + 1, part)]
    return [(left + step, cubic(f.absolute(part - step), -0.75)) for step in (-1, 0, 1, 2)]


def _interpolate(x: Tensor, image: Expr, taps: Sequence[list[Tap]], channel: Expr, combine: Function = f.add) -> Expr:
    """Weighs the pixels around a point. Those outside the image count as zeros, without a branch to mispredict."""
    safe = [
        [(clamp(pixel, 0, size - 1), f.where(within(pixel, size), weight, 0)) for pixel, weight in axis]
        for axis, size in zip(taps, x.shape[1:-1], strict=True)
    ]
    terms = []
    for corner in itertools.product(*safe):
        pixels, weights = zip(*corner, strict=True)
        value, weight = x[image, *pixels, channel], functools.reduce(f.multiply, weights)
        terms.append(_weighed(value, weight.astype(value.dtype)))
    return functools.reduce(combine, terms)


def _reflect(x: Expr, low: float, span: Expr) -> Expr:
    """`x` folded into [low, low + span]."""
    folded = f.modulo(f.absolute(x - low), 2 * span)
    return f.where(span > 0, span - f.absolute(span - folded), 0) + low


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode, spatial = mode.removeprefix("bi"), x.shape[2:]
    if mode not in ("nearest", "linear", "cubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise Invalid(f'the mode "{mode}" or the padding "{padding_mode}" is unknown')
    if grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(spatial)):
        raise Invalid(f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}")
    image = _channels_last(x if is_float(x.dtype) or mode == "nearest" else as_float(x))

    def taps(point: Index, axis: int) -> list[Tap]:
        unit, size = grid[*point, len(spatial) - 1 - axis], spatial[axis]
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        at = (unit + 1) * span / 2 + low
        if padding_mode == "zeros":
            return _taps(at, mode)
        if padding_mode == "border":
            found = _taps(at if mode == "cubic" else clamp(at, 0, size - 1), mode)
        elif mode == "cubic":
            length = constant(span, at.dtype)
            found = [(_whole(_reflect(i.astype(at.dtype), low, length)), weight) for i, weight in _taps(at, mode)]
        else:
            found = _taps(_reflect(at, low, constant(span, at.dtype)), mode)
        return [(clamp(pixel, 0, size - 1), weight) for pixel, weight in found]

    def body(index: Index) -> Expr:
        around = [taps(index[:-1], axis) for axis in range(len(spatial))]
        return _interpolate(image, index[0], around, index[-1])

    shape = (*grid.shape[:-1], x.shape[1])
    return move_axis(Copy(compute(shape, body, image.dtype)), -1, 1).astype(x.dtype)


@operator("AffineGrid", host=["size"])
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *spatial = sizes(size)
    rank, dtype = len(spatial), register_type(theta.dtype)
    if theta.shape != (batch, rank, rank + 1):
        raise Invalid(f"the matrices have the shape {theta.shape}, expected {(batch, rank, rank + 1)}")

    def body(index: Index) -> Expr:
        value = theta[index[0], index[-1], rank]
        for column, (pixel, length) in enumerate(zip(index[-2:0:-1], spatial[::-1], strict=True)):
            top, bottom = (2 * pixel, max(length - 1, 1)) if align_corners else (2 * pixel + 1, length)
            value += theta[index[0], index[-1], column] * (top.astype(dtype) / bottom - 1)
        return value

    return compute((batch, *spatial, rank), body, theta.dtype)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    (batch, channels, *spatial), kernel, rank = x.shape, weights.shape[2:], x.rank - 2
    windows, image = slide(spatial, kernel, strides, dilations, pads, "NOTSET")[0], _channels_last(x)
    points = offset_group * math.prod(kernel)
    if channels != weights.shape[1] * group or channels % offset_group != 0 or weights.shape[0] % group != 0:
        raise Invalid(f"weights {weights.shape} in {group} groups and {offset_group} of offsets do not suit {x.shape}")
    for name, given, count in (("offsets", offsets, points * rank), ("mask", mask, points)):
        if given is not None and given.shape != (batch, count, *windows.count):
            raise Invalid(f"got {name} of shape {given.shape}, expected {(batch, count, *windows.count)}")

    def sample(index: Index) -> Expr:
        number, window, tap, channel = index[0], index[1:-2], index[-2], index[-1]
        point = channel // (channels // offset_group) * math.prod(kernel) + tap
        places = enumerate(windows.positions(window, unflatten(tap, kernel)))
        moved = (at.astype(register_type(x.dtype)) + offsets[number, point * rank + a, *window] for a, at in places)
        value = _interpolate(image, number, [_taps(at, "linear") for at in moved], channel)
        return value if mask is None else value * mask[number, point, *window]

    # With each window's samples as a row, what is left is an ordinary convolution along that row.
    taps, rows = math.prod(kernel), batch * math.prod(windows.count)
    samples = compute((batch, *windows.count, taps, channels), sample, x.dtype, tuple(range(x.rank + 1)))
    filters = move_axis(reshape(weights, (*weights.shape[:2], taps)), 1, -1)
    y = Convolution(reshape(samples, (rows, taps, channels)), filters, Windows((taps,), (1,), (1,), (0,), (1,)), group)
    result = move_axis(reshape(y, (batch, *windows.count, weights.shape[0])), -1, 1)
    return result if bias is None else result + per_channel(bias, x.rank)


def _image_numbers(numbers: Callable[[Expr], Expr], regions: int, images: int) -> Tensor:
    message = f'node "{current_label.get()}": a region names an image that is not in the batch'
    return compute([regions], lambda index: checked(numbers(index[0]), images, message))


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    opset: int,
) -> Tensor:
    count, bins, image = batch_indices.size, (output_height, output_width), _channels_last(x)
    if x.rank != 4 or regions.shape != (count, 4) or mode not in ("avg", "max"):
        raise Invalid(f'cannot pool regions {regions.shape} for {count} images of {x.shape} by "{mode}"')
    centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else opset >= 16
    numbers = _image_numbers(lambda region: batch_indices[region], count, x.shape[0])
    combine = f.add if mode == "avg" else f.maximum
    message = f'node "{current_label.get()}": a region is not finite, or its bins are over {MAX_SAMPLES} pixels wide'

    def side(region: Expr, axis: int) -> tuple[Expr, Expr]:
        """The region's start and the size of its bins."""
        start, end = (regions[region, column - axis] * spatial_scale - 0.5 * centred for column in (1, 3))
        return start, (end - start if centred else f.maximum(end - start, 1)) / bins[axis]

    def samples_along(index: Index) -> Expr:
        wanted = ceil(f.where(index[1] < 1, side(index[0], 0)[1], side(index[0], 1)[1]))
        return checked(_whole(f.maximum(wanted, 0)), MAX_SAMPLES + 1, message)

    samples = full((count, 2), sampling_ratio, INT32) if sampling_ratio > 0 else compute((count, 2), samples_along)

    def term(index: Index, step: Expr) -> Expr:
        region, across, taps, near = index[0], samples[index[0], 1], [], []
        for axis, number in enumerate((step // across, step % across)):
            (start, size), length = side(region, axis), x.shape[2 + axis]
            part = (number.astype(size.dtype) + 0.5) * size / samples[region, axis].astype(size.dtype)
            at = start + index[1 + axis].astype(size.dtype) * size + part
            near.append((at >= -1) & (at <= length))
            taps.append(_taps(clamp(at, 0, length - 1), "linear"))
        return f.where(all_of(near), _interpolate(image, numbers[region], taps, index[3], combine), 0)

    counts = compute((count, *bins), lambda index: samples[index[0], 0] * samples[index[0], 1])
    y: Tensor = Ragged(combine, (count, *bins, x.shape[1]), counts, term)
    counts = reshape(counts, (*counts.shape, 1))
    y = y / f.maximum(counts, 1).astype(y.dtype) if mode == "avg" else f.where(counts > 0, y, 0)
    return move_axis(y, -1, 1).astype(x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(x: Tensor, regions: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1) -> Tensor:
    if x.rank != 4 or regions.shape[1:] != (5,) or len(pooled_shape) != 2:
        raise Invalid(f"cannot pool regions {regions.shape} of {x.shape} to {pooled_shape}")
    count, image = regions.shape[0], _channels_last(x)
    numbers = _image_numbers(lambda region: _whole(regions[region, 0]), count, x.shape[0])

    def extent(index: Index, axis: int) -> tuple[Expr, Expr]:
        """A bin's first pixel, and how many it has."""
        edges = (regions[index[0], column - axis] * spatial_scale for column in (2, 4))
        start, end = (f.where(edge < 0, -f.floor(0.5 - edge), f.floor(edge + 0.5)) for edge in edges)
        size, number = f.maximum(end - start + 1, 1) / pooled_shape[axis], index[1 + axis].astype(start.dtype)
        limits = f.floor(number * size), ceil((number + 1) * size)
        first, last = (clamp(_whole(limit + start), 0, x.shape[2 + axis]) for limit in limits)
        return first, f.maximum(last - first, 0)

    def term(index: Index, step: Expr) -> Expr:
        (top, _), (left, width) = extent(index, 0), extent(index, 1)
        row, column = clamp(top + step // width, 0, x.shape[2] - 1), clamp(left + step % width, 0, x.shape[3] - 1)
        return image[numbers[index[0]], row, column, index[3]]

    counts = compute((count, *pooled_shape), lambda index: extent(index, 0)[1] * extent(index, 1)[1])
    y = Ragged(f.maximum, (*counts.shape, x.shape[1]), counts, term)
    return move_axis(f.where(reshape(counts, (*counts.shape, 1)) > 0, y, 0), -1, 1).astype(x.dtype)

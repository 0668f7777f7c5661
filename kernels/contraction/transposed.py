"""Transposed convolution, without multiplying the zeros that its definition inserts between pixels."""

import math

from ..language.sizes import same
from ..language.tensor import Tensor
from ..language.views import move_axis, permute, reshape, strided
from ..windows import Windows, overlap_add
from .convolution import Convolution
from .product import matmul


def convolve_transposed(x: Tensor, weights: Tensor, windows: Windows, spatial: list[int], groups: int) -> Tensor:
    """[batch, C, *windows.count] with weights [C, O / groups, *kernel] gives [batch, O, *spatial].

    `windows` are those of the convolution that would lead back from the result to `x`.
    """
    weights = reshape(weights, (groups, weights.shape[0] // groups, *weights.shape[1:]))
    axes = zip(windows.kernel, windows.strides, windows.dilations, strict=True)
    even = all(stride == 1 or (dilation == 1 and size % stride == 0) for size, stride, dilation in axes)
    path = _by_phases if even and not same(weights.shape[1], 1) else _by_columns
    return move_axis(path(move_axis(x, 1, -1), weights, windows, spatial), -1, 1)


def _by_phases(x: Tensor, weights: Tensor, windows: Windows, spatial: list[int]) -> Tensor:
    """Pixels a stride apart use the same few taps, so one ordinary convolution makes a whole cell of them."""
    (groups, inputs, outputs), strides, rank = weights.shape[:3], windows.strides, len(spatial)
    taps = [size // stride for size, stride in zip(windows.kernel, strides, strict=True)]
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    weights = reshape(weights, (groups, inputs, outputs, *_interleaved(taps, list(strides))))
    starts = [size - 1 if axis in tap_axes else 0 for axis, size in enumerate(weights.shape)]
    flipped = strided(weights, weights.shape, starts, [-1 if axis in tap_axes else 1 for axis in range(weights.rank)])
    filters = permute(flipped, (0, *phase_axes, 2, *tap_axes, 1))
    filters = reshape(filters, (groups * math.prod(strides) * outputs, *taps, inputs))

    cut = [before % stride for before, stride in zip(windows.before, strides, strict=True)]
    cells = [(size + gap + stride - 1) // stride for size, gap, stride in zip(spatial, cut, strides, strict=True)]
    axes = zip(taps, windows.dilations, windows.before, strides, strict=True)
    before = tuple((count - 1) * dilation - gap // stride for count, dilation, gap, stride in axes)
    y = Convolution(x, filters, Windows(tuple(taps), (1,) * rank, windows.dilations, before, tuple(cells)), groups)

    split = reshape(y, (x.shape[0], *cells, groups, *strides, outputs))
    pixels = _interleaved(list(range(1, 1 + rank)), list(range(2 + rank, 2 + 2 * rank)))
    whole = (x.shape[0], *(count * stride for count, stride in zip(cells, strides, strict=True)), groups * outputs)
    image = reshape(permute(split, (0, *pixels, 1 + rank, 2 + 2 * rank)), whole)
    return strided(image, (x.shape[0], *spatial, groups * outputs), (0, *cut, 0), [1] * (rank + 2))


def _by_columns(x: Tensor, weights: Tensor, windows: Windows, spatial: list[int]) -> Tensor:
    """One product gives each pixel's whole window, and overlapping windows are then added."""
    (groups, inputs, outputs), taps = weights.shape[:3], math.prod(windows.kernel)
    rows = reshape(x, (math.prod(x.shape[:-1]), groups, inputs))
    weights = reshape(weights, (groups, inputs, outputs, taps))
    if same(inputs, 1):
        columns = reshape(rows, (rows.shape[0], 1, groups, 1)) * permute(weights, (1, 3, 0, 2))
    else:
        product = matmul(permute(rows, (1, 0, 2)), reshape(move_axis(weights, 2, 3), (groups, inputs, taps * outputs)))
        columns = permute(reshape(product, (groups, rows.shape[0], taps, outputs)), (1, 2, 0, 3))
    return overlap_add(reshape(columns, (*x.shape[:-1], *windows.kernel, groups * outputs)), windows, spatial)


def _interleaved(first: list[int], second: list[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]

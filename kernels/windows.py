"""The sliding windows of convolution and pooling, as a view."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .language.expression import TRUE, Expr, Index, within
from .language.functions import add, where
from .language.tensor import Shape, Tensor, compute
from .language.views import View
from .reduce import reduce


@dataclass(frozen=True)
class Windows:
    """One entry for each spatial axis. Windows may reach past the input on either side."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape  # the padding ahead of the input
    count: Shape  # the output's size

    def positions(self, window: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        axes = zip(window, tap, self.strides, self.dilations, self.before, strict=True)
        return [at * stride + offset * dilation - before for at, offset, stride, dilation, before in axes]


class Patches(View):
    """[batch, *spatial, channels] as [batch, *windows.count, *windows.kernel, channels]."""

    def __init__(self, x: Tensor, windows: Windows, fill: float) -> None:
        rank, self.windows = len(windows.kernel), windows

        def locate(index: Index) -> list[Expr]:
            return [index[0], *windows.positions(index[1 : 1 + rank], index[1 + rank : -1]), index[-1]]

        shape = (x.shape[0], *windows.count, *windows.kernel, x.shape[-1])
        super().__init__(x, shape, locate, fill, range(len(shape)))


def patches(x: Tensor, windows: Windows, fill: float = 0) -> Tensor:
    return Patches(x, windows, fill)


def overlap_add(columns: Tensor, windows: Windows, spatial: Sequence[int]) -> Tensor:
    """The transpose of `patches`: each pixel of [batch, *spatial, channels] sums the taps that fall on it."""
    rank = len(spatial)
    shared = list(map(math.gcd, windows.strides, windows.dilations))
    # Of the taps along an axis, only one in each period can fall on a given pixel.
    periods = [stride // factor for stride, factor in zip(windows.strides, shared, strict=True)]

    def term(index: Index) -> Expr:
        places, taps, falls = [], [], TRUE
        for axis, (period, factor) in enumerate(zip(periods, shared, strict=True)):
            pixel, turn = index[1 + axis] + windows.before[axis], index[1 + rank + axis]
            dilation = windows.dilations[axis] // factor
            first = pixel // factor * pow(dilation, -1, period) % period
            taps.append(first + turn * period)
            places.append((pixel // factor - first * dilation) // period - turn * dilation)
            falls &= (pixel % factor < 1) & (taps[-1] < windows.kernel[axis]) & within(places[-1], windows.count[axis])
        return where(falls, columns[index[0], *places, *taps, index[-1]], 0)

    turns = [-(-size // period) for size, period in zip(windows.kernel, periods, strict=True)]
    shape = (columns.shape[0], *spatial, *turns, columns.shape[-1])
    terms = compute(shape, term, columns.dtype, tuple(range(len(shape))))
    return reduce(add, terms, range(1 + rank, 1 + 2 * rank), keep=False, window=True)

"""Convolution of any rank, as a product over a view of its windows, on channels-last activations."""

import math
from collections.abc import Hashable
from dataclasses import replace as changed

import numpy as np

from ..builder import Generated
from ..language import functions
from ..language.expression import Index
from ..language.sizes import round_up, same
from ..language.tensor import Copy, Packed, Tensor
from ..language.types import FLOAT, DType
from ..language.views import View, move_axis, pad, permute, replace, reshape
from ..launch import Array
from ..quantized.choice import is_packed
from ..reduce import reduce
from ..target import Settings
from ..windows import Windows, patches
from .operands import channels_last, in_chunks, operand_type
from .product import Product

FEW_CHANNELS = 8  # below this, a window's row is read as one run
NARROWEST_TILE = 32  # on a GPU


class Convolution(Generated):
    """[batch, *spatial, C] with weights [O, *kernel, C / groups] gives [batch, *windows.count, O]."""

    sets_order = True

    def __init__(self, x: Tensor, weights: Tensor, windows: Windows, groups: int) -> None:
        super().__init__((x.shape[0], *windows.count, weights.shape[0]), x.dtype, [x, weights])
        self.windows, self.groups = windows, groups

    def parameters(self) -> Hashable:
        return self.windows, self.groups

    def as_product(self, chunk: int, settings: Settings) -> Tensor:
        """For a core that reads `chunk` bytes of K at a time."""
        (x, weights), windows, groups = self.operands, self.windows, self.groups
        is_filter = settings.core == "vector" and self.shape[-1] < 4 and self.dtype == FLOAT  # of a grey image
        if same(weights.shape[-1], 1) and (groups > 1 or is_filter):
            return self._depthwise()
        if (count := self._groups_to_join(settings)) > 1:
            shape = (*weights.shape[:-1], count * weights.shape[-1])
            weights, groups = Packed(shape, weights.dtype, _block_diagonal, [weights], groups, count), groups // count
        dtype = operand_type(x, weights, settings)
        chunk = max(1, chunk // dtype.itemsize)
        narrow = x.shape[-1] < FEW_CHANNELS and groups == 1 and windows.dilations[-1] == 1 and windows.kernel[-1] > 1
        a, weights = (_by_rows if narrow else _by_channels)(x, weights, windows, groups, chunk, dtype, settings)
        b = permute(reshape(weights, (groups, self.shape[-1] // groups, a.shape[2])), (0, 2, 1))
        return reshape(permute(Product(a, b, order=(1, 0, 2)), (1, 0, 2)), self.shape)

    def _groups_to_join(self, settings: Settings) -> int:
        """A group with few outputs leaves most of a tile idle, so neighbours share one, with zeros between them."""
        weights = self.operands[1]
        if self.groups == 1 or not weights.known or settings.algorithm != "auto" or is_packed(weights, settings):
            return 1
        tile = settings.target.vector_width if settings.core == "vector" else NARROWEST_TILE
        most = tile // (self.shape[-1] // self.groups)
        return max((count for count in range(2, most + 1) if self.groups % count == 0), default=1)

    def _depthwise(self) -> Tensor:
        x, weights = self.operands
        outputs, rank = self.shape[-1], len(self.windows.kernel)
        copies = outputs // self.groups
        if copies > 1:
            x = View(x, (*x.shape[:-1], outputs), lambda index: (*index[:-1], index[-1] // copies))
        taps = move_axis(reshape(weights, weights.shape[:-1]), 0, -1)
        terms = patches(x, self.windows) * taps
        return reduce(functions.add, terms, range(1 + rank, 1 + 2 * rank), keep=False, window=True)


def _block_diagonal(weights: Array, groups: int, count: int) -> Array:
    """[O, *kernel, C / groups] for groups that are `count` times as wide."""
    parts = weights.reshape(groups // count, count, len(weights) // groups, -1, weights.shape[-1])
    joined = np.zeros((*parts.shape[:-1], count, weights.shape[-1]), weights.dtype)
    for member in range(count):
        joined[:, member, ..., member, :] = parts[:, member]
    return joined


def _by_channels(
    x: Tensor, weights: Tensor, windows: Windows, groups: int, chunk: int, dtype: DType, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The windows as [groups, M, K], and the weights to match. Each group's channels fill whole chunks."""
    x = channels_last(x) if chunk == 1 else x  # any layout has chunks of one
    grouped = in_chunks(reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups)), chunk, dtype, settings)
    channels = grouped.shape[-1]
    view = patches(reshape(grouped, (*x.shape[:-1], groups * channels)), windows)
    rows, taps = x.shape[0] * math.prod(windows.count), math.prod(windows.kernel)
    a = permute(reshape(view, (rows, taps, groups, channels)), (2, 0, 1, 3))
    return reshape(a, (groups, rows, taps * channels)), pad(weights, (*weights.shape[:-1], channels))


def _by_rows(
    x: Tensor, weights: Tensor, windows: Windows, groups: int, chunk: int, dtype: DType, settings: Settings
) -> tuple[Tensor, Tensor]:
    """For an image's few channels. The copy that makes it channels-last adds the padding too, and then
    each row of a window is one run, where padding the channels to a chunk would mostly multiply zeros."""
    channels = round_up(x.shape[-1], chunk // math.gcd(chunk, windows.strides[-1]))
    run = round_up(windows.kernel[-1] * channels, chunk)
    axes = zip(windows.count, windows.strides, windows.kernel, windows.dilations, strict=True)
    extent = [(count - 1) * stride + (size - 1) * dilation + 1 for count, stride, size, dilation in axes]
    spare = -(-run // channels) - windows.kernel[-1]
    extent[-1] = round_up(extent[-1] + spare, chunk // math.gcd(chunk, channels))
    padded = Copy(pad(x, (x.shape[0], *extent, channels), (0, *windows.before, 0)), stored=dtype)
    lines = reshape(padded, (*padded.shape[:-2], extent[-1] * channels))

    rank = len(extent)
    strides = replace(windows.strides, rank - 1, windows.strides[-1] * channels)
    flat = changed(windows, kernel=(*windows.kernel[:-1], run), strides=strides, before=(0,) * rank)

    def locate(index: Index) -> Index:
        return index[0], *flat.positions(index[1 : 1 + rank], index[1 + rank :])

    view = View(lines, (x.shape[0], *flat.count, *flat.kernel), locate, order=range(1 + 2 * rank))
    weights = pad(weights, (*weights.shape[:-1], channels))
    weights = reshape(weights, (*weights.shape[:-2], windows.kernel[-1] * channels))
    a = reshape(view, (1, x.shape[0] * math.prod(flat.count), math.prod(flat.kernel)))
    return a, pad(weights, (*weights.shape[:-1], run))


def convolve(x: Tensor, weights: Tensor, windows: Windows, groups: int = 1) -> Tensor:
    """In ONNX's layouts: [batch, C, *spatial] with weights [O, C / groups, *kernel]."""
    return move_axis(Convolution(move_axis(x, 1, -1), move_axis(weights, 1, -1), windows, groups), -1, 1)

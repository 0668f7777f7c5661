"""Where the elements of a tensor lie in a 2-D RGBA image.

Every tensor is taken as [N, H, W, C], with C its innermost axis. A pixel holds four channels, and the image is
W * ceil(C / 4) pixels wide and N * H high. No address depends on the image's own size, so a larger one serves too.
"""

import math
from dataclasses import dataclass

import numpy as np

from .lanes import at_lane
from .language.expression import Expr, Index, divide, flatten
from .language.sizes import ceil_div, round_up, same, varies
from .language.tensor import Packed, Tensor
from .language.types import FLOAT, HALF, INT32, DType
from .launch import ALIGNMENT, PIXEL, Array, Image
from .target import Target


@dataclass(frozen=True)
class Folding:
    """A tensor's axes, by the part that each plays in its image."""

    shape: tuple[int, ...]
    down: tuple[int, ...]
    across: tuple[int, ...]
    channel: tuple[int, ...]

    def sizes(self, axes: tuple[int, ...]) -> list[int]:
        return [self.shape[axis] for axis in axes]

    @property
    def channels(self) -> int:
        return math.prod(self.sizes(self.channel))

    @property
    def width(self) -> int:
        return math.prod(self.sizes(self.across)) * ceil_div(self.channels, PIXEL)

    @property
    def height(self) -> int:
        return math.prod(self.sizes(self.down))

    def locate(self, index: Index) -> tuple[Expr, Expr]:
        """An element's row, and how many values come before it in that row."""
        row, column, channel = (
            flatten([index[axis] for axis in axes], self.sizes(axes)) for axes in (self.down, self.across, self.channel)
        )
        return row, column * round_up(self.channels, PIXEL) + channel


def folding(x: Tensor) -> Folding:
    if x.known:  # its kernel has packed it, so that the last axis is the one that it reads four of
        axes = tuple(axis for axis in range(x.rank) if not same(x.shape[axis], 1))
        return Folding(x.shape, axes[:-1], (), axes[-1:])
    is_channels_first = x.rank > 2 and x.order[-1] == 1
    channel = x.order[-1:] if x.rank < 5 or is_channels_first else x.order[3:]
    pixels = x.order[: x.rank - len(channel)]
    return Folding(x.shape, pixels[:2], pixels[2:], channel)


def image_for(x: Tensor, dtype: DType, target: Target) -> Image | None:
    """The image that holds `x` as `dtype`; None if only a buffer can."""
    holds_words = dtype == INT32 and isinstance(x, Packed)
    if target.max_image is None or not (dtype in (FLOAT, HALF) or holds_words) or x.size == 0:
        return None
    image = Image(folding(x).width, folding(x).height, dtype)
    fits = image.width <= target.max_image[0] and image.height <= target.max_image[1]
    return image if fits and image.nbytes <= target.max_allocation - 2 * ALIGNMENT else None


def pack_pixels(x: Tensor, image: Image) -> Array:
    """A known tensor, as the rows of its image."""
    rows = np.zeros((image.height, image.width * PIXEL), image.dtype)
    rows[:, : folding(x).channels] = x.array().reshape(image.height, -1)
    return rows


def pixel_of(row: Expr, position: Expr, lane: int) -> tuple[Expr, Expr, Expr]:
    """The x and y of one lane's pixel, and its channel there."""
    x, channel = divide(at_lane(position, lane), PIXEL)
    return x, at_lane(row, lane), channel


def whole_pixels(x: Tensor, index: Index, width: int) -> dict[tuple[Expr, Expr], list[int]] | None:
    """The lanes that fill each pixel that a store touches; None if it leaves a part of one, which no image allows."""
    form = folding(x)
    filled = PIXEL if varies(form.channels) else min(PIXEL, form.channels)
    found: dict[tuple[Expr, Expr], dict[int, int]] = {}
    for lane in range(width):
        column, row, channel = pixel_of(*form.locate(index), lane)
        if channel.kind != "constant" or varies(channel.data) or column.lanes or row.lanes:
            return None
        found.setdefault((column, row), {})[channel.data] = lane
    if any(lanes.keys() != set(range(filled)) for lanes in found.values()):
        return None
    return {pixel: [lanes[channel] for channel in range(filled)] for pixel, lanes in found.items()}

"""3x3 convolution with 2.25 or 4 times fewer multiplications (Lavin and Gray, 2016), on any core.

Each tile of the input is evaluated at a grid of points, each point is one product of a batch, and a second
transform interpolates the tile of the output.
"""

import math
from collections.abc import Hashable
from functools import cache

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from ..builder import Generated, Job, Kernel
from ..choices import Knob, choose
from ..language.expression import Index, variable, vector_variable
from ..language.sizes import ceil_div, decide, largest_dividing, rough, varies
from ..language.tensor import Packed, Shape, Tensor
from ..language.types import FLOAT, HALF, c_type
from ..language.views import pad
from ..launch import Array, Launch
from ..target import Settings
from .convolution import Convolution
from .operands import channels_last
from .product import Product

# For each size of output tile, the points other than infinity. Near 1 they lose less than the usual 1 and 2.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}

# Measured on a CPU, in the time of one multiply-add.
WEIGHT_COST = 16  # fetching a weight from memory
TRANSFORM_COST = 28  # writing a transformed value and reading it back
WINOGRAD = Knob("Winograd", 0)
TYPICAL_BATCH = 2  # stands for one that varies, so that every batch size shares one copy of the weights


@cache
def matrices(size: int) -> tuple[Array, Array, Array]:
    """The transforms of the input, the weights and the output, by Toom and Cook's construction."""
    points = np.array(POINTS[size], float)
    others = [np.delete(points, number) for number in range(len(points))]
    inward = np.array([*(np.append(polyfromroots(each), 0) for each in others), polyfromroots(points)])

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = [*(np.prod(point - each) for point, each in zip(points, others, strict=True)), 1]
    return inward, evaluation(3) / np.array(scales)[:, None], evaluation(size).T


def choose_size(node: Convolution, settings: Settings) -> int | None:
    """The size of output tile to use, or None for a direct convolution."""
    (x, weights), windows = node.operands, node.windows
    suits = windows.kernel == (3, 3) and windows.strides == windows.dilations == (1, 1) and node.groups == 1
    if not suits or not weights.known or node.dtype not in (FLOAT, HALF):
        return None
    forced = settings.algorithm == "winograd"
    channels, outputs = x.shape[-1], node.shape[-1]
    if not forced and (settings.algorithm != "auto" or channels % 8 or outputs % 8):
        return None
    batch = TYPICAL_BATCH if varies(x.shape[0]) else x.shape[0]
    # The larger tile would magnify half precision's rounding too much.
    sizes = (2,) if settings.half or node.dtype == HALF else (2, 4)
    allowed, size = sizes if forced else (None, *sizes), None
    if forced or settings.core == "vector":
        size = decide(_cheapest, allowed, batch, channels, outputs, *map(rough, windows.count))
    return choose(WINOGRAD, node.label, (*node.shape, channels), size, lambda: allowed)


def _cheapest(sizes: tuple[int | None, ...], batch: int, channels: int, outputs: int, *counts: int) -> int | None:
    def cost(size: int | None) -> float:
        points = (size + 2) ** 2 if size else 9
        rows = batch * math.prod(ceil_div(count, size or 1) for count in counts)
        transforms = TRANSFORM_COST * rows * (channels + outputs) if size else 0
        return points * (channels * outputs * math.hypot(rows, WEIGHT_COST) + transforms)

    return min(sizes, key=cost)


def _transform_weights(weights: Array, size: int) -> Array:
    """[O, 3, 3, C] as [points, C, O]."""
    both = np.kron(matrices(size)[1], matrices(size)[1]).astype(FLOAT)
    taps = weights.transpose(0, 3, 1, 2).reshape(-1, 9)  # as ONNX has them, so nothing is copied
    with np.errstate(all="ignore"):
        return np.asarray(both @ taps.T, weights.dtype).reshape(len(both), len(weights), -1).swapaxes(1, 2)


def convolve_by_winograd(node: Convolution, size: int, settings: Settings) -> Tensor:
    (x, weights), points = node.operands, (size + 2) ** 2
    batch, channels, outputs = x.shape[0], x.shape[-1], node.shape[-1]
    grid = tuple(ceil_div(count, size) for count in node.windows.count)
    x = channels_last(x)
    padded = pad(x, (batch, *(count * size + 2 for count in grid), channels), (0, *node.windows.before, 0))
    tiles = Transform(padded, (points, batch * math.prod(grid), channels), size, grid, inward=True)
    filters = Packed((points, channels, outputs), weights.dtype, _transform_weights, [weights], size)
    return Transform(Product(tiles, filters, tiles.order), node.shape, size, grid, inward=False)


class Transform(Generated):
    """From [batch, height, length, C] to [points, tiles, C] if `inward`, and otherwise back. Tiles lie on `grid`."""

    def __init__(self, x: Tensor, shape: Shape, size: int, grid: Shape, inward: bool) -> None:
        super().__init__(shape, x.dtype, [x], (1, 0, 2) if inward else None)
        self.tile_size, self.grid, self.inward = size, grid, inward

    def parameters(self) -> Hashable:
        return self.tile_size, self.grid, self.inward

    def generate(self, job: Job) -> list[Launch]:
        kernel, target, (x,) = Kernel(job), job.settings.target, self.operands
        image, spectrum = (x, self) if self.inward else (self, x)
        channels, cpu = self.shape[-1], target.kind == "cpu"
        width = largest_dividing(
            channels, (each for each in (2, 4, 8, 16) if each <= (target.vector_width if cpu else 2))
        )
        names = {image: ("batch", "y", "x"), spectrum: ("point", "tile")}

        def parameters(of: Tensor) -> str:
            return ", ".join(f"int {name}" for name in (*names[of], "c"))

        def index(of: Tensor) -> Index:
            return *map(variable, names[of], of.shape), vector_variable("c", channels, width)

        kernel.define("load", parameters(x), kernel.element(x, index(x)), width)
        kernel.define_epilogue(parameters(self), lambda _: index(self), [width])
        matrix = matrices(self.tile_size)[0 if self.inward else 2]
        steps, threads = (channels // width, 1) if cpu else (1, min(128, target.max_group_size))
        constants: dict[str, int | str] = {"TO": matrix.shape[0], "FROM": matrix.shape[1], "STRIDE": self.tile_size}
        constants |= {"TILES": spectrum.shape[1], "DOWN": self.grid[0], "ACROSS": self.grid[1]}
        constants |= {"HEIGHT": image.shape[1], "LENGTH": image.shape[2], "CHANNELS": channels}
        constants |= {"WIDTH": width, "STEPS": steps, "vector_t": c_type(FLOAT, width)}
        launch = kernel.launch(
            "contraction/winograd.cl",
            [ceil_div(spectrum.shape[1] * (channels // (width * steps)), threads)],
            [threads],
            constants,
            variant=f"winograd {self.tile_size}x{self.tile_size} {'in' if self.inward else 'out'}",
            matrix=tuple(map(tuple, matrix.tolist())),
            inward=self.inward,
            width=width,
        )
        return [launch]

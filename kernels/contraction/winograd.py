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
from ..language.expression import Index, sliding_variable, variable, vector_variable
from ..language.sizes import ceil_div, decide, derive, largest_dividing, rough, round_up, varies
from ..language.tensor import Packed, Shape, Tensor
from ..language.types import FLOAT, HALF, c_type
from ..language.views import pad
from ..launch import Array, Launch
from ..target import Settings
from .convolution import Convolution
from .operands import channels_last
from .product import Product
from .registers import choose_tile, in_panels

# For each size of output tile, the points other than infinity. Near 1 they lose less than the usual 1 and 2.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}

# Measured on a CPU, in the time of one multiply-add.
WEIGHT_COST = 16  # fetching a weight from memory
TRANSFORM_COST = 28  # writing a transformed value and reading it back
CACHED_TRANSFORM_COST = 10  # the same within a block
WINOGRAD = Knob("Winograd", 0)
TYPICAL_BATCH = 2  # stands for one that varies, so that every batch size shares one copy of the weights

# For `Blocks`, whose every block reads all the weights.
MAX_WEIGHT_BYTES = 3 << 20
BLOCK_BYTES = 560 << 10
MIN_BLOCK, MAX_BLOCK = 12, 30  # tiles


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
        blocked = tuple(each for each in sizes if _suits_blocks(node, each, settings))
        size = decide(_cheapest, allowed, blocked, batch, channels, outputs, *map(rough, windows.count))
    return choose(WINOGRAD, node.label, (*node.shape, channels), size, lambda: allowed)


def _cheapest(
    sizes: tuple[int | None, ...], blocked: Shape, batch: int, channels: int, outputs: int, *counts: int
) -> int | None:
    def cost(size: int | None) -> float:
        points = (size + 2) ** 2 if size else 9
        rows = batch * math.prod(ceil_div(count, size or 1) for count in counts)
        each = 0 if size is None else CACHED_TRANSFORM_COST if size in blocked else TRANSFORM_COST
        transforms = each * rows * (channels + outputs)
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
    filters = Packed((points, channels, outputs), weights.dtype, _transform_weights, [weights], size)
    if _suits_blocks(node, size, settings):
        return Blocks(padded, filters, node.shape, size, grid, settings.target.native_width)
    tiles = Transform(padded, (points, batch * math.prod(grid), channels), size, grid, inward=True)
    return Transform(Product(tiles, filters, tiles.order), node.shape, size, grid, inward=False)


def _suits_blocks(node: Convolution, size: int, settings: Settings) -> bool:
    sides, points = (node.operands[0].shape[-1], node.shape[-1]), (size + 2) ** 2
    if settings.core != "vector" or settings.half or node.dtype != FLOAT or min(sides) < settings.target.native_width:
        return False
    if 4 * points * math.prod(sides) > MAX_WEIGHT_BYTES or 4 * points * max(sides) * MIN_BLOCK > BLOCK_BYTES:
        return False
    return math.prod(node.windows.count) >= MIN_BLOCK * size**2


def _geometry(image: Tensor, size: int, grid: Shape) -> dict[str, int | str]:
    sizes = image.shape[0] * math.prod(grid), *grid, *image.shape[1:3], size
    return dict(zip(("TILES", "DOWN", "ACROSS", "HEIGHT", "LENGTH", "STRIDE"), sizes, strict=True))


def _as_tuples(matrix: Array) -> Hashable:
    return tuple(map(tuple, matrix.tolist()))


def _count_blocks(tiles: int, block: int, cores: int) -> int:
    return min(tiles, round_up(ceil_div(tiles, block), cores))


class Blocks(Generated):
    """Both transforms and the products between them, as one CPU kernel."""

    def __init__(self, x: Tensor, filters: Tensor, shape: Shape, size: int, grid: Shape, width: int) -> None:
        points, channels, outputs = filters.shape
        self.pitch = round_up(max(channels, outputs), width)
        block = min(MAX_BLOCK, BLOCK_BYTES // (4 * points * self.pitch))
        self.tile = choose_tile(block, min(block, 12), outputs, width)
        self.block = block // self.tile.rows * self.tile.rows
        super().__init__(shape, FLOAT, [x, in_panels(filters, self.tile, width)])
        self.tile_size, self.grid, self.width = size, grid, width

    def parameters(self) -> Hashable:
        return self.tile_size, self.grid

    def generate(self, job: Job) -> list[Launch]:
        kernel, (x, weights), width = Kernel(job), self.operands, self.width
        parameters, tiles = "int batch, int y, int x, int c", self.shape[0] * math.prod(self.grid)

        def index(of: Tensor) -> Index:
            return *map(variable, ("batch", "y", "x"), of.shape), sliding_variable("c", of.shape[-1], width)

        kernel.define("load", parameters, kernel.element(x, index(x)), width)
        kernel.define_epilogue(parameters, lambda _: index(self), [width])
        blocks = derive(_count_blocks, tiles, self.block, job.settings.target.compute_units)
        constants = _geometry(self, self.tile_size, self.grid) | {"CHANNELS": x.shape[-1], "OUTPUTS": self.shape[-1]}
        constants |= {"BLOCKS": blocks, "BLOCK": self.block, "PITCH": self.pitch, "WEIGHTS": kernel.pointer(weights)}
        constants |= {"TILE_ROWS": self.tile.rows, "TILE_VECTORS": self.tile.vectors}
        inward, _, outward = map(_as_tuples, matrices(self.tile_size))
        launch = kernel.launch(
            "contraction/winograd_block.cl",
            [blocks],
            [1],
            constants,
            flops=2 * weights.shape[0] * tiles * x.shape[-1] * self.shape[-1],
            variant=f"winograd {self.tile_size}x{self.tile_size}",
            inward=inward,
            outward=outward,
            width=width,
        )
        return [launch]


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
        constants = _geometry(image, self.tile_size, self.grid) | {"CHANNELS": channels}
        constants |= {"WIDTH": width, "STEPS": steps, "vector_t": c_type(FLOAT, width)}
        launch = kernel.launch(
            "contraction/winograd.cl",
            [ceil_div(spectrum.shape[1] * (channels // (width * steps)), threads)],
            [threads],
            constants,
            variant=f"winograd {self.tile_size}x{self.tile_size} {'in' if self.inward else 'out'}",
            matrix=_as_tuples(matrix),
            inward=self.inward,
            width=width,
        )
        return [launch]

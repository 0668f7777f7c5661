"""Products inside a larger CPU kernel, of rows in private memory by small weights. See `product` in registers.cl."""

import numpy as np

from ..language.sizes import ceil_div, round_up
from ..language.tensor import Packed, Tensor
from ..language.types import FLOAT
from ..launch import Array
from .vector import Tile


def choose_tile(rows: int, most_rows: int, columns: int, width: int) -> Tile:
    """The fastest for a result of this size, with at most `most_rows`."""
    registers = 32 if width == 16 else 18

    def cycles(tile: Tile) -> float:
        sums = tile.rows * tile.vectors
        count = ceil_div(rows, tile.rows) * ceil_div(columns, tile.vectors * width)
        return count * (max(sums, tile.rows + tile.vectors, 10) + 0.2 * (tile.rows + tile.vectors))

    tiles = (Tile(height, vectors) for height in range(2, most_rows + 1) for vectors in range(1, 5))
    return min((tile for tile in tiles if (tile.rows + 1) * tile.vectors + 4 <= registers), key=cycles)


def in_panels(weights: Tensor, tile: Tile, width: int) -> Tensor:
    """[batch, K, N] as [batch, panels, K, a tile's columns]. Vectors that would pass the end overlap the one before."""
    (batch, depth, columns), panel = weights.shape, tile.vectors * width
    return Packed((batch, ceil_div(columns, panel), depth, panel), FLOAT, _pack, [weights], panel, width)


def _pack(b: Array, panel: int, width: int) -> Array:
    starts = np.minimum(np.arange(0, round_up(b.shape[2], panel), width), b.shape[2] - width)
    columns = (starts[:, None] + np.arange(width)).reshape(-1, panel)
    return np.asarray(b.take(columns, axis=2)).swapaxes(1, 2)

"""Which tile a product gets on the tensor cores."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from ..choices import Knob, choose
from ..language.sizes import ceil_div, decide, hint, same, varies
from ..language.types import FLOAT
from ..relay import has_relays
from ..target import Settings, Target
from .product import Product

REGISTERS = 65536  # of one compute unit


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    stages: int  # steps of K in local memory
    fragments: int = 1  # blocks of 64 rows for each four warps
    overlap: int = 0  # steps of wgmma that may still run when the next starts; each takes a stage
    persistent: bool = False  # as many groups as fit at once share the tiles

    @property
    def threads(self) -> int:
        return self.m // self.fragments * 2

    def local_bytes(self, stages: int, planes: int) -> int:
        return stages * (self.m + planes * self.n) * 128

    def registers(self, planes: int) -> int:
        return self.fragments * self.n // 2 * planes + (60 if planes == 1 else 96)

    def resident(self, stages: int, planes: int, target: Target) -> int:
        """Groups that one compute unit should hold at once."""
        by_memory = (target.local_memory + 1024) // (self.local_bytes(stages, planes) + 2048)
        return max(1, min(by_memory, REGISTERS // (self.registers(planes) * self.threads)))


HALF_TILES = [
    Tile(192, 192, 4, overlap=1, persistent=True),
    Tile(128, 128, 3),
    Tile(128, 96, 4, persistent=True),
    Tile(128, 64, 3, persistent=True),
    Tile(64, 128, 4),
    Tile(64, 64, 4),
    Tile(64, 32, 8, overlap=1),
]
FLOAT_TILES = [
    Tile(192, 96, 4, persistent=True),
    Tile(128, 128, 4),
    Tile(128, 64, 3, persistent=True),
    Tile(128, 32, 4),
    Tile(64, 32, 6),
]


@dataclass(frozen=True)
class Costs:
    """Microseconds of one compute unit. Fitted on an H100, over products from 49 to a million rows."""

    multiply: float  # one step, for each element of the tile
    fetch: float  # one step, for each row of A and B
    finish: float  # for each element
    start: float  # waits, which other groups on the unit can fill: once for a tile,
    wait: float  # and for each step


HALF_COSTS = Costs(1.83e-5, 4.4e-4, 7e-6, 0, 0.109)
FLOAT_COSTS = Costs(4.48e-5, 1.98e-3, 1.14e-4, 0.76, 0)
TILE = Knob("tensor tile", 1)
TYPICAL_ROWS = (2**20, 4096, 1024, 64)
LONG_SUM, SHORTEST_PIECE, MOST_PIECES = 16, 4, 8  # the first two in steps
STREAMED = 0.0


def choose_tile(product: Product, split: bool, settings: Settings) -> Tile:
    batch, m, n, k = sizes = (product.batch, product.m, product.n, product.k)
    tile = decide(_fastest, *sizes, varies(*product.shape), split, settings.target)
    tile = choose(
        TILE,
        product.label,
        sizes,
        tile,
        lambda: _ranked(hint(batch), hint(m), hint(n), hint(k), split, settings.target),
    )
    # Without wgmma each warp loads all of B's fragments, so it should have more rows to use them on.
    return replace(tile, fragments=2) if settings.core == "mma" and tile.m == 128 and not split else tile


def count_pieces(product: Product, row_bytes: int, tile: Tile, settings: Settings) -> int:
    """Long sums in few tiles are cut up, to occupy more units. Only a relay makes adding them up cheap enough."""
    fits = same(product.batch, 1) and product.dtype == FLOAT and not varies(row_bytes) and row_bytes % 128 == 0
    if not (fits and has_relays(settings.target, settings.core) and settings.algorithm == "auto"):
        return 1
    tiles = ceil_div(product.m, tile.m) * ceil_div(product.n, tile.n)
    return decide(_pieces, tiles, row_bytes // 128, settings.target.compute_units)


def _pieces(tiles: int, steps: int, units: int) -> int:
    most = min(MOST_PIECES, units // tiles, steps // SHORTEST_PIECE) if steps >= LONG_SUM else 1
    return max((count for count in range(2, most + 1) if steps % count == 0), default=1)


@lru_cache(maxsize=4096)
def _fastest(batch: int, m: int, n: int, k: int, will_vary: bool, split: bool, target: Target) -> Tile:
    tiles = _ranked(batch, m, n, k, split, target)
    if not will_vary:
        return tiles[0]
    # Each tile is a program to build, so a layer keeps to a few.
    few = {_ranked(1, rows, n, k, split, target)[0] for rows in TYPICAL_ROWS}
    return next(tile for tile in tiles if tile in few)


def _ranked(batch: int, m: int, n: int, k: int, split: bool, target: Target) -> list[Tile]:
    costs, planes, steps = FLOAT_COSTS if split else HALF_COSTS, 1 + split, ceil_div(k, 32 if split else 64)

    def time(tile: Tile) -> float:
        share = math.ceil(batch * ceil_div(m, tile.m) * ceil_div(n, tile.n) / target.compute_units)
        area = tile.m * tile.n
        busy = steps * (costs.multiply * area + costs.fetch * (tile.m + tile.n)) + costs.finish * area
        rounds = math.ceil(share / tile.resident(tile.stages, planes, target))
        alone = share * busy + rounds * (costs.start + steps * costs.wait)
        count = batch * ceil_div(m, tile.m) * ceil_div(n, tile.n) / target.compute_units
        shared = count * (busy + (costs.start + steps * costs.wait) / tile.resident(tile.stages, planes, target))
        return alone + STREAMED * (shared - alone)

    tiles = FLOAT_TILES if split else HALF_TILES
    return sorted((tile for tile in tiles if tile.local_bytes(tile.stages, planes) < target.local_memory), key=time)

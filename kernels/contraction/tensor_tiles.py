"""Which tile a product gets on the tensor cores."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from .. import relay
from ..choices import Knob, choose
from ..language.sizes import ceil_div, decide, hint, same, varies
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
    pieces: int = 1  # that each sum is cut into, to occupy more units

    @property
    def threads(self) -> int:
        return self.m // self.fragments * 2

    def local_bytes(self, stages: int, planes: int) -> int:
        return stages * (self.m + planes * self.n) * 128

    def registers(self, planes: int) -> int:
        return self.fragments * self.n // 2 * planes + 64

    def resident(self, stages: int, planes: int, target: Target) -> int:
        """Groups that one compute unit should hold at once."""
        by_memory = (target.local_memory + 1024) // (self.local_bytes(stages, planes) + 2048)
        return max(1, min(by_memory, REGISTERS // (self.registers(planes) * self.threads)))


HALF_TILES = [
    Tile(192, 192, 4, overlap=1, persistent=True),
    Tile(128, 128, 3),
    Tile(128, 96, 3),
    Tile(128, 64, 3, persistent=True),
    Tile(64, 128, 4),
    Tile(64, 96, 4, overlap=1),
    Tile(64, 64, 4),
    Tile(64, 32, 8, overlap=1),
]
FLOAT_TILES = [
    Tile(192, 96, 4, persistent=True),
    Tile(128, 128, 4),
    Tile(128, 64, 3, persistent=True),
    Tile(128, 32, 4),
    Tile(64, 32, 3),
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
FEW_ROWS, LEG_FLOPS = 4096, 7e9  # a smaller product should fit in a relay; with few rows, so should one twice as large
# Float32 counts as this much more: it is three products at half the rate, and its best tiles do not fit in a relay.
SPLIT_WORK = 20
PIECES = (2, 3, 4, 6, 8)
ADDING, ADDING_ELEMENT = 2.0, 2.5e-6  # microseconds to add up pieces: once, and for each of their elements
# In a stream, other batches take the units that a tile leaves idle. That cost counts this much against a lone call's,
# from these rows and multiplications on.
CROWDED, CROWD_ROWS, CROWD_FROM = 0.7, 1024, 3e8


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    split: bool  # float32, in two planes
    may_cut: bool
    relays: bool
    target: Target

    @property
    def is_leg(self) -> bool:
        flops = 2 * self.batch * self.m * self.n * self.k * (SPLIT_WORK if self.split else 1)
        return self.relays and flops < LEG_FLOPS * (2 if self.m <= FEW_ROWS else 1)


def choose_tile(product: Product, split: bool, may_cut: bool, settings: Settings) -> Tile:
    """Only a relay makes it cheap enough to add up the pieces of sums that were cut."""
    sizes, relays = (product.batch, product.m, product.n, product.k), has_relays(settings.target, settings.core)
    may_cut &= relays and same(product.batch, 1) and not varies(product.k) and settings.algorithm == "auto"
    rest = split, may_cut, relays, settings.target
    tile = decide(_fastest, varies(*product.shape), *sizes, *rest)
    tile = choose(TILE, product.label, sizes, tile, lambda: _ranked(Problem._make((*map(hint, sizes), *rest)))[:8])
    # Without wgmma each warp loads all of B's fragments, so it should have more rows to use them on.
    return replace(tile, fragments=2) if settings.core == "mma" and tile.m == 128 and not split else tile


@lru_cache(maxsize=4096)
def _fastest(will_vary: bool, *facts: Any) -> Tile:
    problem = Problem(*facts)
    if not will_vary:
        return _ranked(problem)[0]
    rounded = problem._replace(m=max(64, 1 << (problem.m - 1).bit_length()))
    if problem.batch == 1 and problem.is_leg:  # all layers change tiles together, so that few sizes need a new relay
        return _ranked(rounded, True)[0]
    # Each tile is a program to build, so a layer keeps to a few.
    few = {_ranked(problem._replace(batch=1, m=rows))[0] for rows in TYPICAL_ROWS}
    tiles = _ranked(problem)
    return next((tile for tile in tiles if tile in few), tiles[0])


@lru_cache(maxsize=4096)
def _ranked(problem: Problem, is_leg: bool = False) -> list[Tile]:
    batch, m, n, k, split, may_cut, relays, target = problem
    costs, planes, step = FLOAT_COSTS if split else HALF_COSTS, 1 + split, 32 if split else 64

    def count(tile: Tile) -> float:
        """Groups for each compute unit."""
        return batch * tile.pieces * ceil_div(m, tile.m) * ceil_div(n, tile.n) / target.compute_units

    def time(tile: Tile) -> float:
        area, steps = tile.m * tile.n, ceil_div(k, step * tile.pieces)
        resident = tile.resident(tile.stages, planes, target)
        busy = steps * (costs.multiply * area + costs.fetch * (tile.m + tile.n)) + costs.finish * area
        waits, share = costs.start + steps * costs.wait, math.ceil(count(tile))
        alone = share * busy + math.ceil(share / resident) * waits
        crowded = CROWDED * (relays and not split and batch * m >= CROWD_ROWS and batch * m * n * k >= CROWD_FROM)
        adding = ADDING + ADDING_ELEMENT * tile.pieces * m * n if tile.pieces > 1 else 0
        return (1 - crowded) * alone + crowded * count(tile) * (busy + waits / resident) + adding

    tiles = [t for t in (FLOAT_TILES if split else HALF_TILES) if t.local_bytes(t.stages, planes) < target.local_memory]
    if is_leg or problem.is_leg:
        tiles = [tile for tile in tiles if tile.registers(planes) <= relay.REGISTERS]
    cut = (replace(tile, pieces=each) for tile in tiles for each in PIECES if may_cut and k % (each * step) == 0)
    return sorted([*tiles, *(tile for tile in cut if count(tile) <= 1)], key=time)

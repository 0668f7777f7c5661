"""Which tile a product gets on the tensor cores."""

from dataclasses import dataclass

from ..language.sizes import ceil_div, estimate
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
    cached: bool = False

    @property
    def threads(self) -> int:
        return self.m // self.fragments * 2

    def local_bytes(self, stages: int, planes: int) -> int:
        return stages * (self.m + planes * self.n) * 128 + 1024

    def resident(self, stages: int, planes: int, target: Target) -> int:
        """Groups that one compute unit should hold at once."""
        registers = self.fragments * self.n // 2 * planes + (60 if planes == 1 else 96)
        by_memory = (target.local_memory + 1024) // (self.local_bytes(stages, planes) + 1024)
        return max(1, min(by_memory, REGISTERS // (registers * self.threads)))


HALF_TILES = [Tile(128, 128, 3), Tile(128, 64, 4), Tile(128, 32, 4), Tile(64, 64, 4), Tile(64, 32, 8)]
FLOAT_TILES = [Tile(128, 128, 4), Tile(128, 64, 3), Tile(128, 32, 4), Tile(64, 32, 6)]


def choose_tile(product: Product, split: bool, settings: Settings) -> Tile:
    batch, m, n = map(estimate, product.shape)
    target = settings.target

    def time(tile: Tile) -> float:
        waves = ceil_div(batch * ceil_div(m, tile.m) * ceil_div(n, tile.n), target.compute_units)
        return waves * (tile.m + tile.n + tile.m * tile.n / 64)

    tiles = FLOAT_TILES if split else HALF_TILES
    return min((tile for tile in tiles if tile.local_bytes(tile.stages, 1 + split) <= target.local_memory), key=time)

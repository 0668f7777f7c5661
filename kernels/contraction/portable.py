"""The core for any GPU: OpenCL 1.2, tiles in local memory, and every element type."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..builder import Job, Kernel
from ..choices import Knob, choose
from ..language.expression import variable, vector_variable
from ..language.sizes import ceil_div, decide, hint, rough, round_up, static_factor
from ..language.tensor import Packed, Tensor
from ..language.types import c_type, register_type
from ..language.views import pad
from ..launch import Launch
from ..target import Settings, Target
from .operands import operand_type, unchanged
from .product import Product, Tiled


@dataclass(frozen=True)
class Tile:
    """A group's share of the result, and each work item's share of that."""

    m: int
    n: int
    k: int
    item_m: int
    item_n: int
    teams: int = 1  # that share each slice of K, and add their sums through local memory

    @property
    def threads(self) -> int:
        return self.m // self.item_m * (self.n // self.item_n) * self.teams

    def local_bytes(self, itemsize: int) -> int:
        return 2 * self.k * (self.m + 4 + self.n) * itemsize


# Each with its speed on a large product, relative to the first.
TILES = {
    Tile(128, 128, 16, 8, 8): 1.0,
    Tile(128, 64, 16, 8, 8): 0.9,
    Tile(128, 32, 16, 8, 4): 0.65,
    Tile(64, 64, 16, 4, 4): 0.55,
    Tile(32, 32, 16, 4, 4): 0.35,
    Tile(16, 16, 8, 4, 4): 0.1,
    Tile(4, 4, 4, 4, 4): 0.001,
}
# For few outputs and a long K, largest first. Their sums fit in the slices of B: teams * m <= 2 * k.
SPLIT_TILES = [Tile(32, 32, 64, 4, 4, teams=4), Tile(16, 32, 64, 4, 4, teams=8), Tile(4, 4, 8, 4, 4, teams=2)]
SHALLOWEST_SPLIT = 256
SMALL_TILE = 32 * 32
TILE = Knob("portable tile", 1)


def choose_tile(product: Product, settings: Settings) -> Tile:
    batch, m, n, k = sizes = (product.batch, product.m, product.n, product.k)
    rest = register_type(product.dtype).itemsize, settings.algorithm, settings.target
    tile = decide(_fastest, *map(rough, sizes), *rest)
    return choose(TILE, product.label, sizes, tile, lambda: _ranked(hint(batch), hint(m), hint(n), hint(k), *rest))


def _fastest(batch: int, m: int, n: int, k: int, itemsize: int, algorithm: str, target: Target) -> Tile:
    return _ranked(batch, m, n, k, itemsize, algorithm, target)[0]


def _ranked(batch: int, m: int, n: int, k: int, itemsize: int, algorithm: str, target: Target) -> list[Tile]:
    def fitting(tiles: Iterable[Tile]) -> list[Tile]:
        return [
            t for t in tiles if t.threads <= target.max_group_size and t.local_bytes(itemsize) <= target.local_memory
        ]

    def waves(tile: Tile) -> float:
        return batch * ceil_div(m, tile.m) * ceil_div(n, tile.n) / target.compute_units

    tiles, splits = fitting(TILES), fitting(SPLIT_TILES)
    if algorithm == "large_tile":
        return tiles[:1]
    if algorithm == "small_tile":
        return [tile for tile in tiles if tile.m * tile.n <= SMALL_TILE]
    # With so few groups, a GPU would mostly wait for each slice in turn. Teams wait for several at once.
    starved = bool(splits) and target.kind == "gpu" and k >= SHALLOWEST_SPLIT and waves(splits[0]) <= 2
    splits = [tile for tile in splits if tile.threads == splits[0].threads]
    splits.sort(key=lambda tile: math.ceil(waves(tile)) * (tile.m + tile.n))
    tiles.sort(key=lambda tile: math.ceil(waves(tile)) * tile.m * tile.n / TILES[tile])
    if splits and algorithm == "split_k":
        return splits
    return splits + tiles if algorithm == "auto" and starved else tiles


def prepare(product: Product, settings: Settings) -> Tensor:
    a, b = product.operands
    tile = choose_tile(product, settings)
    depth = round_up(product.k, tile.k)
    dtype = operand_type(a, b, settings)
    a, b = pad(a, (product.batch, product.m, depth)), pad(b, (product.batch, depth, round_up(product.n, 4)))
    return PortableProduct(product, a, Packed(b.shape, dtype, unchanged, [b]) if b.known else b, tile)


class PortableProduct(Tiled):
    def __init__(self, product: Product, a: Tensor, b: Tensor, tile: Tile) -> None:
        super().__init__(product, a, b)
        self.tile = tile

    def generate(self, job: Job) -> list[Launch]:
        kernel, tile, (a, b) = Kernel(job), self.tile, self.operands
        _, depth, padded_n = b.shape
        batch, m = variable("batch", self.batch), variable("m", self.m)
        kernel.define(
            "load_a", "int batch, int m, int k", kernel.element(a, (batch, m, vector_variable("k", depth, 4))), 4
        )
        along_k = b.from_packed and b.order[-1] == 1  # as packed words run
        at = (
            batch,
            vector_variable("k", depth, 4 if along_k else 1),
            vector_variable("n", padded_n, 1 if along_k else 4),
        )
        kernel.define("load_b", "int batch, int k, int n", kernel.element(b, at), 4)
        ragged = static_factor(self.n) % 4 != 0
        kernel.define_epilogue(
            "int batch, int m, int n",
            lambda width: (batch, m, vector_variable("n", self.n, width)),
            [4, 1][: 1 + ragged],
        )
        constants: dict[str, int | str] = {"M": self.m, "N": self.n, "K": depth, "PADDED_N": padded_n}
        constants |= {
            "TILE_M": tile.m,
            "TILE_N": tile.n,
            "TILE_K": tile.k,
            "ITEM_M": tile.item_m,
            "ITEM_N": tile.item_n,
            "TEAMS": tile.teams,
        }
        constants |= {"value_t": c_type(self.dtype), "vector_t": c_type(self.dtype, 4)}
        groups = self.batch * ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n)
        variant = f"portable {tile.m}x{tile.n}" + f" split-K {tile.teams}" * (tile.teams > 1)
        return [
            kernel.launch(
                "contraction/portable.cl",
                [groups],
                [tile.threads],
                constants,
                flops=self.flops,
                variant=variant,
                ragged=ragged,
                b_along_k=along_k,
            )
        ]

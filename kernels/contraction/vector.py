"""The core for CPUs: a register tile of native vectors, packed panels of weights, and no barriers."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from ..builder import Job, Kernel, address_in
from ..choices import Knob, choose
from ..language.expression import ZERO, Expr, Index, terms_of, unaligned_variable, variable, vector_variable
from ..language.sizes import ceil_div, derive, hint, rough, round_up, same, static_factor, varies
from ..language.tensor import Copy, Packed, Tensor
from ..language.types import FLOAT, HALF, INT32, DType, c_type, register_type
from ..language.views import pad, permute, reshape
from ..launch import Array, Launch
from ..precision import stored_type
from ..quantized.matrix import packed_in
from ..quantized.shorts import Shorts, as_shorts
from ..statements import first_of_run
from ..target import Settings
from . import pairing
from .operands import operand_type, run_length
from .product import Product, Tiled
from .rows import define_rows

PANEL_BYTES = 40 << 10  # a slice of one panel stays in the first cache
BLOCK_BYTES = 384 << 10  # and a work item's sums, or all of a small B, in the second
BLOCK_ROWS = 108  # enough that a panel takes longer to use than to fetch
STREAMED_ROWS = 24  # with a small B, short blocks read and write memory in order
TURNED_ROWS = 96  # whole squares of vectors, and several cache lines of each column
TILE, BLOCK = Knob("vector tile", 1), Knob("rows of a block", 2, "vector")
MIN_PAIRED = 96  # of K and N; below it, balancing the rows costs more than pairing saves


@dataclass(frozen=True)
class Tile:
    """The sums that are held in registers."""

    rows: int
    vectors: int


# Each with its speed relative to the best plain one. AVX-512 has 32 registers, and AVX2 has 16.
WIDE_TILES = {Tile(6, 4): 1.0, Tile(8, 3): 0.99, Tile(4, 5): 0.97, Tile(12, 2): 0.95, Tile(12, 1): 0.8}
NARROW_TILES = {Tile(6, 2): 1.0, Tile(10, 1): 0.8}
PAIRED_TILES = {Tile(8, 2): 1.3, Tile(6, 3): 1.27}


@dataclass(frozen=True)
class Layout:
    """How B is cut up. It does not depend on M, so that every batch size shares one copy of the weights."""

    tile: Tile
    width: int
    slice_depth: int
    paired: bool
    shorts: Shorts | None  # each lane takes two small integers at a time

    @property
    def panel(self) -> int:
        return self.tile.vectors * self.width


def plain_tiles(width: int) -> dict[Tile, float]:
    return WIDE_TILES if width == 16 else NARROW_TILES


def choose_layout(product: Product, packed_as: DType | None, settings: Settings) -> Layout:
    native, n = settings.target.native_width, product.n
    width = native * 4 // register_type(product.dtype).itemsize
    shorts = as_shorts(product)
    if varies(n):  # each tile is another program, so there are only two
        n = width if n <= width else 16 * width
    pays = settings.algorithm == "auto" and settings.target.spare_adders and min(hint(product.k), n) >= MIN_PAIRED
    can_pair = packed_as is not None and packed_as == FLOAT and product.k % width == 0 and product.k >= 3 * width
    paired = can_pair and (pays or settings.algorithm == "paired")
    speeds = PAIRED_TILES | plain_tiles(native)

    def ranked(*tables: dict[Tile, float]) -> list[Tile]:
        return sorted(chain(*tables), key=lambda tile: round_up(n, tile.vectors * width) / speeds[tile])

    own = PAIRED_TILES if paired else plain_tiles(native)
    other = plain_tiles(native) if paired and settings.algorithm == "auto" else {}
    tile = choose(TILE, product.label, (*product.shape, product.k), ranked(own)[0], lambda: ranked(own, other))
    paired = tile in PAIRED_TILES

    deepest = min(512, PANEL_BYTES // (tile.vectors * native * 4)) // width * width * (2 if shorts else 1)
    if varies(product.k):
        depth = deepest
    elif product.k <= 3 * deepest // 2:
        depth = product.k
    else:
        step = 3 * width if paired else width
        depth = round_up(ceil_div(product.k, ceil_div(product.k, deepest // step * step)), step)
    return Layout(tile, width, depth, paired, shorts)


def _pack(b: Array, layout: Layout, dtype: DType, length: int) -> Array:
    """[batch, K, N] as [batch, panels, K, layout.panel], or as `pairing` has it."""
    batch, depth, n = b.shape
    whole, rest = divmod(n, layout.panel)
    packed = np.zeros((batch, length), dtype)
    for matrix, out in zip(b, packed, strict=True):
        shape = (whole + bool(rest), depth, layout.panel)
        panels = np.zeros(shape, dtype) if layout.paired else out.reshape(shape)
        panels[:whole] = matrix[:, : n - rest].reshape(depth, whole, layout.panel).swapaxes(0, 1)
        panels[whole:, :, :rest] = matrix[:, n - rest :]
        if layout.paired:
            pairing.pair_up(panels, out, layout.slice_depth, layout.width)
    return packed


def prepare(product: Product, settings: Settings) -> Tensor:
    a, b = product.operands
    dtype = operand_type(a, b, settings)
    layout = choose_layout(product, dtype if b.known else None, settings)
    if b.known:
        rows = pairing.panel_rows(product.k, layout.slice_depth) if layout.paired else product.k
        length = rows * round_up(product.n, layout.panel) + layout.paired * pairing.header_length(
            product.k, layout.width
        )
        return VectorProduct(
            product, a, Packed((product.batch, length), dtype, _pack, [b], layout, dtype, length), layout
        )
    if (
        rough(product.m) <= 4 * BLOCK_ROWS
        or 4 * rough(product.k) * product.n <= BLOCK_BYTES
        or packed_in(b) is not None
        or layout.shorts
    ):
        return VectorProduct(product, a, b, layout)
    # Every block of rows would gather the panels again, so a kernel of its own does it once.
    batch, depth, count = product.batch, product.k, ceil_div(product.n, layout.panel)
    panels = reshape(pad(b, (batch, depth, count * layout.panel)), (batch, depth, count, layout.panel))
    return VectorProduct(product, a, Copy(permute(panels, (0, 2, 1, 3)), stored=dtype), layout)


@lru_cache(maxsize=4096)
def _blocks(
    count: int, tiles: int, panels: int, limits: tuple[int, int], cores: int, layout: Layout
) -> tuple[int, int]:
    """Into how many blocks to cut the tiles and the panels of each of `count` products, to keep all cores busy."""

    def cycles(blocks: tuple[int, int]) -> float:
        down, across = blocks
        rows, columns = tiles / down * layout.tile.rows, ceil_div(panels, across) * layout.panel
        each = rows * columns / (2 * layout.width) + rows * 0.3 + columns * 0.15  # multiply, copy A, fetch B
        return each * (ceil_div(count * down * across, cores) + 0.1 * (cores > 1))  # a core may start late

    def choices(total: int, limit: int) -> list[int]:
        least = ceil_div(total, limit)
        return sorted({min(total, each) for step in range(2 * cores) for each in (least + step, least * (step + 1))})

    return min(((d, a) for d in choices(tiles, limits[0]) for a in choices(panels, limits[1])), key=cycles)


def _divide(
    axis: int, rows: int, batch: int, m: int, n: int, limits: tuple[int, int], cores: int, layout: Layout
) -> int:
    """The number of blocks down, or across. `m` may be up to twice the true `rows`, which would halve every block."""
    down, across = _blocks(batch, ceil_div(m, layout.tile.rows), ceil_div(n, layout.panel), limits, cores, layout)
    if m != rows and down > 4 * cores:
        down = round_up(ceil_div(rows, layout.tile.rows * limits[0]), cores)
    return (down, across)[axis]


class VectorProduct(Tiled):
    """B is either [batch, K, N] or, with any other rank, already in panels."""

    def __init__(self, product: Product, a: Tensor, b: Tensor, layout: Layout) -> None:
        super().__init__(product, a, b)
        self.k, self.layout = product.k, layout

    def generate(self, job: Job) -> list[Launch]:
        kernel, layout, b = Kernel(job), self.layout, self.operands[1]
        tile, width, packed = layout.tile, layout.width, b.rank != 3
        weight_type = stored_type(b, job.settings)
        batch, m = variable("batch", self.batch), variable("m", self.m)
        shorts = layout.shorts
        scalar = INT32 if shorts else register_type(self.dtype)
        convert = shorts.of_a if shorts else lambda value: value
        constants, run_width = define_rows(kernel, self.operands[0], layout.slice_depth, width, convert)
        if varies(self.n):
            tails = [1] * (static_factor(self.n) % width != 0)
        else:
            tails = [each for each in (8, 4, 2, 1) if self.n % width & each]
        if not packed:
            for name, lanes in [("load_b", width)] + [("load_b_single", 1)] * bool(tails):
                at = (batch, variable("k", self.k), vector_variable("n", self.n, lanes))
                value = shorts.of_b(kernel, b, at) if shorts else kernel.element(b, at)
                kernel.define(name, "int batch, int k, int n", value, lanes)
        elif weight_type == HALF:
            kernel.include("half", FLOAT, width)

        turned = self._define_epilogue(kernel, batch, m, tails, scalar)

        streams = packed and math.prod(b.shape[1:]) * weight_type.itemsize <= BLOCK_BYTES
        one_slice = same(self.k, layout.slice_depth)
        rows = TURNED_ROWS if turned else STREAMED_ROWS if streams else BLOCK_ROWS * (2 if shorts else 1)
        max_tiles = choose(BLOCK, job.group.label, (*self.shape, self.k), rows, lambda: (48, 216, 108, 24)) // tile.rows
        max_panels = 1 << 30 if one_slice else BLOCK_BYTES // (scalar.itemsize * max_tiles * tile.rows * layout.panel)
        # Where a size varies these are arguments, so nothing is traced or built again.
        given = self.m, *map(rough, self.shape), (max_tiles, max_panels), job.settings.target.compute_units, layout
        down, across = (derive(_divide, axis, *given) for axis in (0, 1))
        constants |= {"M": self.m, "N": self.n, "K": self.k, "DOWN": down, "ACROSS": across}
        constants |= {"ROWS": tile.rows, "VECTORS": tile.vectors, "SLICE": layout.slice_depth, "ONE_SLICE": one_slice}
        constants |= {"MAX_TILES": max_tiles, "MAX_PANELS": 1 if one_slice else max_panels}
        if packed:
            constants["WEIGHTS"] = kernel.pointer(b)
        # The inner loop has room to prefetch one thing: the next weights or, if those stay in cache, the next rows.
        first = kernel.element(self.operands[0], (batch, m, ZERO))
        dense = first.kind == "read" and same(terms_of(first.args[0])[0].get(m, 0), self.k)
        if streams and dense and same(run_length(self.operands[0]), self.k):
            kernel.define("row_start", "int batch, int m", first.args[0])
            constants["A"], fetches = first.data[0], "rows"
        else:
            # Without AVX-512 a step reads one cache line, which the hardware follows. Asking as well only slows it.
            outruns_hardware = job.settings.target.native_width == 16
            fetches = "weights" if packed and outruns_hardware and not (streams and same(self.batch, 1)) else ""
        launch = kernel.launch(
            "contraction/vector.cl",
            [self.batch * down * across],
            [1],
            constants,
            flops=self.flops,
            variant=f"vector {tile.rows}x{layout.panel}{' paired' * layout.paired}{' int16' * bool(shorts)}",
            width=width,
            run_width=run_width,
            tails=tuple(tails),
            packed=packed,
            half_weights=packed and weight_type == HALF,
            paired=layout.paired,
            shorts=bool(shorts),
            scalar=c_type(scalar),
            row_type="short" if shorts else c_type(scalar),
            fetches=fetches,
            turned=turned,
        )
        return [launch]

    def _define_epilogue(self, kernel: Kernel, batch: Expr, m: Expr, tails: list[int], scalar: DType) -> bool:
        """True if its vectors run along M, because the result lies that way, as planes of channels do."""
        root, width, parameters = kernel.group.root, self.layout.width, "int batch, int m, int n"
        from_sums = partial(self.layout.shorts.result, kernel, self.operands[1]) if self.layout.shorts else None

        def along_n(lanes: int) -> Index:
            return batch, m, vector_variable("n", self.n, lanes)

        def along_m(lanes: int) -> Index:
            return batch, unaligned_variable("m", self.m, lanes), variable("n", self.n)

        at = kernel.root_index(along_n(width if varies(self.n) or self.n >= width else max(tails)))
        innermost = [at[axis] for axis in root.order if not same(root.shape[axis], 1)][-1:]
        address = address_in(root, at)
        scatters = address.lanes and first_of_run(address) is None and any(m in set(each.walk()) for each in innermost)
        if scatters and not kernel.settings.images and (varies(self.m) or self.m >= width):
            kernel.include("transpose", scalar, width)
            kernel.define_epilogue(parameters, along_m, [width, 1], from_sums)
            return True
        kernel.define_epilogue(parameters, along_n, [width, *tails], from_sums)
        kernel.define_epilogue_prefetch(parameters, along_n(width), m)
        return False

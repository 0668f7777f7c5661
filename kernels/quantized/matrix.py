"""A matrix of packed integers on the device. Every kernel reads it through `PackedMatrix.element`.

Codes fill 32-bit words along K, lowest bits first. Three-bit codes take a nibble each, and the spare bits of
three words hold a fourth. For a CPU, rows are interleaved in panels, so that a vector runs across them.
"""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from ..language.expression import TRUE, Expr, Index, constant
from ..language.formula import Fetch
from ..language.functions import Function, bitwise_and, bitwise_or, equal, shift_left, shift_right, where
from ..language.sizes import ceil_div, round_up, surely_nonnegative
from ..language.tensor import Packed, Tensor, in_order
from ..language.types import FLOAT, HALF, INT32, DType, is_float
from ..language.views import View
from ..launch import Array
from .arrived import gather_integers
from .fitting import quantize

EVERY_NIBBLE = 0x11111111
# A GPU converts integers to floats far more slowly than it does this.
_small_to_float = Function("small_to_float", "as_float{n}({0} | 0x4B000000) - 0x1p23f", np.float32, result=FLOAT)


@dataclass(frozen=True)
class Packing:
    bits: int
    block: int  # values of a row that share a scale
    panel: int  # rows that are interleaved
    span: int = 1  # rows that share their scales
    scale_type: DType = HALF
    zero_type: DType = HALF
    fitted: bool = True  # quantised by us, and so with a gain for each row

    @property
    def slot(self) -> int:
        """Bits from one code of a word to the next."""
        return 4 if self.bits == 3 else self.bits

    @property
    def chunk(self) -> int:
        """Codes in four words. Rows are padded to a multiple of this."""
        return 128 // self.slot


def pack_words(codes: Array, packing: Packing) -> Array:
    rows, depth = codes.shape
    padded = np.zeros((rows, round_up(depth, packing.chunk)), np.uint8)
    padded[:, :depth] = codes
    each = 8 // packing.slot
    packed = np.ascontiguousarray(padded[:, ::each])
    for place in range(1, each):
        packed |= padded[:, place::each] << place * packing.slot
    words = packed.view("<u4")
    if packing.bits == 3:
        fours, bit = words.reshape(rows, -1, 4), np.arange(3, dtype=np.uint32)
        words = (fours[..., :3] | (fours[..., 3:] >> bit & EVERY_NIBBLE) << 3).reshape(rows, -1)
    return words.view(np.int32)


@dataclass
class _Arrays:
    lock: threading.Lock = field(default_factory=threading.Lock)
    made: list[Array] | None = None


# Packing takes long and serves every trace, so its result is kept with the model's array.
_kept: WeakKeyDictionary[Tensor, dict[int, _Arrays]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Recipe:
    key: Hashable
    packing: Packing
    source: Tensor = field(compare=False)

    @property
    def tables(self) -> list[tuple[int, int, DType]]:
        """The rows, columns and type of the words, the scales, the zero points and the gains."""
        (rows, depth), packing = self.source.shape, self.packing
        depth = round_up(depth, packing.chunk)
        blocks = (
            ceil_div(rows, packing.span),
            1 if self.source.shape[1] <= packing.block else ceil_div(depth, packing.block),
        )
        tables = [
            (rows, depth * packing.bits // 32, INT32),
            (*blocks, packing.scale_type),
            (*blocks, packing.zero_type),
        ]
        return tables + [(rows, 1, FLOAT)] * packing.fitted

    def table(self, number: int) -> Array:
        largest = max((node for node in in_order([self.source]) if not node.operands), key=lambda node: node.size)
        kept = _kept.setdefault(largest, {}).setdefault(hash(self), _Arrays())
        with kept.lock:
            kept.made = kept.made or self._make()
        return kept.made[number]

    def _make(self) -> list[Array]:
        packing, panel = self.packing, self.packing.panel
        if packing.fitted:
            found = quantize(self.source.array(), packing.bits, packing.block)
        else:
            found = gather_integers(self.source, packing.span, packing.block)
        arrays = pack_words(found.codes, packing), found.scales, found.zeros, found.gains
        made = []
        for (rows, columns, dtype), array in zip(self.tables, arrays, strict=False):
            assert array is not None
            padded = np.zeros((round_up(rows, panel), columns), dtype)
            padded[:rows, : array.shape[1]] = array
            made.append(np.ascontiguousarray(padded.reshape(-1, panel, columns).swapaxes(1, 2)))
        return made


class PackedMatrix(Tensor):
    """The constant `source`, [rows, K], unpacked by whichever kernel reads it. It is never stored as it is."""

    inline = True
    keeps_rounding = False

    def __init__(self, source: Tensor, packing: Packing, fits_half: bool, fused: bool = True) -> None:
        recipe, panel = _Recipe(source.key, packing, source), packing.panel
        tables = [
            Packed((ceil_div(rows, panel), columns, panel), dtype, _Recipe.table, [], recipe, number)
            for number, (rows, columns, dtype) in enumerate(recipe.tables)
        ]
        super().__init__(source.shape, source.dtype, tables)
        self.packing, self.fits_half, self.fused = packing, fits_half, fused
        self.from_packed = True

    def parameters(self) -> Hashable:
        return self.packing, self.fused

    def _read(self, table: int, row: Expr, column: Expr, fetch: Fetch, guard: Expr) -> Expr:
        panel = self.packing.panel
        return fetch(self.operands[table], (row // panel, column, row % panel), guard)

    def word(self, row: Expr, column: Expr, fetch: Fetch, guard: Expr = TRUE) -> Expr:
        """A word of codes, `packing.slot` bits apart."""
        if self.packing.bits != 3:
            return self._read(0, row, column, fetch, guard)
        first, place = column // 4 * 3, column % 4
        words = [self._read(0, row, first + each, fetch, guard) for each in range(3)]
        low, middle, high = (bitwise_and(shift_right(word, 3), EVERY_NIBBLE) for word in words)
        value = bitwise_or(low, bitwise_or(shift_left(middle, 1), shift_left(high, 2)))
        for number, word in enumerate(words):
            value = where(equal(place, number), bitwise_and(word, 7 * EVERY_NIBBLE), value)
        return value

    def range_of(self, row: Expr, k: Expr, fetch: Fetch, guard: Expr = TRUE) -> tuple[Expr, Expr]:
        """The scale and the zero point of a value."""
        packing = self.packing
        at = (
            row // packing.span if packing.span < self.shape[0] else constant(0),
            k // packing.block if packing.block < self.shape[1] else constant(0),
        )
        return self._read(1, *at, fetch, guard), self._read(2, *at, fetch, guard)

    def gain(self, row: Expr, fetch: Fetch, guard: Expr = TRUE) -> Expr:
        return self._read(3, row, constant(0), fetch, guard) if self.packing.fitted else constant(1, FLOAT)

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        (row, k), packing = index, self.packing
        extents = round_up(self.shape[0], packing.panel), round_up(self.shape[1], packing.chunk)
        if packing.span == 1 and all(map(_stays_below, index, extents)):
            guard = TRUE  # reading the padding does no harm, and a guard might split the vector
        each = 32 // packing.slot
        word = self.word(row, k // each, fetch, guard)
        code = bitwise_and(shift_right(word, k % each * packing.slot), 2**packing.slot - 1)
        scale, zero = self.range_of(row, k, fetch, guard)
        if not is_float(self.dtype):
            return code - zero.astype(INT32)
        steps = (code.astype(FLOAT) if packing.panel > 1 else _small_to_float(code)) - zero
        return steps * (scale * self.gain(row, fetch, guard) if packing.fitted else scale)


def _stays_below(index: Expr, limit: int) -> bool:
    bounds = index.bounds
    return bounds is not None and surely_nonnegative(bounds[0]) and surely_nonnegative(limit - 1 - bounds[1])


def packed_in(x: Tensor) -> PackedMatrix | None:
    """The matrix that `x` is a view of, if it is to be unpacked by the kernel that reads `x`."""
    while x.from_packed and isinstance(x, View):
        x = x.operands[0]
    return x if isinstance(x, PackedMatrix) and x.fused else None

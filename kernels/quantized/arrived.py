"""Weights that a model holds quantised, and their integers as a product sees them through views."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import numpy as np

from ..language.expression import TRUE, Expr, Index, constant, variables, vector_variable
from ..language.sizes import round_up
from ..language.tensor import Constant, Shape, Tensor
from ..language.types import FLOAT, HALF, HALF_MAX, DType, is_float
from ..language.views import Concatenation, View
from ..launch import Array
from .fitting import Quantized


class Dequantized(Tensor):
    """(codes - zero) * scale, of constants. An entry of `scale` and `zero` covers `blocks[axis]` codes on each axis.

    It folds like any constant, but products and lookups take it apart and keep its integers.
    """

    foldable = True

    def __init__(
        self,
        codes: Tensor,
        scale: Tensor,
        zero: Tensor,
        blocks: Shape,
        bits: int,
        dtype: DType,
        is_integer: bool = False,
    ) -> None:
        super().__init__(codes.shape, dtype, [codes, scale, zero])
        self.blocks, self.bits = blocks, bits
        self.is_integer = is_integer  # it stands for integers, whose sums half precision would round
        self.bias = 0 if codes.dtype.name.startswith("u") else 2 ** (bits - 1)  # makes the codes unsigned

    def parameters(self) -> Hashable:
        return self.blocks, self.bits, self.is_integer

    def spread(self, table: Array) -> Array:
        """An entry for each code."""
        for axis, (block, size) in enumerate(zip(self.blocks, self.shape, strict=True)):
            if block > 1 and table.shape[axis] > 1:
                table = np.repeat(table, block, axis)[(slice(None),) * axis + (slice(size),)]
        return np.broadcast_to(table, self.shape)

    def fold(self, *arrays: Array) -> Array:
        codes, scale, zero = (array.astype(FLOAT) for array in arrays)
        return np.asarray((codes - self.spread(zero)) * self.spread(scale)).astype(self.dtype, copy=False)


def sources_of(x: Tensor) -> list[Dequantized]:
    """The quantised weights that a constant only rearranges; none if there is more to it."""
    if isinstance(x, Dequantized):
        return [x]
    if not x.known or not (isinstance(x, Concatenation) or (isinstance(x, View) and not x.fill)):
        return []
    parts = [sources_of(operand) for operand in x.operands]
    return list(dict.fromkeys(source for part in parts for source in part)) if all(parts) else []


def table_types(sources: Sequence[Dequantized]) -> tuple[DType, DType]:
    """The narrowest types that hold their scales and their zero points exactly."""
    halves = all(source.operands[1].dtype == HALF for source in sources)
    return HALF if halves else FLOAT, FLOAT if any(is_float(source.operands[2].dtype) for source in sources) else HALF


def suits_half(source: Dequantized) -> bool:
    return not source.is_integer and float(np.abs(source.operands[1].array()).max()) * 2**source.bits <= HALF_MAX


def block_along(x: Tensor, axis: int) -> int:
    """How many neighbours on an axis of `x` always share their scale."""
    size = x.shape[axis]
    given = {block for source in sources_of(x) for block in source.blocks}
    for block in sorted({size, *given, *(1 << power for power in range(1, 11))}, reverse=True):
        index = [*variables(x.shape)]
        index[axis] = vector_variable("k", round_up(size, block), block)
        if block <= size and not _scale_varies(x, tuple(index)):
            return block
    return 1


def _scale_varies(x: Tensor, index: Index) -> bool:
    places: list[Expr] = []

    @cache
    def fetch(node: Tensor, index: Index, guard: Expr) -> Expr:
        if isinstance(node, Dequantized):
            axes = zip(index, node.blocks, node.shape, strict=True)
            places.extend(at // block for at, block, size in axes if block < size)
        elif isinstance(node, Concatenation):
            ends = np.cumsum([node.operands[part].shape[node.axis] for part in node.parts])
            places.extend(index[node.axis] < int(end) for end in ends[:-1])
        if not isinstance(node, Dequantized):
            node.element(index, fetch, TRUE)
        return constant(0, node.dtype)

    fetch(x, index, TRUE)
    return any(place.lanes for place in places)


def _in_place_of_weights(x: Tensor, values: Callable[[Dequantized], Array]) -> Tensor:
    """The same views, of other values."""
    if isinstance(x, Dequantized):
        return Constant(values(x))
    twin = copy.copy(x)
    twin.operands = tuple(_in_place_of_weights(operand, values) for operand in x.operands)
    twin.dtype = twin.operands[0].dtype
    return twin


def gather_integers(x: Tensor, span: int, block: int) -> Quantized:
    """The codes of a matrix, with a scale and a zero point for each `span` rows and `block` columns."""
    sources = sources_of(x)
    # Every table entry gets a number, and the numbers go through the views. Padding leaves 0.
    firsts = dict(zip(sources, np.cumsum([1, *(source.operands[1].size for source in sources)]), strict=False))

    def numbered(source: Dequantized) -> Array:
        table = source.operands[1]
        return source.spread(
            np.arange(firsts[source], firsts[source] + table.size, dtype=np.int32).reshape(table.shape)
        )

    def unsigned(source: Dequantized) -> Array:
        return np.asarray(source.operands[0].array().astype(np.uint8) + np.uint8(source.bias))

    def joined(operand: int, shift: bool) -> Array:
        tables = (each.operands[operand].array().astype(FLOAT).ravel() + shift * each.bias for each in sources)
        return np.concatenate([np.zeros(1, FLOAT), *tables])

    numbers, codes = (_in_place_of_weights(x, values).array() for values in (numbered, unsigned))
    chosen = np.maximum.reduceat(numbers, np.arange(0, x.shape[1], block), 1)
    chosen = np.maximum.reduceat(chosen, np.arange(0, x.shape[0], span), 0)
    scales, zeros = joined(1, shift=False)[chosen], joined(2, shift=True)[chosen]
    if not numbers.all():
        rows, columns = np.nonzero(numbers == 0)
        codes = codes.copy()
        codes[rows, columns] = zeros[rows // span, columns // block]
    return Quantized(codes, scales, zeros)

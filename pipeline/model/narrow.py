"""Computes only the rows of a product that some output depends on.

A classifier that reads one token needs its last layers for that token alone. So slices move towards the inputs,
through whatever treats rows apart, for as long as every reader of a node wants the same rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.contraction.product import Product
from ..kernels.language.sizes import exact_quotient, same
from ..kernels.language.tensor import Map, Shape, Tensor, current_label, in_order
from ..kernels.language.views import Permute, Reshape, Slice, narrow, permute, replace, reshape
from ..kernels.reduce import Reduce


class Rows(NamedTuple):
    """Along `axis`, `length` positions from `start` in every `period`."""

    axis: int
    period: int
    start: int
    length: int

    def shape_of(self, x: Tensor) -> Shape:
        return replace(x.shape, self.axis, x.shape[self.axis] // self.period * self.length)

    def take(self, x: Tensor) -> Tensor:
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        periods = reshape(x, (*before, x.shape[self.axis] // self.period, self.period, *after))
        return reshape(narrow(periods, self.axis + 1, self.start, self.length), self.shape_of(x))


def drop_unread_rows(outputs: Sequence[Tensor]) -> list[Tensor]:
    nodes = [node for node in in_order(outputs, lambda node: not node.known) if not node.known]
    wanted: dict[Tensor, Rows | None] = dict.fromkeys(outputs)  # None for all of it
    passed: dict[Tensor, list[Rows | None]] = {}  # what a node that can be narrowed wants of each operand
    for node in reversed(nodes):
        rows = wanted[node]
        wants = _of_slice(node) if isinstance(node, Slice) else _of_operands(node, rows) if rows else None
        if wants:
            passed[node] = wants
        for operand, want in zip(node.operands, wants or [None] * len(node.operands), strict=True):
            wanted[operand] = want if _agree(wanted.get(operand, want), want) else None

    whole: dict[Tensor, Tensor] = {}
    narrowed: dict[Tensor, Tensor] = {}
    for node in nodes:
        operands, rows = [whole.get(operand, operand) for operand in node.operands], wanted[node]
        follows = any(operand in narrowed for operand in node.operands)
        current_label.set(node.label)
        if isinstance(node, Slice) and follows:
            whole[node] = narrowed[node.operands[0]]
        elif rows and node in passed and (follows or isinstance(node, Product)):
            parts = [
                narrowed[old] if old in narrowed else want.take(new) if want else new
                for old, new, want in zip(node.operands, operands, passed[node], strict=True)
            ]
            narrowed[node] = _rebuilt(node, parts, rows)
        else:
            whole[node] = node.with_operands(operands)
    return [whole.get(output, output) for output in outputs]


def _agree(a: Rows | None, b: Rows | None) -> bool:
    return a is not None and b is not None and all(map(same, a, b))


def _of_slice(node: Slice) -> list[Rows | None] | None:
    source = node.operands[0].shape
    axes = [axis for axis, size in enumerate(source) if not same(size, node.shape[axis])]
    if len(axes) != 1 or not all(same(step, 1) for step in node.steps) or node.size == 0:
        return None
    return [Rows(axes[0], source[axes[0]], node.starts[axes[0]], node.shape[axes[0]])]


def _of_operands(node: Tensor, rows: Rows) -> list[Rows | None] | None:
    """None if the node cannot be computed for some rows alone."""
    if type(node) is Product:
        return [rows, None] if rows.axis == 1 else None
    if type(node) is Reduce:
        return [rows] if rows.axis not in node.axes and not node.keeps_rounding else None
    if type(node) is Permute:
        return [rows._replace(axis=node.axes[rows.axis])]
    if type(node) is Reshape:
        shape, inner = node.operands[0].shape, math.prod(node.shape[rows.axis + 1 :])
        for axis, size in enumerate(shape):
            if same(math.prod(shape[axis + 1 :]), inner) and exact_quotient(size, rows.period) is not None:
                return [rows._replace(axis=axis)]
    if type(node) is Map:
        axes = [rows.axis - node.rank + operand.rank for operand in node.operands]
        sizes = [1 if axis < 0 else operand.shape[axis] for axis, operand in zip(axes, node.operands, strict=True)]
        if all(same(size, 1) or same(size, node.shape[rows.axis]) for size in sizes):
            return [None if same(size, 1) else rows._replace(axis=axis) for axis, size in zip(axes, sizes, strict=True)]
    return None


def _rebuilt(node: Tensor, operands: list[Tensor], rows: Rows) -> Tensor:
    match node:
        case Product():
            return Product(operands[0], operands[1], node.order)
        case Reduce():
            return Reduce(node.combine, operands[0], node.axes)
        case Permute():
            return permute(operands[0], node.axes)
        case Map():
            return Map(node.function, operands, node.dtype)
    return reshape(operands[0], rows.shape_of(node))

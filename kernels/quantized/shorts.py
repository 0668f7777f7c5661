"""Products of bytes. A CPU multiplies them as pairs of 16-bit integers, twice as many at a time as floats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..builder import Kernel
from ..contraction.product import Product
from ..language.expression import ZERO, Expr, Index, constant
from ..language.functions import Function, multiply, subtract
from ..language.sizes import same, varies
from ..language.tensor import Copy, Map, Tensor
from ..language.types import FLOAT, HALF, INT32
from ..language.views import View
from .matrix import packed_in

SHORT = np.dtype(np.int16)
DEEPEST = 1 << 13  # a float product's longer sums could overflow an int
STEPS = (1e-12, 1e12)  # whose multiples and inverses are normal floats

_nearest = Function(
    "nearest", "convert_short{n}(as_int{n}({0} + 0x1.8p23f))", lambda x: np.rint(x).astype(SHORT), result=SHORT
)


@dataclass(frozen=True)
class Shorts:
    """A is bytes less a zero point, times `step`. So is B, with a scale for each column if it is packed."""

    step: float

    def of_a(self, value: Expr) -> Expr:
        return _nearest(value * (1 / self.step)) if value.dtype == FLOAT else value.astype(SHORT)

    def of_b(self, kernel: Kernel, b: Tensor, index: Index) -> Expr:
        given = {matrix.operands[1]: constant(1, FLOAT)} if (matrix := packed_in(b)) is not None else {}
        return kernel.element(b, index, given).astype(INT32)

    def result(self, kernel: Kernel, b: Tensor, sums: Expr, index: Sequence[Expr]) -> Expr:
        if b.dtype == INT32:
            return sums
        scale = constant(self.step, FLOAT)
        if (matrix := packed_in(b)) is not None:
            # A column's scale is what a code of one stands for, without its zero point.
            words, _, zeros = matrix.operands
            scale *= kernel.element(b, (index[0], ZERO, index[2]), {words: constant(1), zeros: constant(0, FLOAT)})
        return sums.astype(FLOAT) * scale


def as_shorts(product: Product) -> Shorts | None:
    a, b = product.operands
    if product.dtype != INT32 and (product.dtype != FLOAT or varies(product.k) or product.k > DEEPEST):
        return None
    if (matrix := packed_in(b)) is not None:
        packing = matrix.packing
        if packing.fitted or packing.zero_type != HALF or packing.block < matrix.shape[1]:
            return None
    elif b.known or not _is_centred(b):
        return None
    a, step = _origin(a), 1.0
    if isinstance(a, Map) and a.function is multiply and product.dtype == FLOAT:
        a, scale = a.operands
        step = float(scale.array().item()) if scale.known and same(scale.size, 1) else 0
    return Shorts(step) if STEPS[0] < step < STEPS[1] and _is_centred(a) else None


def _is_centred(x: Tensor) -> bool:
    x = _origin(x)
    terms = x.operands if isinstance(x, Map) and x.function is subtract else (x,)
    return all(_is_bytes(_origin(term)) for term in terms)


def _origin(x: Tensor) -> Tensor:
    """What has only been rearranged, padded with zeros or widened to give `x`."""
    moves = isinstance(x, Copy) or (isinstance(x, View) and not x.fill)
    widens = isinstance(x, Map) and x.function.name == "convert" and x.operands[0].dtype.kind in "iu"
    return _origin(x.operands[0]) if x.dtype in (FLOAT, INT32) and (moves or widens) else x


def _is_bytes(x: Tensor) -> bool:
    if x.known and x.dtype in (FLOAT, INT32):  # a constant zero point, whose conversion has been folded
        return bool(np.isin(x.array(), np.arange(-128, 256)).all())
    return x.dtype.kind in "iu" and x.dtype.itemsize == 1

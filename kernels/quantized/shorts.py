"""Which products are of small integers. A CPU multiplies those as 16-bit pairs, twice as many at a time as floats."""

from ..contraction.product import Product
from ..language.functions import subtract
from ..language.sizes import varies
from ..language.tensor import Copy, Map, Tensor
from ..language.types import FLOAT, INT32
from ..language.views import View
from .matrix import PackedMatrix

DEEPEST = 1 << 13  # a float product's longer sums could overflow an int


def is_of_shorts(product: Product) -> bool:
    sums_fit = product.dtype == INT32 or (product.dtype == FLOAT and not varies(product.k) and product.k <= DEEPEST)
    return sums_fit and all(map(_holds_shorts, product.operands))


def _holds_shorts(x: Tensor) -> bool:
    """Whether it is made of bytes, less bytes as their zero points, and only converted and rearranged since."""
    x = _origin(x)
    if isinstance(x, Map) and x.function is subtract:
        return all(_is_bytes(_origin(operand)) for operand in x.operands)
    return x.is_integer if isinstance(x, PackedMatrix) else _is_bytes(x)


def _origin(x: Tensor) -> Tensor:
    moves = isinstance(x, Copy) or (isinstance(x, View) and not x.fill)
    converts = isinstance(x, Map) and x.function.name == "convert"
    return _origin(x.operands[0]) if x.dtype in (FLOAT, INT32) and (moves or converts) else x


def _is_bytes(x: Tensor) -> bool:
    if x.known and x.dtype == INT32:  # a constant zero point, whose conversion has been folded
        return bool(((x.array() >= -128) & (x.array() <= 255)).all())
    return x.dtype.kind in "iu" and x.dtype.itemsize == 1

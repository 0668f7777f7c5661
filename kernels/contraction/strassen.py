"""One level of Strassen's product (1969): seven products of halves instead of eight, as one batch on any core."""

from ..choices import Knob, choose
from ..language.sizes import ceil_div, round_up, varies
from ..language.tensor import Tensor
from ..language.types import FLOAT
from ..language.views import concatenate, narrow, pad, strided
from ..target import Settings
from .product import Product

# The sums of quarters cost passes over memory. Measured on a CPU, they pay once every side is this long.
SHORTEST_SIDE = 3072
SHORTEST_TRIED = 1024
STRASSEN = Knob("Strassen", 0)
ALIGNMENT = 16  # halves of K and N stay whole vectors


class Halves(Product):
    """The seven products, which are not cut again."""


def suits_strassen(product: Product, settings: Settings) -> bool:
    if isinstance(product, Halves) or product.dtype != FLOAT or product.operands[1].from_packed:
        return False
    if settings.algorithm == "strassen":
        return all(side > 1 for side in (product.m, product.k, product.n))
    sides = product.k, product.n, product.m
    if settings.algorithm != "auto" or settings.half:
        return False
    # Weights would be held in both forms if the choice changed from batch to batch.
    may_pay = settings.core == "vector" and not (product.operands[1].known and varies(product.m))
    pays = may_pay and all(side >= SHORTEST_SIDE for side in sides)
    return choose(STRASSEN, product.label, sides, pays, lambda: [False, all(side >= SHORTEST_TRIED for side in sides)])


def _quarters(x: Tensor, rows: int, columns: int) -> list[Tensor]:
    x = pad(x, (x.shape[0], 2 * rows, 2 * columns))
    return [narrow(narrow(x, 1, i * rows, rows), 2, j * columns, columns) for i in (0, 1) for j in (0, 1)]


def multiply_by_strassen(product: Product) -> Tensor:
    m, k, n = ceil_div(product.m, 2), *(round_up(ceil_div(side, 2), ALIGNMENT) for side in (product.k, product.n))
    a11, a12, a21, a22 = _quarters(product.operands[0], m, k)
    b11, b12, b21, b22 = _quarters(product.operands[1], k, n)
    a = concatenate([a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22], 0)
    b = concatenate([b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22], 0)
    halves = Halves(a, b)
    halves.label += " (Strassen)"  # any core runs it, so its kernel does not say
    p1, p2, p3, p4, p5, p6, p7 = (narrow(halves, 0, number * product.batch, product.batch) for number in range(7))
    top, bottom = concatenate([p1 + p4 - p5 + p7, p3 + p5], 2), concatenate([p2 + p4, p1 - p2 + p3 + p6], 2)
    return strided(concatenate([top, bottom], 1), product.shape, [0] * 3, [1] * 3)

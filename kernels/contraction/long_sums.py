"""A product with few outputs and very long sums, such as a Gram matrix, as a batch of shorter ones and their total."""

from ..language.sizes import ceil_div, decide
from ..language.tensor import Tensor
from ..language.types import FLOAT
from ..language.views import pad, permute, reshape
from ..reduce import total
from ..target import Settings
from .product import Product

LONG_SUM = 8192
PIECE = 512
TILE = 64


def has_long_sums(product: Product, settings: Settings) -> bool:
    """Weights are left alone, since each way of cutting them would be another copy on the device."""
    target, b = settings.target, product.operands[1]
    if target.kind != "gpu" or settings.algorithm != "auto" or product.dtype != FLOAT or b.known or b.from_packed:
        return False
    return decide(_leaves_units_idle, *product.shape, product.k, target.compute_units)


def _leaves_units_idle(batch: int, m: int, n: int, k: int, units: int) -> bool:
    return k >= LONG_SUM and 2 * batch * ceil_div(m, TILE) * ceil_div(n, TILE) <= units


def multiply_in_pieces(product: Product) -> Tensor:
    (a, b), (batch, m, n), count = product.operands, product.shape, ceil_div(product.k, PIECE)
    a = permute(reshape(pad(a, (batch, m, count * PIECE)), (batch, m, count, PIECE)), (0, 2, 1, 3))
    b = pad(b, (batch, count * PIECE, n))
    pieces = Product(reshape(a, (batch * count, m, PIECE)), reshape(b, (batch * count, PIECE, n)))
    return total(reshape(pieces, (batch, count, m, n)), [1], keep=False)

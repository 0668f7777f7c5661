"""The matrix product that MatMul, Gemm, Conv and Einsum all come down to."""

import math
from collections.abc import Hashable

import numpy as np

from ..builder import Generated
from ..language.errors import Invalid
from ..language.sizes import same
from ..language.tensor import Shape, Tensor, broadcast_shapes
from ..language.views import broadcast, reshape
from ..launch import Array


class Product(Generated):
    """[batch, M, K] times [batch, K, N]. Each core replaces it with a node of its own: see `cores.py`."""

    foldable = sets_order = True

    def __init__(self, a: Tensor, b: Tensor, order: Shape | None = None) -> None:
        self.batch, self.m, self.k = a.shape
        self.n = b.shape[2]
        super().__init__((self.batch, self.m, self.n), a.dtype, [a, b], order)

    def parameters(self) -> Hashable:
        return self.order

    def fold(self, *arrays: Array) -> Array:
        return np.asarray(np.matmul(*arrays), self.dtype)


class Tiled(Generated):
    """A product as one core runs it, with its operands in the form that the core reads."""

    def __init__(self, product: Product, *operands: Tensor, pieces: int = 1) -> None:
        self.batch, self.m, self.n = shape = product.batch * pieces, product.m, product.n
        super().__init__(shape, product.dtype, operands, product.order if pieces == 1 else None)
        self.flops = 2 * product.size * product.k


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul."""
    if a.dtype != b.dtype or 0 in (a.rank, b.rank) or a.shape[-1] != b.shape[max(-2, -b.rank)]:
        raise Invalid(f"cannot multiply {a.dtype}{a.shape} by {b.dtype}{b.shape}")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    m, k, n = math.prod(rows), a.shape[-1], math.prod(columns)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count = math.prod(batch)
    if all(same(size, 1) for size in b.shape[:-2]):  # one tall product is faster than many short ones
        product = Product(reshape(a, (1, count * m, k)), reshape(b, (1, k, n)))
    else:
        a, b = reshape(a, (*a.shape[:-2], m, k)), reshape(b, (*b.shape[:-2], b.shape[-2], n))
        a, b = (broadcast(each, (*batch, *each.shape[-2:])) for each in (a, b))
        product = Product(reshape(a, (count, m, k)), reshape(b, (count, k, n)))
    return reshape(product, (*batch, *rows, *columns))

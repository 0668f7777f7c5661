"""The one place that decides how each product and convolution runs."""

from collections.abc import Callable
from dataclasses import dataclass

from ..language.functions import Function
from ..language.tensor import Compute, Tensor
from ..language.types import DOUBLE, FLOAT, HALF, INT32
from ..language.views import full
from ..quantized.choice import is_packed, pack_product, pack_tables
from ..target import Settings
from . import few_rows, portable, tensor_cores, vector
from .convolution import Convolution
from .long_sums import has_long_sums, multiply_in_pieces
from .product import Product
from .strassen import multiply_by_strassen, suits_strassen
from .winograd import choose_size, convolve_by_winograd


@dataclass(frozen=True)
class Core:
    chunk: int  # bytes along K that it loads at once
    prepare: Callable[[Product, Settings], Tensor]


PORTABLE = Core(16, portable.prepare)
TENSOR = Core(16, tensor_cores.prepare)
CORES = {"portable": PORTABLE, "vector": Core(1, vector.prepare), "mma": TENSOR, "wgmma": TENSOR}

# A view is never stored. With this after it, a convolution's image has the convolution's shape, not the product's.
_as_it_is = Function("convert", "{0}", lambda x: x, cost=0)


def choose_kernel(node: Tensor, settings: Settings) -> Tensor:
    """A product or convolution in the terms of the chosen core. Other nodes are returned as they are."""
    if isinstance(node, Compute):
        return pack_tables(node, settings)
    if not isinstance(node, Product | Convolution):
        return node
    if node.size == 0 or any(operand.size == 0 for operand in node.operands):
        return full(node.shape, 0, node.dtype)
    is_native = node.dtype in (FLOAT, HALF) or (settings.core == "vector" and node.dtype in (DOUBLE, INT32))
    core = CORES[settings.core] if is_native else PORTABLE
    if isinstance(node, Convolution):
        if not is_packed(node.operands[1], settings) and (size := choose_size(node, settings)):
            result = convolve_by_winograd(node, size, settings)
        else:
            result = node.as_product(core.chunk, settings)
        return _as_it_is(result) if settings.images else result
    if (packed := pack_product(node, settings)) is not node:
        return packed
    if few_rows.suits(node, settings):
        return few_rows.prepare(node, settings)
    if has_long_sums(node, settings):
        return multiply_in_pieces(node)
    return multiply_by_strassen(node) if suits_strassen(node, settings) else core.prepare(node, settings)

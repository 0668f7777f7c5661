"""The one place that decides how each product and convolution runs."""

from collections.abc import Callable
from dataclasses import dataclass

from ..language.tensor import Compute, Tensor
from ..language.types import FLOAT, HALF
from ..language.views import full
from ..quantized.choice import is_packed, pack_product, pack_tables
from ..target import Settings
from . import few_rows, portable, tensor_cores, vector
from .convolution import Convolution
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


def choose_kernel(node: Tensor, settings: Settings) -> Tensor:
    """A product or convolution in the terms of the chosen core. Other nodes are returned as they are."""
    if isinstance(node, Compute):
        return pack_tables(node, settings)
    if not isinstance(node, Product | Convolution):
        return node
    if node.size == 0 or any(operand.size == 0 for operand in node.operands):
        return full(node.shape, 0, node.dtype)
    core = CORES[settings.core] if node.dtype in (FLOAT, HALF) else PORTABLE
    if isinstance(node, Convolution):
        if not is_packed(node.operands[1], settings) and (size := choose_size(node, settings)):
            return convolve_by_winograd(node, size, settings)
        return node.as_product(core.chunk, settings)
    if (packed := pack_product(node, settings)) is not node:
        return packed
    if few_rows.suits(node, settings):
        return few_rows.prepare(node, settings)
    return multiply_by_strassen(node) if suits_strassen(node, settings) else core.prepare(node, settings)

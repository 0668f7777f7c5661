"""The one place that decides how attention runs."""

from ..language.sizes import varies
from ..language.tensor import Tensor
from ..language.types import FLOAT, HALF
from ..target import Settings
from . import portable, tensor_cores, vector
from .attention import Attention

MAX_HEAD = 256  # a query and its sums stay in registers


def choose_attention(node: Attention, settings: Settings) -> Tensor | None:
    """None where separate products and a softmax serve better."""
    q, k, v = node.operands[:3]
    if node.dtype not in (FLOAT, HALF) or varies(node.depth, node.width) or 0 in (q.size, k.size, v.size):
        return None
    if max(node.depth, node.width) > MAX_HEAD:
        return None
    if settings.on_tensor_cores:
        return tensor_cores.prepare(node, settings)
    if settings.core == "vector":
        return vector.prepare(node)
    return portable.prepare(node, settings)

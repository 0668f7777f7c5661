"""What each ONNX operator means, in terms of the lazy tensors of `headrace.kernels.language`."""

from . import activations, arithmetic, convolution, indexing, linear, normalization, pooling, reductions, shapes
from .registry import Operator, find

__all__ = [
    "Operator",
    "activations",
    "arithmetic",
    "convolution",
    "find",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "reductions",
    "shapes",
]

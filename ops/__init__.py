"""What each ONNX operator means, in terms of the lazy tensors of `headrace.kernels.language`."""

from . import (
    activations,
    arithmetic,
    casts,
    convolution,
    grids,
    indexing,
    linear,
    normalization,
    ordered,
    pooling,
    reductions,
    shapes,
)
from .registry import Operator, find

__all__ = [
    "Operator",
    "activations",
    "arithmetic",
    "casts",
    "convolution",
    "find",
    "grids",
    "indexing",
    "linear",
    "normalization",
    "ordered",
    "pooling",
    "reductions",
    "shapes",
]
from . import attention, microsoft, recurrent, resize, sampling

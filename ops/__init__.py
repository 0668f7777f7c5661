"""What each ONNX operator means, in terms of the lazy tensors of `headrace.kernels.language`."""

from . import (
    activations,
    arithmetic,
    attention,
    casts,
    convolution,
    grids,
    indexing,
    linear,
    microsoft,
    normalization,
    ordered,
    pooling,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
)
from .registry import Operator, find

__all__ = [
    "Operator",
    "activations",
    "arithmetic",
    "attention",
    "casts",
    "convolution",
    "find",
    "grids",
    "indexing",
    "linear",
    "microsoft",
    "normalization",
    "ordered",
    "pooling",
    "recurrent",
    "reductions",
    "resize",
    "sampling",
    "shapes",
]

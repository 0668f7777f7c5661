"""What each ONNX operator means, in terms of the lazy tensors of `headrace.kernels.language`."""

from . import (  # noqa: F401 (each registers its operators)
    activations,
    arithmetic,
    attention,
    casts,
    chance,
    convolution,
    einsum,
    features,
    grids,
    indexing,
    linear,
    microsoft,
    normalization,
    ordered,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
)
from .registry import Operator, find

__all__ = ["Operator", "find"]

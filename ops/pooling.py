"""Pooling."""

from collections.abc import Sequence

from ..kernels.language import functions as f
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Tensor
from ..kernels.language.views import move_axis
from ..kernels.reduce import identity, mean, reduce
from ..kernels.windows import Windows, patches
from .convolution import Ints, slide
from .registry import operator


def pool(combine: Function, x: Tensor, windows: Windows) -> Tensor:
    rank = len(windows.kernel)
    view = patches(move_axis(x, 1, -1), windows, identity(combine, x.dtype))
    return move_axis(reduce(combine, view, range(1 + rank, 1 + 2 * rank), keep=False, window=True), -1, 1)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Tensor:
    return pool(f.maximum, x, slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)[0])


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))

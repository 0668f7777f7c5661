"""Normalisations."""

from ..kernels.language import functions as f
from ..kernels.language.errors import Unsupported
from ..kernels.language.tensor import Tensor
from ..kernels.language.types import register_type
from ..kernels.reduce import mean
from .convolution import per_channel
from .registry import axis_of, operator


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    gain: Tensor,
    shift: Tensor,
    average: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise Unsupported("only inference with statistics per channel is supported")
    gain, shift, average, variance = (each.astype(register_type(x.dtype)) for each in (gain, shift, average, variance))
    scale = gain / f.sqrt(variance + epsilon)
    return x * per_channel(scale, x.rank) + per_channel(shift - average * scale, x.rank)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, gain: Tensor, shift: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    axes = range(axis_of(axis, x.rank), x.rank)
    wide = x.astype(register_type(x.dtype))
    average = mean(wide, axes)
    centred = wide - average
    scale = 1 / f.sqrt(mean(centred * centred, axes) + epsilon)
    y = (centred * scale).astype(x.dtype) * gain
    return [y if shift is None else y + shift, average, scale]

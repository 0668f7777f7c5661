"""Normalisations. Statistics are kept in float32 or wider, whatever the input's type."""

import functools
from collections.abc import Callable, Sequence

from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.tensor import Copy, Tensor
from ..kernels.language.types import register_type
from ..kernels.language.views import narrow, pad, replace, reshape
from ..kernels.reduce import mean, total
from .arithmetic import power
from .convolution import per_channel
from .registry import axes_of, axis_of, operator


def widened(x: Tensor) -> Tensor:
    return x.astype(register_type(x.dtype))


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, that mean, and the variance. Two passes, since one would cancel for a large mean."""
    average = mean(wide := widened(x), axes)
    centred = wide - average
    return centred, average, mean(centred * centred, axes)


def standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    centred, _, variance = moments(x, axes)
    return centred * (1 / f.sqrt(variance + epsilon))


def inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    wide = widened(x)
    return 1 / f.sqrt(mean(wide * wide, axes) + epsilon)


def lp_norm(x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    x = widened(x)
    if p == 2:
        return f.sqrt(add_up(x * x))
    return add_up(f.absolute(x)) if p == 1 else power(add_up(power(f.absolute(x), p)), 1 / p)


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
) -> list[Tensor]:
    running = []
    if training_mode:
        _, *seen = moments(x, [0, *range(2, x.rank)])
        seen = [reshape(each, average.shape).astype(average.dtype) for each in seen]
        running = [old * momentum + new * (1 - momentum) for old, new in zip((average, variance), seen, strict=True)]
        average, variance = seen
    gain, shift, average, variance = (each.astype(register_type(x.dtype)) for each in (gain, shift, average, variance))
    scale = gain / f.sqrt(variance + epsilon)
    offset = shift - average * scale
    if spatial:
        scale, offset = per_channel(scale, x.rank), per_channel(offset, x.rank)
    return [x * scale + offset, *running]


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, gain: Tensor, shift: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    centred, average, variance = moments(x, range(axis_of(axis, x.rank), x.rank))
    scale = 1 / f.sqrt(variance + epsilon)
    y = centred * scale * gain
    return [(y if shift is None else y + shift).astype(x.dtype), average, scale]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    wide = widened(x)
    scale = inverse_rms(wide, range(axis_of(axis, x.rank), x.rank), epsilon)
    return (wide * scale * gain.astype(wide.dtype)).astype(gain.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, gain: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y = standardized(x, range(2, x.rank), epsilon)
    return (y * per_channel(gain, x.rank) + per_channel(shift, x.rank)).astype(x.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, gain: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if num_groups < 1 or x.shape[1] % num_groups != 0:
        raise Invalid(f"{x.shape[1]} channels do not make {num_groups} equal groups")
    grouped = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    # Before opset 21 there is a gain for each group, and from then on for each channel.
    gain, shift = (reshape(each, (num_groups, each.size // num_groups, *[1] * (x.rank - 2))) for each in (gain, shift))
    return reshape(standardized(grouped, range(2, grouped.rank), epsilon) * gain + shift, x.shape).astype(x.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centred, _, variance = moments(x, axes_of(axes, x.rank) or range(x.rank))
    return (centred / (f.sqrt(variance) + epsilon)).astype(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = lp_norm(x, p, lambda powers: total(powers, [axis_of(axis, x.rank)]))
    return x / f.where(f.equal(norm, 0), 1, norm)


@operator("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    wide = widened(x)
    before = replace([0] * x.rank, 1, (size - 1) // 2)
    squares = pad(wide * wide, replace(x.shape, 1, x.shape[1] + size - 1), before)
    # Stored with its padding, each neighbour is a plain vector load.
    squares = Copy(squares, x.order)
    base = bias + alpha / size * functools.reduce(f.add, (narrow(squares, 1, at, x.shape[1]) for at in range(size)))
    return x / (f.sqrt(base * f.sqrt(base)) if beta == 0.75 else power(base, beta))

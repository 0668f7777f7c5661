"""Normalisations. Statistics are kept in float32 or wider, whatever the input's type."""

import functools
from collections.abc import Callable, Sequence

from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.tensor import Copy, Tensor
from ..kernels.language.types import register_type
from ..kernels.language.views import Reshape, broadcast, narrow, pad, replace, reshape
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


def _is_channels_last(x: Tensor) -> bool:
    return x.rank > 2 and x.order[-1] == 1


def _by_groups(x: Tensor, groups: int, gain: Tensor, shift: Tensor, epsilon: float) -> Tensor:
    """Normalises each group of channels. There is a gain and a shift for each group, or for each channel."""
    batch, channels, *spatial = x.shape
    if groups < 1 or channels % groups != 0 or any(each.size not in (groups, channels) for each in (gain, shift)):
        raise Invalid(f"{channels} channels do not make {groups} groups with {gain.size} gains and {shift.size} shifts")
    grouped, ones = (batch, groups, channels // groups), [1] * len(spatial)
    gain, shift = (widened(reshape(each, (groups, each.size // groups, *ones))) for each in (gain, shift))
    if not _is_channels_last(x):
        centred, _, variance = moments(reshape(x, (*grouped, *spatial)), range(2, x.rank + 1))
        return reshape(centred * (gain / f.sqrt(variance + epsilon)) + shift, x.shape).astype(x.dtype)

    # A group is scattered through memory, and there are few of them. So each line of pixels is summed first,
    # a vector of channels at a time, and the results go back to the pixels as one value for each channel.
    def average(terms: Tensor) -> Tensor:
        lines = mean(terms, [-1])
        return mean(reshape(lines, (*grouped, *lines.shape[2:])), range(2, x.rank + 1))

    def for_channels(values: Tensor) -> Tensor:
        return Copy(reshape(broadcast(values, (*grouped, *ones)), (batch, channels, *ones)))

    centre = for_channels(average(wide := widened(x)))
    gap = centre - wide  # not the difference below: one that two kernels shared would be stored
    scale = for_channels(gain / f.sqrt(average(gap * gap) + epsilon))
    offset = per_channel(broadcast(shift, (*grouped[1:], *ones)), x.rank)
    return ((wide - centre) * scale + offset).astype(x.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, gain: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    groups = x.shape[1]
    # Exporters write a group normalisation as this one between two reshapes.
    source = x.operands[0] if isinstance(x, Reshape) else x
    if _is_channels_last(source) and source.shape[0] == x.shape[0] and source.shape[1] % groups == 0:
        return reshape(_by_groups(source, groups, gain, shift, epsilon), x.shape)
    return _by_groups(x, groups, gain, shift, epsilon)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, gain: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return _by_groups(x, num_groups, gain, shift, epsilon)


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

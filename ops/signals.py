"""Fourier transforms and mel filters."""

import math

import numpy as np

from ..kernels.fourier import transform
from ..kernels.language import functions as f
from ..kernels.language import views
from ..kernels.language.errors import Invalid
from ..kernels.language.tensor import Tensor, tensor
from .arithmetic import as_float
from .registry import axis_of, ints, operator, type_of


def _resized(x: Tensor, length: int) -> Tensor:
    """A signal cut short, or followed by zeros."""
    if length < 1 or x.shape[-1] not in (1, 2):
        raise Invalid(f"got {length} samples of {x.shape[-1]} parts, expected at least one, of 1 or 2 parts")
    return views.pad(x, (*x.shape[:-2], length, x.shape[-1]))


@operator("DFT", host=["length", "axis"])
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    axis = ints(axis)[0] if isinstance(axis, Tensor) else axis if axis is not None else 1 if opset < 20 else -2
    axis = axis_of(axis, x.rank)
    if axis == x.rank - 1:
        raise Invalid("the last axis holds real and imaginary parts, and cannot be transformed")
    signal = views.move_axis(as_float(x), axis, -2)
    count = ints(length)[0] if length is not None else 2 * x.shape[axis] - 2 if inverse and onesided else x.shape[axis]
    if inverse and onesided:
        # Each bin but the first and the middle stands for its mirror image too, which adds the same real part.
        doubled = views.iota(count // 2 + 1, 0, 2) * 2
        weights = f.where((doubled > 0) & (doubled < count), 2, 1).astype(signal.dtype)
        y = views.narrow(transform(_resized(_resized(signal, count // 2 + 1) * weights, count), 1), -1, 0, 1)
    else:
        y = transform(_resized(signal, count), 1 if inverse else -1, count // 2 + 1 if onesided else None)
    return views.move_axis(y / count if inverse else y, -2, axis).astype(x.dtype)


@operator("STFT", host=["step", "length"])
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    batch, samples, parts = (*x.shape, 1) if x.rank == 2 else x.shape  # PyTorch leaves out the last axis
    (hop,), (size,) = ints(step), ints(length) if length is not None else (samples,) if window is None else window.shape
    if hop < 1 or size > samples:
        raise Invalid(f"cannot cut {samples} samples into frames of {size}, {hop} apart")
    signal, shape = (
        views.reshape(as_float(x), (batch, samples, parts)),
        (batch, (samples - size) // hop + 1, size, parts),
    )
    frames: Tensor = views.View(signal, shape, lambda at: (at[0], at[1] * hop + at[2], at[3]))
    if window is not None:
        frames = frames * views.reshape(as_float(window), (size, 1))
    return transform(_resized(frames, size), -1, size // 2 + 1 if onesided else None).astype(x.dtype)


@operator("MelWeightMatrix", host=["bands", "length", "rate", "lowest", "highest"])
def mel_weight_matrix(
    bands: Tensor, length: Tensor, rate: Tensor, lowest: Tensor, highest: Tensor, *, output_datatype: int = 1
) -> Tensor:
    (count,), (size,), (hertz,) = ints(bands), ints(length), ints(rate)
    bins = views.iota(size // 2 + 1, 0, 2).astype(np.float32)
    if not 0 <= count <= 2**20:
        raise Invalid(f"got {count} mel bins, expected at most {2**20:,}")
    # The mel scale is a multiple of this logarithm.
    low, high = (math.log1p(float(each.array().item()) / 700) for each in (lowest, highest))
    edges = (size + 1) * 700 * np.expm1(np.linspace(low, high, count + 2, endpoint=False)) // hertz
    left, centre, right = (tensor(edges[at : at + count], np.float32) for at in range(3))
    slope = f.where(bins < centre, (bins - left) / (centre - left), f.subtract(right, bins) / (right - centre))
    return f.where(f.equal(bins, centre), 1, f.maximum(slope, 0)).astype(type_of(output_datatype))

"""Convolutions, and the window geometry that pooling shares."""

import math
from collections.abc import Sequence

from ..kernels.contraction.convolution import convolve
from ..kernels.contraction.transposed import convolve_transposed
from ..kernels.language.errors import Invalid
from ..kernels.language.sizes import ceil_div
from ..kernels.language.tensor import Tensor
from ..kernels.language.views import concatenate, full, move_axis, narrow, reshape
from ..kernels.windows import Windows, overlap_add
from .activations import sigmoid
from .registry import ints, operator, sizes

Ints = Sequence[int] | None


def per_channel(values: Tensor, rank: int) -> Tensor:
    """[C], shaped to broadcast over [batch, C, *spatial]."""
    return reshape(values, (values.size, *[1] * (rank - 2)))


def geometry(
    rank: int, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The strides, dilations and pads, with their defaults."""
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    lengths = len(kernel), len(strides), len(dilations), len(pads)
    if not rank or lengths != (rank, rank, rank, 2 * rank) or min(*kernel, *strides, *dilations) < 1:
        raise Invalid(
            f"the kernel {kernel}, strides {strides}, dilations {dilations} or pads {pads} do not suit {rank} axes"
        )
    return strides, dilations, pads


def slide(
    spatial: Sequence[int],
    kernel: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str,
    ceil: int = 0,
) -> tuple[Windows, list[int]]:
    """The windows, and the padding after each axis."""
    rank = len(spatial)
    strides, dilations, pads = geometry(rank, kernel, strides, dilations, pads)
    befores, afters, counts = [], [], []
    for axis, size in enumerate(spatial):
        stride, span = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            padding = max((count - 1) * stride + span - size, 0)
            before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
            after = padding - before
        else:
            room = size + before + after - span
            count = (ceil_div(room, stride) if ceil else room // stride) + 1
            if ceil and (count - 1) * stride >= size + before:  # a window may not start in the padding
                count -= 1
            if count < 1:
                raise Invalid(f"a window of {span} does not fit an axis of {size}")
        befores.append(before)
        afters.append(after)
        counts.append(count)
    return Windows(tuple(kernel), tuple(strides), tuple(dilations), tuple(befores), tuple(counts)), afters


@operator("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    fits = x.rank == weights.rank >= 3 and x.dtype == weights.dtype and group >= 1
    if not fits or x.shape[1] != weights.shape[1] * group or weights.shape[0] % group != 0:
        raise Invalid(f"weights {weights.dtype}{weights.shape} in {group} groups do not suit {x.dtype}{x.shape}")
    y = convolve(x, weights, slide(x.shape[2:], weights.shape[2:], strides, dilations, pads, auto_pad)[0], group)
    return y if bias is None else y + per_channel(bias, x.rank)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    fits = x.rank == weights.rank >= 3 and x.dtype == weights.dtype and group >= 1
    if not fits or x.shape[1] != weights.shape[0] or weights.shape[0] % group != 0:
        raise Invalid(f"weights {weights.dtype}{weights.shape} in {group} groups do not suit {x.dtype}{x.shape}")
    kernel, rank = weights.shape[2:], x.rank - 2
    strides, dilations, pads = geometry(rank, kernel, strides, dilations, None if auto_pad == "VALID" else pads)
    befores, spatial = [], []
    for axis, size in enumerate(x.shape[2:]):
        reach = (size - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
        reach += output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            spatial.append(output_shape[axis - rank] if output_shape else size * strides[axis])
            padding = max(reach - spatial[-1], 0)
            befores.append(padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2)
        else:
            spatial.append(reach - pads[axis] - pads[axis + rank])
            befores.append(pads[axis])
    windows = Windows(kernel, tuple(strides), tuple(dilations), tuple(befores), x.shape[2:])
    y = convolve_transposed(x, weights, windows, spatial, group)
    return y if bias is None else y + per_channel(bias, x.rank)


@operator("Col2Im", host=["image_shape", "block_shape"])
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    spatial, block = sizes(image_shape), ints(block_shape)
    windows = slide(spatial, block, strides, dilations, pads, "NOTSET")[0]
    columns = reshape(x, (x.shape[0], x.shape[1] // math.prod(block), *block, *windows.count))
    for _ in spatial:
        columns = move_axis(columns, -1, 2)
    return move_axis(overlap_add(move_axis(columns, 1, -1), windows, spatial), -1, 1)


@operator("CausalConvWithState")
def causal_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    if activation not in ("none", "silu", "swish"):
        raise Invalid(f'the activation is "{activation}", expected "none", "silu" or "swish"')
    (batch, channels, length), history = x.shape, (weights.shape[2] - 1) * dilation
    if past is not None and past.shape != (batch, channels, history):
        raise Invalid(f"the past state has the shape {past.shape}, expected {(batch, channels, history)}")
    joined = concatenate([full((batch, channels, history), 0, x.dtype) if past is None else past, x], 2)
    y = x if length == 0 else conv(joined, weights, bias, dilations=[dilation], group=channels)
    return [y if activation == "none" else y * sigmoid(y), narrow(joined, 2, length, history)]

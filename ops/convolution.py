"""Convolutions, and the window geometry that pooling shares."""

from collections.abc import Sequence

from ..kernels.contraction.convolution import convolve
from ..kernels.language.errors import Invalid
from ..kernels.language.sizes import ceil_div
from ..kernels.language.tensor import Tensor
from ..kernels.language.views import reshape
from ..kernels.windows import Windows
from .registry import operator

Ints = Sequence[int] | None


def per_channel(values: Tensor, rank: int) -> Tensor:
    """[C], shaped to broadcast over [batch, C, *spatial]."""
    return reshape(values, (values.size, *[1] * (rank - 2)))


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
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if (len(kernel), len(strides), len(dilations), len(pads)) != (rank, rank, rank, 2 * rank) or min(
        *strides, *dilations
    ) < 1:
        raise Invalid(
            f"the kernel {kernel}, strides {strides}, dilations {dilations} or pads {pads} do not suit {rank} axes"
        )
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

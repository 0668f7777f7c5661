"""Build a model from NumPy weights. The result is plain ONNX, so it takes the same way as a file does."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from headrace import limits
from headrace.errors import ModelError
from headrace.model.builder import Builder, Operand, Size, Tensor, as_array, as_dtype

type Layout = Literal["NCHW", "NHWC", "NHWC4"]
type Activation = Literal["relu", "relu6", "prelu"]
type PerAxis = int | Sequence[int]
type Padding = PerAxis | Sequence[tuple[int, int]] | Literal["same", "valid"]


class Graph(Builder):
    """A model under construction. Tensors are channels-first between `input` and `output`.

    A mistake raises `ModelError` at the call that makes it, and the graph stays usable.
    """

    def input(self, name: str, shape: Sequence[Size], dtype: DTypeLike = "float32", layout: Layout = "NCHW") -> Tensor:
        """Declare an input. `shape` is in the layout's own order, with the true channel count."""
        what = f'input "{name}"'
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise ModelError(f"{what}: got {shape!r} as its shape, expected a tuple")
        if not all(size is None or isinstance(size, Integral | str) for size in shape):
            raise ModelError(f"{what}: got shape {tuple(shape)}, expected each axis to be a size, a name or None")
        sizes = tuple(int(size) if isinstance(size, Integral) else size for size in shape)
        limits.check_shape(what, [size if isinstance(size, int) else 1 for size in sizes])
        spare = _spare_channels(what, layout, sizes, axis=-1)
        channels: Any = sizes[-1] if spare else None
        x = self._declare_input(name, as_dtype(dtype), (*sizes[:-1], channels + spare) if spare else sizes)
        if spare:
            x = self.op("Slice", x, [0], [channels], [-1])
        return x if layout == "NCHW" else self.op("Transpose", x, perm=[0, len(sizes) - 1, *range(1, len(sizes) - 1)])

    def output(self, name: str, x: Tensor, layout: Layout = "NCHW") -> None:
        """Return `x` under `name`. The channels that "NHWC4" adds are zero."""
        x = self._tensor(x)
        spare = _spare_channels(f'output "{name}"', layout, x.shape, axis=1)
        rank = len(x.shape or ())
        if layout != "NCHW":
            x = self.op("Transpose", x, perm=[0, *range(2, rank), 1])
        if spare:
            x = self.op("Pad", x, [0] * (2 * rank - 1) + [spare])
        self._declare_output(name, x)

    def scale(self, x: Tensor, scale: Operand, bias: "Operand | None" = None) -> Tensor:
        """`x[n, c, ...] * scale[c] + bias[c]`."""
        x = self._tensor(x)
        y = x * self._per_channel("scale", scale, x)
        return y if bias is None else y + self._per_channel("scale's bias", bias, x)

    def spatial_product(self, x: Tensor, mask: Operand) -> Tensor:
        """`x[n, c, h, w] * mask[0, 0, h, w]`."""
        x = self._tensor(x)
        mask = self._tensor(mask, x.dtype)
        _expect("spatial_product's mask", mask, (1, 1, *_sizes("spatial_product's input", x, 3)[2:]))
        return x * mask

    def matmul(
        self,
        a: Operand,
        b: Operand,
        bias: "Operand | None" = None,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
    ) -> Tensor:
        """`a @ b + bias[n]`, with NumPy's broadcasting. Transposing swaps an operand's last two axes."""
        dtype = next((x.dtype for x in (a, b) if isinstance(x, Tensor)), None)
        a = self._tensor(a, dtype)
        b = self._tensor(b, a.dtype)
        y = self.op("MatMul", self._swapped(a) if transpose_a else a, self._swapped(b) if transpose_b else b)
        if bias is None:
            return y
        bias = self._tensor(bias, y.dtype)
        _expect("matmul's bias", bias, y.shape[-1:] if y.shape else (None,))
        return y + bias

    def conv(
        self,
        x: Tensor,
        weight: Operand,
        bias: "Operand | None" = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: Activation | None = None,
        slope: "Operand | None" = None,
    ) -> Tensor:
        """A 1-D to 3-D convolution. `weight` is (out channels, in channels / groups, *kernel)."""
        y = self._convolve("Conv", x, weight, bias, stride, padding, dilation, groups)
        return self._activate(y, activation, slope)

    def conv_transpose(
        self,
        x: Tensor,
        weight: Operand,
        bias: "Operand | None" = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: Activation | None = None,
        slope: "Operand | None" = None,
    ) -> Tensor:
        """A transposed convolution. `weight` is (in channels, out channels / groups, *kernel)."""
        y = self._convolve("ConvTranspose", x, weight, bias, stride, padding, dilation, groups, output_padding)
        return self._activate(y, activation, slope)

    def quantized(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        zero_point: ArrayLike | None = None,
        *,
        bits: int = 8,
        axis: int | None = None,
        block: int | None = None,
    ) -> Tensor:
        """A weight that is already quantised: `(values - zero_point) * scale`, in float32 or a float16 scale's type.

        `values` has one integer for each element. `scale` is one number, one for each index along `axis`, or, with
        `block`, has the weight's shape but for one entry to each `block` indices along `axis`.
        """
        integers, scales = as_array(values), self._tensor(scale)
        if bits not in (2, 3, 4, 8):
            raise ModelError(f"quantized: got bits={bits!r}, expected 2, 3, 4 or 8")
        if "int" not in integers.dtype.name:
            raise ModelError(f"quantized: got values of {integers.dtype}, expected integers")
        if not np.isfinite(as_array(scale)).all():
            raise ModelError("quantized: got a scale that is not finite")
        lowest, highest = (int(bound(integers)) if integers.size else 0 for bound in (np.min, np.max))
        signed = lowest < 0 or (not integers.dtype.name.startswith("u") and highest < 2 ** (bits - 1))
        if lowest < -(2 ** (bits - 1)) or highest >= 2 ** (bits - signed):
            raise ModelError(f"quantized: got values from {lowest} to {highest}, which do not fit {bits} bits")
        _expect("quantized's scale", scales, _scale_shape(integers.shape, scales, axis, block))
        dtype = f"{'' if signed else 'u'}int{8 if bits == 8 else 4}"
        zeros = None
        if zero_point is not None:
            offsets = as_array(zero_point)
            zeros = self.constant(offsets if offsets.ndim else np.full(np.shape(scale), offsets), dtype)
            _expect("quantized's zero_point", zeros, np.shape(scale))
        return self.op("DequantizeLinear", self.constant(integers, dtype), scales, zeros, axis=axis, block_size=block)

    def _convolve(
        self,
        op_type: str,
        x: Tensor,
        weight: Operand,
        bias: "Operand | None",
        stride: PerAxis,
        padding: Padding,
        dilation: PerAxis,
        groups: int,
        output_padding: PerAxis | None = None,
    ) -> Tensor:
        transposed = op_type == "ConvTranspose"
        what = "conv_transpose" if transposed else "conv"
        x = self._tensor(x)
        weight = self._tensor(weight, x.dtype)
        sizes = _sizes(f"{what}'s input", x, 3) if x.shape else (None,) * len(_sizes(f"{what}'s weight", weight, 3))
        channels, axes = sizes[1], len(sizes) - 2
        if not isinstance(groups, Integral) or groups < 1:
            raise ModelError(f"{what}: got groups={groups!r}, expected a positive integer")
        if isinstance(channels, int) and channels % groups:
            raise ModelError(f"{what}: groups={groups} does not divide the input's {channels} channels")
        leading = (channels, None) if transposed else (None, channels // groups if isinstance(channels, int) else None)
        _expect(f"{what}'s weight", weight, (*leading, *[None] * axes))
        filters, *kernel = [
            size for i, size in enumerate(weight.shape or (None,) * (axes + 2)) if i != (not transposed)
        ]
        if isinstance(filters, int):
            filters *= groups if transposed else 1
            if filters % groups:
                raise ModelError(f"{what}: groups={groups} does not divide the weight's {filters} output channels")
        if bias is not None:
            bias = self._tensor(bias, x.dtype)
            _expect(f"{what}'s bias", bias, (filters,))
        strides, dilations = (
            _per_axis(f"{what}'s stride", stride, axes),
            _per_axis(f"{what}'s dilation", dilation, axes),
        )
        window = {"strides": strides, "dilations": dilations, "group": int(groups)}
        attributes: dict[str, Any] = window | _pads(f"{what}'s padding", padding, kernel, strides, dilations)
        if output_padding is not None:
            attributes["output_padding"] = extra = _per_axis(f"{what}'s output_padding", output_padding, axes, least=0)
            if any(e >= max(s, d) for e, s, d in zip(extra, strides, dilations, strict=True)):
                raise ModelError(f"{what}: got output_padding {extra}, expected less than the stride {strides}")
        y = self.op(op_type, x, weight, bias, **attributes)
        # Inference divides towards zero, so it misses a kernel that overhangs by less than a stride.
        overhangs = (
            not transposed
            and padding != "same"
            and any(
                isinstance(size, int) and isinstance(k, int) and size + sum(attributes["pads"][i::axes]) <= (k - 1) * d
                for i, (size, k, d) in enumerate(zip(sizes[2:], kernel, dilations, strict=True))
            )
        )
        if overhangs or any(isinstance(size, int) and size < 1 for size in (y.shape or ())[2:]):
            raise ModelError(f"{what}: a kernel of {tuple(kernel)} with this padding leaves nothing of {x.shape}")
        return y

    def _activate(self, x: Tensor, activation: Activation | None, slope: "Operand | None") -> Tensor:
        if activation not in (None, "relu", "relu6", "prelu"):
            raise ModelError(f'got activation={activation!r}, expected "relu", "relu6" or "prelu"; `op` has the others')
        if (activation == "prelu") != (slope is not None):
            raise ModelError('activation="prelu" and `slope` go together')
        if slope is not None:
            shared = not isinstance(slope, Tensor) and as_array(slope).size == 1
            return self.op("PRelu", x, as_array(slope).reshape(1) if shared else self._per_channel("slope", slope, x))
        if activation == "relu6":
            return self.op("Clip", x, 0, 6)
        return self.op("Relu", x) if activation else x

    def _per_channel(self, what: str, values: Operand, x: Tensor) -> Tensor:
        """One value for each of `x`'s channels, shaped to broadcast against it."""
        _, channels, *spatial = _sizes(f"the input of {what}", x, 2)
        shape = [-1] + [1] * len(spatial)
        _expect(what, vector := self._tensor(values, x.dtype), (channels,))
        if isinstance(values, Tensor):
            return self.op("Reshape", vector, shape)
        return self.constant(as_array(values).reshape(shape), x.dtype)

    def _swapped(self, x: Tensor) -> Tensor:
        rank = len(_sizes("a transposed operand of matmul", x, 2))
        return self.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _sizes(what: str, x: Tensor, least: int) -> tuple[Size, ...]:
    if x.shape is None or len(x.shape) < least:
        raise ModelError(f"{what}: got shape {x.shape}, expected at least {least} axes")
    return x.shape


def _expect(what: str, x: Tensor, expected: Sequence[Size]) -> None:
    """Compare the sizes that are known now; the engine checks the others when it sees a batch."""
    if x.shape is not None and (
        len(x.shape) != len(expected)
        or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(x.shape, expected, strict=True))
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in expected)
        raise ModelError(f"{what}: got shape {x.shape}, expected ({sizes}{',' * (len(expected) == 1)})")


def _spare_channels(what: str, layout: Layout, shape: Sequence[Size] | None, axis: int) -> int:
    """Check that a shape suits a layout, and count the channels of padding that the layout adds."""
    if layout not in ("NCHW", "NHWC", "NHWC4"):
        raise ModelError(f'{what}: got layout={layout!r}, expected "NCHW", "NHWC" or "NHWC4"')
    if layout == "NCHW":
        return 0
    if shape is None or len(shape) < 2:
        raise ModelError(f"{what}: got shape {shape}, but layout {layout} needs batch and channel axes")
    if layout == "NHWC":
        return 0
    if not isinstance(channels := shape[axis], int):
        raise ModelError(f"{what}: got shape {shape}, but layout NHWC4 needs a fixed number of channels")
    return -channels % 4


def _per_axis(what: str, value: object, count: int, least: int = 1) -> list[int]:
    array = as_array(value)
    if array.dtype.kind not in "iu" or array.shape not in ((), (count,)) or (array < least).any():
        raise ModelError(f"{what}: got {value!r}, expected one integer or {count}, each at least {least}")
    return [int(size) for size in np.broadcast_to(array, count)]


def _pads(
    what: str, padding: Padding, kernel: Sequence[Size], strides: list[int], dilations: list[int]
) -> dict[str, Any]:
    axes = len(kernel)
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ModelError(f'{what}: got {padding!r}, expected "same", "valid" or sizes')
        if padding == "valid":
            return {"pads": [0] * 2 * axes}
        if max(strides) > 1 or not all(isinstance(size, int) for size in kernel):
            return {"auto_pad": "SAME_UPPER"}
        # Spelled out where possible, because ONNX Runtime refuses automatic padding with dilation.
        totals = (np.array(kernel) - 1) * dilations
        return {"pads": [*(totals // 2).tolist(), *(totals - totals // 2).tolist()]}
    array = as_array(padding)
    if array.shape in ((axes, 2), (2 * axes,)):
        return {"pads": _per_axis(what, array.T.ravel().tolist(), 2 * axes, least=0)}
    return {"pads": _per_axis(what, padding, axes, least=0) * 2}


def _scale_shape(shape: tuple[int, ...], scale: Tensor, axis: int | None, block: int | None) -> list[int]:
    if scale.shape == () and block is None:
        return []
    if not isinstance(axis, Integral) or not -len(shape) <= axis < len(shape):
        raise ModelError(f"quantized: got axis={axis!r}, expected the axis of {shape} that the scales run along")
    if block is None:
        return [shape[axis]]
    if not isinstance(block, Integral) or block < 1:
        raise ModelError(f"quantized: got block={block!r}, expected a positive integer")
    return [-(-size // block) if index == axis % len(shape) else size for index, size in enumerate(shape)]

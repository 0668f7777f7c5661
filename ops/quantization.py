"""The operators of models that arrive quantised. Their constant weights stay packed: see `kernels/quantized`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..kernels.contraction.product import matmul
from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.expression import Expr, Index
from ..kernels.language.sizes import ceil_div, same
from ..kernels.language.tensor import Packed, Shape, Tensor, compute, tensor
from ..kernels.language.types import FLOAT, INT32, DType, is_float
from ..kernels.language.views import View, broadcast, full, narrow, permute, replace, reshape
from ..kernels.launch import Array
from ..kernels.quantized.arrived import Dequantized
from ..kernels.reduce import reduce
from .arithmetic import round_even
from .casts import convert
from .convolution import Ints, conv, per_channel
from .indexing import gather
from .registry import axis_of, operator, type_of

BYTE = np.dtype(np.uint8)
EXACT_IN_FLOAT = 2**24

divide_exactly = f.Function("divide_exactly", "divide_exactly{n}({0}, {1})", np.divide, library="division", cost=4)


def _by_blocks(x: Tensor, table: Tensor, axis: int, block: int) -> tuple[Tensor, Shape]:
    """Scales or zero points with the rank of x, and how many elements of x an entry covers on each axis."""
    if table.size == 1 and (table.rank <= 1 or not block):
        return reshape(table, [1] * x.rank), x.shape
    axis = axis_of(axis, x.rank)
    expected = replace(x.shape, axis, ceil_div(x.shape[axis], block)) if block > 0 else (x.shape[axis],)
    if table.shape != expected:
        raise Invalid(f"got scales or zero points of shape {table.shape} for {x.shape}, expected {expected}")
    if block > 0:
        return table, replace([1] * x.rank, axis, block)
    return reshape(table, replace([1] * x.rank, axis, table.size)), replace(x.shape, axis, 1)


def _spread(x: Tensor, table: Tensor, axis: int, block: int) -> Tensor:
    """Scales or zero points that broadcast over x."""
    table, _ = _by_blocks(x, table, axis, block)
    if block <= 1 or same(table.size, 1):
        return table
    return View(table, x.shape, lambda index: replace(index, axis % x.rank, index[axis] // block))


def _bits(dtype: DType) -> int:
    """Of an integer type, which may be narrower than a byte."""
    return int(dtype.name.removeprefix("u").removeprefix("int"))


def _saturate(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """To the nearest integer, ties to even, and only then moved by the zero point."""
    lowest = 0.0 if dtype.name.startswith("u") else -(2.0 ** (_bits(dtype) - 1))
    moved = round_even(steps) if zero is None else round_even(steps) + zero.astype(FLOAT)
    return f.minimum(f.maximum(moved, lowest), lowest + 2 ** _bits(dtype) - 1).astype(dtype)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else type_of(output_dtype) if output_dtype else BYTE
    inner = type_of(precision) if precision else scale.dtype if scale.dtype.itemsize == 2 else FLOAT
    top, bottom = (each.astype(inner).astype(FLOAT) for each in (x, _spread(x, scale, axis, block_size)))
    steps = divide_exactly(top, bottom).astype(inner).astype(FLOAT)
    zero = None if zero is None else _spread(x, zero, axis, block_size)
    if not is_float(dtype):
        return _saturate(steps, zero, dtype)
    return convert(steps if zero is None else steps + zero.astype(FLOAT), dtype, bool(saturate))


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    dtype = type_of(output_dtype) if output_dtype else scale.dtype
    is_weight = x.known and scale.known and (zero is None or zero.known) and x.rank >= 2 and x.size
    if is_weight and not is_float(x.dtype) and _bits(x.dtype) <= 8:
        scale, blocks = _by_blocks(x, scale, axis, block_size)
        zero = tensor(0, x.dtype) if zero is None else _by_blocks(x, zero, axis, block_size)[0]
        if zero.size <= scale.size:
            return Dequantized(x, scale, broadcast(zero, scale.shape), blocks, _bits(x.dtype), dtype)
        raise Invalid(f"got zero points of shape {zero.shape}, expected the scales' {scale.shape}")
    steps = x.astype(FLOAT) if zero is None else x.astype(FLOAT) - _spread(x, zero, axis, block_size).astype(FLOAT)
    return (steps * _spread(x, scale, axis, block_size).astype(FLOAT)).astype(dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    def extreme(pick: f.Function) -> Tensor:
        """In two rounds, so that a whole device shares the first."""
        rows = reduce(pick, x, [x.order[-1]]) if x.rank > 1 else x
        return pick(reduce(pick, rows, range(x.rank), keep=False), 0.0)

    low, high = extreme(f.minimum), extreme(f.maximum)
    scale = f.where(f.equal(low, high), 1.0, divide_exactly(high - low, 255.0))
    zero = _saturate(-divide_exactly(low, scale), None, BYTE)
    return [_saturate(divide_exactly(x, scale), zero, BYTE), scale, zero]


def _centred(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """x less zero points that broadcast over it."""
    zero = tensor(0, x.dtype) if zero is None else zero
    if not (x.known and zero.known and x.size and zero.rank <= x.rank) or is_float(x.dtype):
        return x.astype(dtype) - zero.astype(dtype)
    zero = reshape(zero, (*[1] * (x.rank - zero.rank), *zero.shape))
    blocks = tuple(size if own == 1 else 1 for size, own in zip(x.shape, zero.shape, strict=True))
    return Dequantized(x, full(zero.shape, 1, FLOAT), zero, blocks, 8, dtype, is_integer=True)


def _largest_sum(weights: Array, summed: Shape) -> float:
    """With any bytes less a zero point, which span 255 at most, and so gain most from weights of one sign."""
    return 255 * float((np.abs(weights).sum(summed, np.float64) + np.abs(weights.sum(summed, np.float64))).max()) / 2


def _sums(
    multiply: Callable[[Tensor, Tensor], Tensor],
    a: tuple[Tensor, Tensor | None],
    b: tuple[Tensor, Tensor | None],
    summed: Shape,
) -> Tensor:
    """The exact product of two operands less their zero points. `summed` are the axes of b that it runs over.

    The float cores are much the faster, and exact if no partial sum can pass 2**24, which the weights show.
    """
    if is_float(a[0].dtype) or is_float(b[0].dtype):
        return multiply(_centred(*a, FLOAT), _centred(*b, FLOAT))
    weights = _centred(*b, FLOAT)
    if isinstance(weights, Dequantized) and _largest_sum(weights.array(), summed) < EXACT_IN_FLOAT:
        return multiply(_centred(*a, INT32).astype(FLOAT), weights).astype(INT32)
    return multiply(_centred(*a, INT32), _centred(*b, INT32))


def _by_row(values: Tensor | None) -> Any:
    """One value, or one for each row of a product."""
    return values if values is None or values.rank != 1 else reshape(values, (values.size, 1)[: 2 * (values.size > 1)])


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _sums(matmul, (a, _by_row(a_zero)), (b, b_zero), (max(b.rank - 2, 0),))


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    multiply = partial(conv, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    by_output = None if weights_zero is None else per_channel(weights_zero, weights.rank + 1)
    return _sums(multiply, (x, x_zero), (weights, by_output), tuple(range(1, weights.rank)))


def _requantize(sums: Tensor, scales: tuple[Tensor, Tensor], y_scale: Tensor, y_zero: Tensor) -> Tensor:
    first, second = (scale.astype(FLOAT) for scale in scales)
    steps = sums.astype(FLOAT) * divide_exactly(first * second, y_scale.astype(FLOAT))
    if is_float(y_zero.dtype):
        return convert(steps + y_zero.astype(FLOAT), y_zero.dtype)
    return _saturate(steps, y_zero, y_zero.dtype)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return _requantize(sums, (_by_row(a_scale), b_scale), _by_row(y_scale), _by_row(y_zero))


@operator("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    sums = conv_integer(x, weights, x_zero, weights_zero, **geometry)
    sums = sums if bias is None else sums + per_channel(bias, x.rank)
    return _requantize(sums, (x_scale, per_channel(weights_scale, x.rank)), y_scale, y_zero)


def _split_bytes(packed: Array, bits: int) -> Array:
    return np.stack([packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)], -1)


def _fields(packed: Tensor, rows: int, count: int, bits: int) -> Tensor:
    """[rows, count] integers from rows of bytes, lowest bits first."""
    each = 8 // bits
    if packed.dtype != BYTE or packed.size % rows or packed.size // rows * each < count:
        raise Invalid(f"got {packed.dtype}{packed.shape}, expected bytes for {rows} rows of {count} {bits}-bit values")
    packed = reshape(packed, (rows, packed.size // rows))
    if packed.known:
        return narrow(Packed((rows, packed.shape[1] * each), BYTE, _split_bytes, [packed], bits), 1, 0, count)

    def field(index: Index) -> Expr:
        byte = packed[index[0], index[1] // each].astype(INT32)
        return f.bitwise_and(f.shift_right(byte, index[1] % each * bits), 2**bits - 1).astype(BYTE)

    return compute((rows, count), field, BYTE)


@operator("MatMulNBits", domain="com.microsoft")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if bits not in (2, 4, 8) or block_size < 16 or block_size & block_size - 1:
        raise Unsupported(f"got {bits} bits in blocks of {block_size}, expected 2, 4 or 8 in a power of two from 16")
    shape = (N, ceil_div(K, block_size))
    codes, scales = _fields(b, N, K, bits), reshape(scales, shape)
    if zeros is None:
        zeros = full(shape, 2 ** (bits - 1), BYTE)
    else:
        zeros = reshape(zeros, shape) if is_float(zeros.dtype) else _fields(zeros, *shape, bits)
    if groups is not None:
        scales, zeros = (gather(table, narrow(groups, 0, 0, K), axis=1) for table in (scales, zeros))
        block_size = 1
    if codes.known and scales.known and zeros.known:
        weights: Tensor = Dequantized(codes, scales, zeros, (1, block_size), bits, a.dtype)
    else:
        weights = dequantize_linear(codes, scales, zeros, block_size=block_size)
    y = matmul(a, permute(weights, (1, 0)))
    return y if bias is None else y + bias

"""Loaders: where a product's operand lies in memory, and the copy that makes it readable where it is not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..builder import Kernel, address_in
from ..language.expression import Expr, multiple_of, terms_of, variable, variables, vector_variable
from ..language.sizes import round_up, same, static_factor
from ..language.tensor import Constant, Copy, Packed, Tensor
from ..language.types import FLOAT, HALF, DType
from ..language.views import View, pad, replace, resolve
from ..launch import Array
from ..precision import fits_half, stored_type
from ..statements import first_of_run
from ..target import Settings


@dataclass(frozen=True)
class Location:
    """An element of a view: at `address` in `base`, or a zero of the padding where not `inside`."""

    base: Tensor
    address: Expr
    inside: Expr


def locate(x: Tensor, index: Sequence[Expr]) -> Location:
    base, at, inside = resolve(x, tuple(index))
    return Location(base, address_in(base, at), inside)


def operand_type(a: Tensor, b: Tensor, settings: Settings) -> DType:
    """The type in which a product's operands are stored and multiplied."""
    return HALF if settings.half and a.dtype == FLOAT and fits_half(a) and fits_half(b) else a.dtype


def has_runs(x: Tensor, length: int, aligned: bool = True) -> bool:
    """Whether each `length` elements along the last axis lie side by side, and are all inside or all padding."""
    if static_factor(x.shape[-1]) % length:
        return False
    found = locate(x, (*variables(x.shape[:-1]), vector_variable("k", x.shape[-1], length)))
    first = first_of_run(found.address) if length > 1 else found.address
    return first is not None and not found.inside.lanes and not (aligned and multiple_of(first) % length)


def is_contiguous(x: Tensor, length: int) -> bool:
    """Like `has_runs`, for a length that may vary and runs that start anywhere."""
    k = variable("k", length)
    found = locate(x, (*variables(x.shape[:-1]), variable("run", x.shape[-1] // length) * length + k))
    terms = terms_of(found.address)[0]
    others = [found.inside, *(term for term in terms if term is not k)]
    return same(length, 1) or (same(terms.get(k, 0), 1) and not any(k in set(each.walk()) for each in others))


def run_length(x: Tensor) -> int:
    """The longest runs that the last axis divides into."""
    factor = static_factor(x.shape[-1])
    small = [each for each in range(1, math.isqrt(factor) + 1) if factor % each == 0]
    lengths = [x.shape[-1], *(factor // each for each in small), *reversed(small)]
    return next(length for length in lengths if is_contiguous(x, length))


def lacks_channel_runs(x: Tensor) -> bool:
    """Whether neighbours along its last axis are not neighbours in memory."""
    return not x.known and run_length(x) < min(4, static_factor(x.shape[-1]))


def channels_last(x: Tensor) -> Tensor:
    return Copy(x) if lacks_channel_runs(x) else x


def unchanged(array: Array) -> Array:
    return array


def in_chunks(x: Tensor, chunk: int, dtype: DType, settings: Settings) -> Tensor:
    """`x`, stored as `dtype` so that aligned chunks of its last axis can be loaded whole.

    That axis grows with zeros to a multiple of `chunk`. A copy is made only if `x` does not lie that way already.
    """
    base = locate(x, variables(x.shape)).base
    is_stored = base.known or not (isinstance(base, View | Constant) or base.from_packed)
    if is_stored and stored_type(base, settings) == dtype and has_runs(x, chunk):
        return x
    padded = pad(x, replace(x.shape, x.rank - 1, round_up(x.shape[-1], chunk)))
    return Packed(padded.shape, dtype, unchanged, [padded]) if padded.known else Copy(padded, stored=dtype)


def define_location(kernel: Kernel, name: str, parameters: str, x: Tensor, rows: Sequence[Expr], chunk: int) -> str:
    """For an operand that `in_chunks` gave: defines address_NAME and inside_NAME for the chunk that starts
    at `k` of a row, and returns the pointer that addresses count from."""
    found = locate(x, (*rows, vector_variable("k", x.shape[-1], chunk)))
    first = first_of_run(found.address)
    assert first is not None
    kernel.define(f"address_{name}", parameters, first)
    kernel.define(f"inside_{name}", parameters, found.inside)
    return kernel.pointer(found.base)

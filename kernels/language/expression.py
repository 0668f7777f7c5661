"""Expressions for one element of a tensor. Equal expressions are the same object.

Arithmetic on int32 is kept as a sum of terms with known bounds. That lets a chain of reshapes and
transposes collapse into one address, and shows which loads are contiguous.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Literal
from weakref import WeakValueDictionary

from . import functions
from .functions import Function, Operand
from .memo import remembered
from .sizes import Size, exact_quotient, same, static_factor, surely_nonnegative
from .types import BOOL, INT32, DType, is_float, register_type

# kind       args               data
# constant                      a number or a Size
# variable                      (C text, size): an index below that size
# lane                          the vector width: the position within a vector
# symbol                        (C text, is a vector): a value that the kernel's template provides
# sum        terms              (coefficients, offset)
# quotient   (x,)               the divisor; rounds down
# remainder  (x,)               the divisor
# call       operands           the Function
# element    an index           the tensor, or its position among a node's operands
# read       (address, guard)   (pointer, stored type); gives 0 where the guard is false
# pixel      (row, at, guard)   the image: like a read, of the value that has `at` others before it in the row
# checked    (x, guard)         (size, message): x as an index, with the batch failed if it is out of range
Kind = Literal[
    "constant", "variable", "lane", "symbol", "sum", "quotient", "remainder", "call",
    "element", "read", "pixel", "checked",
]  # fmt: skip
Bounds = tuple[int, int]  # both included

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_interning = threading.Lock()


class Expr(Operand):
    __slots__ = ("__weakref__", "args", "bounds", "data", "dtype", "kind", "lanes", "rank")
    priority = 0
    kind: Kind
    args: tuple[Expr, ...]
    data: Any
    lanes: bool  # whether it differs across a vector
    bounds: Bounds | None
    rank: tuple[Any, ...]  # orders the terms of a sum, the same way in every process

    def __new__(cls, kind: Kind, dtype: DType, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
        key = (kind, dtype, args, data.hex() if isinstance(data, float) else data)  # tells -0.0 from 0.0
        self = _interned.get(key)
        if self is not None:
            return self
        self = super().__new__(cls)
        self.kind, self.dtype, self.args, self.data = kind, dtype, args, data
        self.lanes = kind == "lane" or (kind == "symbol" and data[1]) or any(arg.lanes for arg in args)
        self.bounds = _bounds(self) if dtype == INT32 else None
        self.rank = (
            (data[0], 0) if kind == "variable" else max(((a.rank[0], a.rank[1] + 1) for a in args), default=("", 0))
        )
        with _interning:
            return _interned.setdefault(key, self)

    @classmethod
    def apply(cls, function: Function, operands: Sequence[Any]) -> Expr:
        dtype = function.number_type(operands)
        args = tuple(each if isinstance(each, Expr) else constant(each, dtype) for each in operands)
        return _call(function, args, dtype == INT32)

    def walk(self) -> Iterator[Expr]:
        """This expression and every distinct part of it."""
        seen, stack = {self}, [self]
        while stack:
            yield (part := stack.pop())
            fresh = [arg for arg in dict.fromkeys(part.args) if arg not in seen]
            seen.update(fresh)
            stack += fresh


Index = tuple[Expr, ...]


@remembered
def _call(function: Function, args: tuple[Expr, ...], on_indices: bool) -> Expr:
    simpler = _simplify_index(function, *args) if on_indices and len(args) == 2 else None
    if simpler is None:
        simpler = _simplify_logic(function, args)
    dtype = register_type(args[-1].dtype if function.result is None else function.result)
    return Expr("call", dtype, args, function) if simpler is None else simpler


def constant(value: Any, dtype: DType = INT32) -> Expr:
    dtype = register_type(dtype)
    if not isinstance(value, Size):
        value = float(value) if is_float(dtype) else int(value)
    return Expr("constant", dtype, (), value)


def as_index(value: Expr | int) -> Expr:
    return value.astype(INT32) if isinstance(value, Expr) else constant(value)


@remembered
def variable(name: str, size: int) -> Expr:
    """An int of the kernel's, which is at least 0 and below `size`."""
    return ZERO if same(size, 1) else Expr("variable", INT32, (), (name, size))


def variables(shape: Sequence[int], prefix: str = "i") -> Index:
    return tuple(variable(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


@remembered
def vector_variable(name: str, size: int, width: int) -> Expr:
    """`width` consecutive indices below `size`. The kernel's int is the first, and a multiple of `width`."""
    if width == 1:
        return variable(name, size)
    return variable(f"(int)((uint){name} / {width})", size // width) * width + Expr("lane", INT32, (), width)


def sliding_variable(name: str, size: int, width: int) -> Expr:
    """Like `vector_variable`, but unless `width` divides `size`, the first index may be anything that fits."""
    if static_factor(size) % width == 0:
        return vector_variable(name, size, width)
    return unaligned_variable(name, size, width)


def unaligned_variable(name: str, size: int, width: int) -> Expr:
    """`width` consecutive indices below `size`, from any first one."""
    return variable(name, size - width + 1) + (Expr("lane", INT32, (), width) if width > 1 else 0)


def replaced(x: Expr, old: Expr, new: Expr) -> Expr:
    """x with `new` wherever it has `old`."""

    @cache
    def visit(part: Expr) -> Expr:
        return new if part is old else Expr(part.kind, part.dtype, tuple(map(visit, part.args)), part.data)

    return visit(x)


def symbol(name: str, dtype: DType, vector: bool = False) -> Expr:
    return Expr("symbol", register_type(dtype), (), (name, vector))


def checked(index: Expr, size: int, message: str) -> Expr:
    """An index that came from data. Out of [0, size), the call fails with `message` and nothing stray is read."""
    return Expr("checked", INT32, (index, TRUE), (size, message))


def within(index: Expr, size: int) -> Expr:
    return (index >= 0) & (index < size)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        result &= condition
    return result


def flatten(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    return _flatten(tuple(index), tuple(shape))


@remembered
def _flatten(index: Index, shape: tuple[int, ...]) -> Expr:
    strides = [*itertools.accumulate(reversed(shape), lambda a, b: a * b, initial=1)][-2::-1]
    return linear(zip(index, strides, strict=True))


def unflatten(position: Expr, shape: Sequence[int]) -> Index:
    index = [ZERO] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if not same(size, 1) and not same(size, 0)]
    for axis in axes[:0:-1]:
        position, index[axis] = divide(position, shape[axis])
    if axes:
        index[axes[0]] = position
    return tuple(index)


def terms_of(x: Expr) -> tuple[dict[Expr, int], int]:
    """The coefficient of each term of x, and its offset."""
    if x.kind == "sum":
        return dict(zip(x.args, x.data[0], strict=True)), x.data[1]
    return ({}, x.data) if x.kind == "constant" else ({x: 1}, 0)


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of each part times its coefficient, plus `offset`."""
    return _linear(tuple(parts), offset)


@remembered
def _linear(parts: tuple[tuple[Expr, int], ...], offset: int) -> Expr:
    terms: dict[Expr, int] = {}
    for part, factor in parts:
        inner, inner_offset = terms_of(part)
        offset += inner_offset * factor
        for term, coefficient in inner.items():
            terms[term] = terms.get(term, 0) + coefficient * factor
    for term, coefficient in terms.items():
        if term.kind == "remainder":  # x // c * c + x % c is x
            whole = divide(term.args[0], term.data)[0]
            if whole in terms and same(terms[whole], coefficient * term.data):
                rest = [(other, factor) for other, factor in terms.items() if other is not term and other is not whole]
                return linear([*rest, (term.args[0], coefficient)], offset)
    args = tuple(sorted((term for term in terms if not same(terms[term], 0)), key=_term_order))
    if not args:
        return constant(offset)
    if len(args) == 1 and same(terms[args[0]], 1) and same(offset, 0):
        return args[0]
    return Expr("sum", INT32, args, (tuple(terms[term] for term in args), offset))


def _term_order(term: Expr) -> tuple[Any, ...]:
    # Terms of one variable stand together, so that the C compiler can hoist them out of loops over another.
    return term.rank, term.kind


@remembered
def divide(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """x // divisor and x % divisor, for a positive divisor."""
    if same(divisor, 1):
        return x, ZERO
    whole, rest = _split(x, divisor)
    if _below(rest, divisor):
        return whole, rest
    # With rest = step * coarse + fine, where fine < step and step divides the divisor, fine plays no part.
    for coefficient in terms_of(rest)[0].values():
        divides = surely_nonnegative(coefficient) and exact_quotient(divisor, coefficient) is not None
        step = coefficient if divides else math.gcd(static_factor(coefficient), static_factor(divisor))
        if not same(step, 1):
            coarse, fine = _split(rest, step)
            if _below(fine, step):
                quotient, remainder = divide(coarse, divisor // step)
                return whole + quotient, remainder * step + fine
    if rest.kind == "remainder" and (times := exact_quotient(rest.data, divisor)) is not None:
        quotient, remainder = divide(rest.args[0], divisor)
        return whole + divide(quotient, times)[1], remainder
    inner, by = (rest.args[0], rest.data * divisor) if rest.kind == "quotient" else (rest, divisor)
    quotient = Expr("quotient", INT32, (inner,), by)
    return quotient if whole is ZERO else whole + quotient, Expr("remainder", INT32, (rest,), divisor)


def _split(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` such that x = whole * divisor + rest, going by coefficients alone."""
    terms, offset = terms_of(x)
    quotients = {term: exact_quotient(coefficient, divisor) for term, coefficient in terms.items()}
    fixed = not isinstance(offset, Size) and not isinstance(divisor, Size)
    carried = offset // divisor if fixed else exact_quotient(offset, divisor)
    carried = 0 if carried is None else carried
    whole = [(term, quotient) for term, quotient in quotients.items() if quotient is not None]
    if not whole and same(carried, 0):
        return ZERO, x
    rest = [(term, terms[term]) for term, quotient in quotients.items() if quotient is None]
    return linear(whole, carried), linear(rest, offset - carried * divisor)


def is_nonnegative(x: Expr) -> bool:
    return x.bounds is not None and surely_nonnegative(x.bounds[0])


def _below(x: Expr, limit: int) -> bool:
    return x.bounds is not None and is_nonnegative(x) and surely_nonnegative(limit - 1 - x.bounds[1])


def multiple_of(x: Expr) -> int:
    """A number that always divides x; 0 if x is 0."""
    terms, offset = terms_of(x)
    return math.gcd(static_factor(offset), *map(static_factor, terms.values()))


def _bounds(x: Expr) -> Bounds | None:
    match x.kind:
        case "constant":
            return x.data, x.data
        case "variable":
            return 0, x.data[1] - 1
        case "lane" | "remainder":
            return 0, x.data - 1
        case "checked":
            return 0, x.data[0] - 1
        case "quotient" if x.args[0].bounds is not None and is_nonnegative(x.args[0]):
            high = x.args[0].bounds[1]
            count = exact_quotient(high + 1, x.data)
            return 0, high // x.data if count is None else count - 1
        case "sum":
            low = high = x.data[1]
            for term, coefficient in zip(x.args, x.data[0], strict=True):
                if term.bounds is None:
                    return None
                first, last = term.bounds if coefficient >= 0 else term.bounds[::-1]
                low, high = low + coefficient * first, high + coefficient * last
            return low, high
    return None


def _simplify_index(function: Function, a: Expr, b: Expr) -> Expr | None:
    if function in (functions.add, functions.subtract):
        return linear([(a, 1), (b, 1 if function is functions.add else -1)])
    if function is functions.multiply and "constant" in (a.kind, b.kind):
        return linear([(a, b.data) if b.kind == "constant" else (b, a.data)])
    if function in (functions.floor_divide, functions.modulo) and b.kind == "constant" and b.data > 0:
        return divide(a, b.data)[function is functions.modulo] if a.bounds is not None else None
    if a.bounds is None or b.bounds is None:
        return None
    if function is functions.equal and a.kind == b.kind == "constant":
        return constant(a.data == b.data, BOOL)
    if function is functions.less_equal:
        return a < b + 1
    if function is functions.less:
        if surely_nonnegative(b.bounds[0] - a.bounds[1] - 1):
            return TRUE
        if surely_nonnegative(a.bounds[0] - b.bounds[1]):
            return FALSE
        # A whole vector often falls on one side, and can then be loaded at once.
        difference = a - b
        for term, coefficient in terms_of(difference)[0].items():
            if term.kind == "lane" and not isinstance(coefficient, Size):
                coarse = divide(difference, term.data * abs(coefficient))[0]
                return None if coarse.lanes else coarse < 0
    return None


def _simplify_logic(function: Function, args: tuple[Expr, ...]) -> Expr | None:
    if function is functions.where:
        return args[1] if args[0] is TRUE or args[1] is args[2] else args[2] if args[0] is FALSE else None
    if function is functions.logical_not:
        return FALSE if args[0] is TRUE else TRUE if args[0] is FALSE else None
    if function in (functions.logical_and, functions.logical_or):
        neutral = TRUE if function is functions.logical_and else FALSE
        for one, other in (args, args[::-1]):
            if one.kind == "constant" or one is other:
                return other if one is neutral else one
    return None


TRUE, FALSE, ZERO = constant(True, BOOL), constant(False, BOOL), constant(0)

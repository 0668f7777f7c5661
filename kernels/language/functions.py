"""Elementwise functions, each defined once for tensors, for single elements, for OpenCL C and for folding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self, overload

import numpy as np

from .types import (
    BFLOAT,
    BOOL,
    HALF,
    INT32,
    NARROW_INTEGERS,
    DType,
    is_float,
    is_minifloat,
    minifloat_layout,
    register_type,
)


@dataclass(frozen=True, eq=False)
class Function:
    """Call it on tensors or on expressions. Plain numbers take the type of the other operands.

    `code` is a format string: {0}, {1}, ... are the operands, {T} and {A} are the C types of the result and
    of the last operand, and {n} is the
    vector width as a suffix, empty for one value. Operands are all vectors, or none is.
    """

    name: str
    code: str
    numpy: Callable[..., Any]
    integer: str | None = None  # the code for integers and bools, where it differs
    double: str | None = None  # the code for float64, where it differs
    result: DType | None = None  # by default, the type of the last operand
    vectors: bool = True  # whether the code is right for vectors too
    library: str | None = None  # a file in kernels/library that `code` calls, rendered for each width
    cost: int = 1  # roughly, in additions
    magnifies: bool = False  # whether rounding a large operand can change the result altogether
    on_sizes: bool = False  # whether `numpy` works on arrays of Size objects

    @overload
    def __call__[T: Operand](self, first: T, /, *rest: T | float) -> T: ...
    @overload
    def __call__[T: Operand](self, first: float, second: T, /, *rest: T | float) -> T: ...
    def __call__(self, *operands: Any) -> Any:
        leader = max((each for each in operands if isinstance(each, Operand)), key=lambda each: each.priority)
        return leader.apply(self, operands)

    def number_type(self, operands: Sequence[Any]) -> DType:
        """The type that plain numbers among `operands` take."""
        values = operands[1:] if self is where else operands
        for each in values:
            if isinstance(each, Operand):
                return each.dtype
        return np.dtype(np.float32 if any(isinstance(each, float) for each in values) else np.int32)


class Operand:
    """Python's operators, for tensors and expressions. `==` stays identity: use `equal`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us
    priority: ClassVar[int]
    dtype: DType

    @classmethod
    def apply(cls, function: Function, operands: Sequence[Any]) -> Any:
        raise NotImplementedError

    def astype(self, dtype: Any) -> Self:
        return self if self.dtype == dtype else conversion(self.dtype, np.dtype(dtype))(self)

    def __bool__(self) -> bool:
        raise TypeError("the value is not known until the kernel runs: use `where`")

    def __add__(self, other: Self | float) -> Self:
        return add(self, other)

    def __radd__(self, other: float) -> Self:
        return add(other, self)

    def __sub__(self, other: Self | float) -> Self:
        return subtract(self, other)

    def __rsub__(self, other: float) -> Self:
        return subtract(other, self)

    def __mul__(self, other: Self | float) -> Self:
        return multiply(self, other)

    def __rmul__(self, other: float) -> Self:
        return multiply(other, self)

    def __truediv__(self, other: Self | float) -> Self:
        return divide(self, other)

    def __rtruediv__(self, other: float) -> Self:
        return divide(other, self)

    def __floordiv__(self, other: Self | int) -> Self:
        return floor_divide(self, other)

    def __mod__(self, other: Self | int) -> Self:
        return modulo(self, other)

    def __neg__(self) -> Self:
        return negate(self)

    def __lt__(self, other: Self | float) -> Self:
        return less(self, other)

    def __gt__(self, other: Self | float) -> Self:
        return less(other, self)

    def __le__(self, other: Self | float) -> Self:
        return less_equal(self, other)

    def __ge__(self, other: Self | float) -> Self:
        return less_equal(other, self)

    def __and__(self, other: Self) -> Self:
        return logical_and(self, other)

    def __or__(self, other: Self) -> Self:
        return logical_or(self, other)

    def __invert__(self) -> Self:
        return logical_not(self)


def _divide(a: Any, b: Any) -> Any:
    """Integers round towards zero, and give 0 where the divisor is 0."""
    if is_float(np.asarray(a).dtype):
        return a / b
    return np.where(b == 0, 0, abs(a) // np.where(b == 0, 1, abs(b))) * np.where((a < 0) != (b < 0), -1, 1)


add = Function("add", "{0} + {1}", np.add, on_sizes=True)
subtract = Function("subtract", "{0} - {1}", np.subtract, on_sizes=True)
multiply = Function("multiply", "{0} * {1}", np.multiply, on_sizes=True)
negate = Function("negate", "-{0}", np.negative, on_sizes=True)
# Dividing by 0, or the lowest integer by -1, traps on a CPU, so `library/integers.cl` steps around both.
divide = Function("divide", "{0} / {1}", _divide, "truncated_divide_{T}({0}, {1})", library="integers", on_sizes=True)
floor_divide = Function(
    "floor_divide", "floor({0} / {1})", np.floor_divide, "floor_divide_{T}({0}, {1})", library="integers", on_sizes=True
)
modulo = Function(
    "modulo", "{0} - floor({0} / {1}) * {1}", np.mod, "floor_modulo_{T}({0}, {1})", library="integers", on_sizes=True
)
# A NaN on either side wins, as in NumPy.
maximum = Function("maximum", "maximum_{T}({0}, {1})", np.maximum, "max({0}, {1})", library="extremes", on_sizes=True)
minimum = Function("minimum", "minimum_{T}({0}, {1})", np.minimum, "min({0}, {1})", library="extremes", on_sizes=True)

less = Function("less", "{0} < {1}", np.less, result=BOOL, on_sizes=True)
less_equal = Function("less_equal", "{0} <= {1}", np.less_equal, result=BOOL, on_sizes=True)
equal = Function("equal", "{0} == {1}", np.equal, result=BOOL, magnifies=True, on_sizes=True)
is_nan = Function("is_nan", "isnan({0})", np.isnan, result=BOOL)
logical_and = Function("logical_and", "{0} & {1}", np.logical_and)
logical_or = Function("logical_or", "{0} | {1}", np.logical_or)
logical_not = Function("logical_not", "!{0}", np.logical_not)
bitwise_and = Function("bitwise_and", "{0} & {1}", np.bitwise_and)
bitwise_or = Function("bitwise_or", "{0} | {1}", np.bitwise_or)
bitwise_xor = Function("bitwise_xor", "{0} ^ {1}", np.bitwise_xor)
bitwise_not = Function("bitwise_not", "~{0}", np.invert)
shift_left = Function("shift_left", "{0} << {1}", np.left_shift)
shift_right = Function("shift_right", "{0} >> {1}", np.right_shift)
# Among expressions, a tensor is read in a branch only where that branch is taken.
where = Function("where", "{0} ? {1} : {2}", np.where, on_sizes=True)

absolute = Function("absolute", "fabs({0})", np.abs, "convert_{T}(abs({0}))", on_sizes=True)
floor = Function("floor", "floor({0})", np.floor, "{0}", magnifies=True)
sqrt = Function("sqrt", "sqrt({0})", np.sqrt, cost=4)
exp = Function("exp", "exp_{T}({0})", np.exp, double="exp({0})", library="exp", cost=8)
log = Function("log", "log({0})", np.log, cost=16)
# Equal operands are taken apart, since the difference of two infinities is a NaN.
log_add_exp = Function(
    "log_add_exp",
    "fmax({0}, {1}) + log1p(exp({0} == {1} ? ({T})0 : -fabs({0} - {1})))",
    np.logaddexp,
    cost=32,
)


@cache
def conversion(source: DType, target: DType) -> Function:
    """The function that casts from one type to another: floats round to the nearest even, and integers wrap."""
    # Out of range, a direct cast saturates on some devices, wraps on others, and gives 0 in ml_dtypes 0.7.
    through_int = is_float(source) and not is_float(target) and target != BOOL and target.itemsize < 4

    def fold(x: Any) -> Any:
        if x.dtype == object:
            return x if target.kind == "i" else x.astype(target)
        return x.astype(INT32 if through_int else register_type(source), copy=False).astype(target, copy=False)

    if target == BOOL:
        return Function("convert", "{0} != ({A})0", fold, result=target, on_sizes=True)
    if source == BOOL:
        return Function("convert", "convert_{T}({0} & 1)", fold, result=target)
    code, library = "{0}" if register_type(source) == register_type(target) else "convert_{T}({0})", None
    if through_int:
        code = "convert_{T}(convert_int{n}({0}))"
    if target in (HALF, BFLOAT):
        code, library = f"round_to_{target.name}_{{T}}({code})", "rounding"
    elif is_minifloat(target):
        layout = minifloat_layout(target)
        code, library = f"decode_minifloat{{n}}(encode_minifloat{{n}}({code}, {layout}), {layout})", "minifloat"
    elif bits := NARROW_INTEGERS.get(target):
        sign = 0 if target.name.startswith("u") else 1 << bits - 1
        code = f"(({code} & ({{T}}){(1 << bits) - 1}) ^ ({{T}}){sign}) - ({{T}}){sign}"
    on_sizes = target.kind == "i" and target.itemsize >= 4
    return Function(
        "convert", code, fold, result=target, library=library, magnifies=not is_float(target), on_sizes=on_sizes
    )


@cache
def reinterpretation(target: DType) -> Function:
    """The function that takes a register's bits as another register type of the same size."""
    return Function("reinterpret", "as_{T}({0})", lambda x: x.view(target), result=target, magnifies=True)

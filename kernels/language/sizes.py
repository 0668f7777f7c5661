"""Sizes that vary from batch to batch, such as the batch size and the sequence length.

A `Size` acts as the int it holds, but remembers how it follows from the input sizes, and each question
asked of it goes on a `Tape`. One trace of a model then serves every batch that would have given the
same answers: its launches are evaluated again for the new sizes, and nothing is traced or compiled.

Code that takes sizes is annotated with `int`. Arithmetic and comparisons are free to use. `int()`, `range()`
and formatting tie the trace to one value, so keep them off sizes that are likely to vary. A Size hashes
by its formula, which suits caches; do not look one up in a set of ints.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

# A polynomial: each product of unknowns, as their sorted numbers, with its coefficient.
Terms = dict[tuple[int, ...], int]


class Tape:
    """The unknowns of one trace, and what was assumed of them."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self._values = list(inputs)
        self._derived: dict[tuple[Any, ...], int] = {}  # by the function and its arguments
        self._decisions: dict[tuple[Any, ...], Any] = {}
        self.results: dict[tuple[Any, ...], Any] = {}  # of arithmetic, which every layer repeats
        self._sizes: dict[frozenset[tuple[tuple[int, ...], int]], Size] = {}
        self._answers: dict[tuple[Callable[[int, int], bool], Size], bool] = {}
        self.inputs = [self.size({(number,): 1}) for number in range(len(inputs))]

    def size(self, terms: Terms) -> int:
        terms = {unknowns: factor for unknowns, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._sizes:
            self._sizes[key] = Size(self, terms, _total(terms, self._values))
        return self._sizes[key]

    def derive(self, function: Callable[..., int], *arguments: Any) -> int:
        """A new unknown, for a result that is no polynomial."""
        if (key := (function, *arguments)) not in self._derived:
            self._values.append(function(*map(hint, arguments)))
            self._derived[key] = self.size({(len(self._values) - 1,): 1})
        return self._derived[key]

    def decide[T](self, function: Callable[..., T], *arguments: Any) -> T:
        if (key := (function, *arguments)) not in self._decisions:
            self._decisions[key] = function(*map(hint, arguments))
        return cast(T, self._decisions[key])

    def ask(self, relation: Callable[[int, int], bool], difference: Size) -> bool:
        return self._answers.setdefault((relation, difference), relation(difference.value, 0))

    def replay(self, inputs: Sequence[int]) -> Callable[[int], int] | None:
        """What gives each size its value for other input sizes; None if the trace does not hold for them."""
        values = list(inputs)

        def evaluate(size: int) -> int:
            return _total(size.terms, values) if isinstance(size, Size) else size

        try:
            for function, *arguments in self._derived:
                values.append(function(*map(evaluate, arguments)))
        except (ArithmeticError, ValueError):  # at sizes that the trace had ruled out before it came to this
            return None
        if any(relation(evaluate(size), 0) != answer for (relation, size), answer in self._answers.items()):
            return None
        holds = all(function(*map(evaluate, rest)) == choice for (function, *rest), choice in self._decisions.items())
        return evaluate if holds else None


def _total(terms: Terms, values: Sequence[int]) -> int:
    return sum(math.prod([values[number] for number in unknowns], start=factor) for unknowns, factor in terms.items())


def _terms(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _plus(a: Terms, b: Terms, sign: int = 1) -> Terms:
    return a | {unknowns: a.get(unknowns, 0) + sign * factor for unknowns, factor in b.items()}


def _times(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for left, x in a.items():
        for right, y in b.items():
            unknowns = tuple(sorted(left + right))
            product[unknowns] = product.get(unknowns, 0) + x * y
    return product


def _arithmetic(symbolic: Callable[[Tape, int, int], Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection. Floats get the plain value."""

    def apply(size: Size, a: Any, b: Any, other: Any) -> Any:
        if isinstance(other, _INTEGERS):
            results = size.tape.results
            if (result := results.get(key := (symbolic, a, b))) is None:
                result = results[key] = symbolic(size.tape, a, b)
            return result
        return plain(float(a), float(b)) if isinstance(other, float | np.floating) else NotImplemented

    return lambda self, other: apply(self, self, other, other), lambda self, other: apply(self, other, self, other)


def _subtract(tape: Tape, a: int, b: int) -> int:
    return 0 if a is b else tape.size(_plus(_terms(a), _terms(b), -1))


def _floor_divide(tape: Tape, a: int, b: int) -> int:
    quotient = exact_quotient(a, b)
    return tape.derive(operator.floordiv, _python(a), _python(b)) if quotient is None else quotient


def _comparison(relation: Callable[[int, int], bool]) -> Any:
    def compare(tape: Tape, a: int, b: int) -> bool:
        difference = _subtract(tape, a, b)
        return tape.ask(relation, difference) if isinstance(difference, Size) else relation(difference, 0)

    return _arithmetic(compare, relation)[0]


def _python(size: int) -> int:
    return size if isinstance(size, Size) else int(size)


if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object  # a real int would let C code read the value unseen by the tape


class Size(_Integer):
    tape: Tape
    terms: Terms
    value: int

    def __new__(cls, tape: Tape, terms: Terms, value: int) -> Size:
        self = super().__new__(cls)
        self.tape, self.terms, self.value = tape, terms, value
        return self

    __add__, __radd__ = _arithmetic(lambda tape, a, b: tape.size(_plus(_terms(a), _terms(b))), operator.add)
    __sub__, __rsub__ = _arithmetic(_subtract, operator.sub)
    __mul__, __rmul__ = _arithmetic(lambda tape, a, b: tape.size(_times(_terms(a), _terms(b))), operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda tape, a, b: a - _floor_divide(tape, a, b) * b, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(lambda tape, a, b: int(a) / int(b), operator.truediv)
    __pow__, __rpow__ = _arithmetic(lambda tape, a, b: math.prod([a] * int(b)), operator.pow)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = object.__hash__

    def __neg__(self) -> int:
        return cast(int, self * -1)

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.tape.ask(operator.eq, cast(Size, self - self.value))
        return self.value

    def __float__(self) -> float:
        return float(int(self))

    def __repr__(self) -> str:
        return str(int(self))


_INTEGERS = (int, Size, np.integer)


def varies(*sizes: int) -> bool:
    return Size in map(type, sizes)


def same(a: int, b: int) -> bool:
    """Whether two sizes are equal in every batch."""
    return a is b or (not isinstance(a, Size) and not isinstance(b, Size) and a == b)


def hint(size: int) -> int:
    """The value in the batch being traced, unseen by the tape. Only for choices that are right either way."""
    return size.value if isinstance(size, Size) else size


def estimate(size: int) -> int:
    """A fixed number near `size`, for choosing among kernels. The trace holds within that power of two.

    Each other power costs a new trace, so prefer `rough` for a batch size or length.
    """
    return size.tape.decide(_power_above, size) if isinstance(size, Size) else size


def decide[T](function: Callable[..., T], *arguments: Hashable) -> T:
    """`function` of the arguments' plain values. The trace holds wherever it gives the same result.

    So a choice among kernels costs a new trace only where it changes. `function` must not be a new object each time.
    """
    tape = _tape_of(arguments)
    return tape.decide(function, *arguments) if tape else function(*arguments)


def derive(function: Callable[..., int], *arguments: Hashable) -> int:
    """Like `decide`, for a number that kernels can take as an argument. The trace holds whatever it is."""
    tape = _tape_of(arguments)
    return tape.derive(function, *arguments) if tape else function(*arguments)


def _tape_of(arguments: Iterable[Hashable]) -> Tape | None:
    return next((each.tape for each in arguments if isinstance(each, Size)), None)


def rough(size: int) -> int:
    """`estimate`, but still a Size: the trace depends only on what is then asked or decided of it."""
    return derive(_power_above, size) if isinstance(size, Size) else size


def _power_above(size: int) -> int:
    return 1 << (size - 1).bit_length() if size > 0 else size


def static_factor(size: int) -> int:
    """The largest number that divides `size` in every batch."""
    return math.gcd(*size.terms.values()) if isinstance(size, Size) else abs(int(size))


def surely_nonnegative(size: int) -> bool:
    """True only where the formula shows it, so that kernels are not specialised by coincidence."""
    return (not isinstance(size, Size) or min(size.terms.values()) >= 0) and size >= 0


def exact_quotient(a: int, b: int) -> int | None:
    """a / b, if b divides a in every batch."""
    if not isinstance(a, Size):
        return 0 if a == 0 else None if isinstance(b, Size) or a % b else a // b
    if (key := (exact_quotient, a, b)) not in a.tape.results:
        a.tape.results[key] = _long_division(a, b)
    return cast(int | None, a.tape.results[key])


def _long_division(a: Size, b: int) -> int | None:
    divisor, rest = _terms(b), a.terms
    quotient: Terms = {}
    lead = max(divisor, key=_degree)
    while rest:
        top = max(rest, key=_degree)
        if Counter(lead) - Counter(top) or rest[top] % divisor[lead]:
            return None
        step = {tuple(sorted((Counter(top) - Counter(lead)).elements())): rest[top] // divisor[lead]}
        quotient |= step
        rest = {unknowns: factor for unknowns, factor in _plus(rest, _times(step, divisor), -1).items() if factor}
    return a.tape.size(quotient)


def _degree(unknowns: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    return len(unknowns), unknowns[::-1]


def like(value: int, source: Size) -> int:
    """`value`, marked as varying with `source`, so that kernels take it as an argument."""
    return source.tape.derive(_first, value, 0)


def _first(a: int, _: int) -> int:
    return a


def ceil_div(a: int, b: int) -> int:
    quotient = exact_quotient(a, b)
    return (a + b - 1) // b if quotient is None else quotient


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def largest_dividing(size: int, choices: Iterable[int]) -> int:
    """The largest of `choices` that divides `size` in every batch, or 1."""
    return max((choice for choice in choices if static_factor(size) % choice == 0), default=1)


def smaller(a: int, b: int) -> int:
    """`min`, without tying the trace to which one it is."""
    return derive(min, a, b)

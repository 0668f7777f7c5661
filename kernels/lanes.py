"""A fast path for vectors that cross no border, such as a padding's, a concatenation's or the end of a row."""

from functools import cache

from .language import functions
from .language.expression import Expr, all_of, constant, divide, linear, terms_of
from .language.memo import remembered
from .language.sizes import same
from .language.types import INT32


@remembered
def at_lane(x: Expr, lane: int) -> Expr:
    """An index in one lane. Parts that are more than index arithmetic keep their lanes."""
    if x.kind == "lane":
        return constant(lane)
    if x.lanes and x.kind == "sum":
        return linear(zip((at_lane(term, lane) for term in x.args), x.data[0], strict=True), x.data[1])
    if x.lanes and x.kind in ("quotient", "remainder"):
        return divide(at_lane(x.args[0], lane), x.data)[x.kind == "remainder"]
    return x


def _split(x: Expr) -> tuple[Expr, int] | None:
    """An index at the first lane, and its step from lane to lane, if that is even."""
    terms, offset = terms_of(x)
    if x.bounds is None or any(term.lanes and term.kind != "lane" for term in terms):
        return None
    step = sum(factor for term, factor in terms.items() if term.lanes)
    return linear([(term, factor) for term, factor in terms.items() if not term.lanes], offset), step


def without_borders(values: tuple[Expr, ...], width: int) -> tuple[Expr, tuple[Expr, ...]] | None:
    """A condition, and forms of `values` for where it holds, in which indices are compared and divided once."""
    conditions: list[Expr] = []

    @cache
    def visit(x: Expr) -> Expr:
        if not x.lanes or not x.args:
            return x
        args = tuple(map(visit, x.args))
        if x.kind == "sum":
            return linear(zip(args, x.data[0], strict=True), x.data[1])
        if x.kind == "call" and x.data is functions.less and args[0].dtype == INT32:
            if found := _split(args[0] - args[1]):
                first, last = found[0] < 0, found[0] + found[1] * (width - 1) < 0
                conditions.append((first & last) | ~(first | last))
                return first
        elif x.kind in ("quotient", "remainder") and (found := _split(args[0])):
            if same(found[1], 1) and x.data >= 2 * width:
                quotient, remainder = divide(found[0], x.data)
                conditions.append(remainder + (width - 1) < x.data)
                return quotient if x.kind == "quotient" else remainder + (args[0] - found[0])
        elif x.data is functions.where and not args[0].lanes and _split(args[1]) and not _split(args[2]):
            conditions.append(args[0])  # it chooses the usual index over one for the edges
            return args[1]
        return Expr(x.kind, x.dtype, args, x.data)

    plain = tuple(map(visit, values))
    return (all_of(dict.fromkeys(conditions)), plain) if conditions else None

"""A fast path for vectors that lie wholly on one side of every border, such as a padding's or a concatenation's."""

from functools import cache

from .language import functions
from .language.expression import Expr, all_of, linear, terms_of
from .language.types import INT32


def _at_lane(x: Expr, lane: int) -> Expr | None:
    """An index at one lane, if it changes linearly from lane to lane."""
    terms, offset = terms_of(x)
    if any(term.lanes and term.kind != "lane" for term in terms):
        return None
    offset += lane * sum(factor for term, factor in terms.items() if term.lanes)
    return linear([(term, factor) for term, factor in terms.items() if not term.lanes], offset)


def without_borders(value: Expr, width: int) -> tuple[Expr, Expr] | None:
    """A condition, and a form of `value` for where it holds, in which no comparison of indices differs by lane."""
    conditions: list[Expr] = []

    @cache
    def visit(x: Expr) -> Expr:
        if not x.lanes or not x.args:
            return x
        if x.kind == "call" and x.data is functions.less and x.args[0].dtype == INT32:
            first, last = (_at_lane(x.args[0] - x.args[1], lane) for lane in (0, width - 1))
            if first is not None and last is not None and first.bounds is not None:
                conditions.append(((first < 0) & (last < 0)) | ~((first < 0) | (last < 0)))
                return first < 0
        return Expr(x.kind, x.dtype, tuple(map(visit, x.args)), x.data)

    plain = visit(value)
    return (all_of(conditions), plain) if conditions else None

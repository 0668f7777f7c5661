"""An expression with free indices and operands: the body of a tensor that is defined element by element."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..launch import Array
from .errors import Invalid
from .expression import FALSE, TRUE, Expr, Index, constant, divide, linear
from .functions import where
from .sizes import Size

# Gives an operand's element at an index. Memory may be read only where the guard holds.
Fetch = Callable[[Any, Index, Expr], Expr]


def substitute(body: Expr, values: Mapping[Expr, Expr], fetch: Fetch, guard: Expr = TRUE) -> Expr:
    """`body`, simplified again with `values` in place of variables and `fetch` supplying elements."""

    @cache
    def visit(x: Expr, guard: Expr) -> Expr:
        if not x.args and x.kind != "element":
            return values.get(x, x) if x.kind != "constant" else x
        if x.kind == "call" and x.data is where:
            condition = visit(x.args[0], guard)
            if condition is TRUE or condition is FALSE:
                return visit(x.args[1 if condition is TRUE else 2], guard)
            branches = visit(x.args[1], guard & condition), visit(x.args[2], guard & ~condition)
            return Expr.apply(where, (condition, *branches))
        args = tuple(visit(arg, guard) for arg in x.args)
        match x.kind:
            case "sum":
                return linear(zip(args, x.data[0], strict=True), x.data[1])
            case "quotient" | "remainder":
                return divide(args[0], x.data)[x.kind == "remainder"]
            case "element":
                return fetch(x.data, args, guard)
            case "checked":
                return Expr("checked", x.dtype, (args[0], args[1] & guard), x.data)
        return Expr.apply(x.data, args)

    return visit(body, guard)


@dataclass(frozen=True)
class Formula:
    """`body` reads operands by their position."""

    variables: Index
    body: Expr

    @classmethod
    def capture(cls, variables: Index, body: Expr) -> tuple["Formula", tuple[Any, ...]]:
        """The formula of a body that reads tensors, and those tensors."""
        positions: dict[Any, int] = {}

        def by_position(tensor: Any, index: Index, _: Expr) -> Expr:
            dtype = constant(0, tensor.dtype).dtype
            return Expr("element", dtype, index, positions.setdefault(tensor, len(positions)))

        return cls(variables, substitute(body, {}, by_position)), tuple(positions)

    def at(self, values: Sequence[Expr], operands: Sequence[Any], fetch: Fetch, guard: Expr = TRUE) -> Expr:
        bound = dict(zip(self.variables, values, strict=True))
        return substitute(self.body, bound, lambda position, *rest: fetch(operands[position], *rest), guard)

    def evaluate(self, shape: Sequence[int], arrays: Sequence[Array]) -> Array:
        """Every element, on the host: for constants and shape arithmetic."""
        grid = dict(zip(self.variables, np.indices(tuple(map(int, shape)), sparse=True), strict=True))

        @cache
        def visit(x: Expr) -> Any:
            args = [visit(arg) for arg in x.args]
            match x.kind:
                case "constant":
                    return np.array(x.data, object if isinstance(x.data, Size) and x.dtype.kind == "i" else x.dtype)
                case "variable":
                    return grid[x]
                case "sum":
                    return np.asarray(
                        sum(arg * factor for arg, factor in zip(args, x.data[0], strict=True)) + x.data[1]
                    )
                case "quotient" | "remainder":
                    return np.asarray(args[0] // x.data if x.kind == "quotient" else args[0] % x.data)
                case "element":
                    return _elements(arrays[x.data], args, x)
                case "checked":
                    if np.any(((args[0] < 0) | (args[0] >= x.data[0])) & args[1]):
                        raise Invalid(x.data[1])
                    return args[0]
            return call_on_host(x.data, args, x.args, x.dtype)

        return np.broadcast_to(visit(self.body), tuple(map(int, shape)))


def _elements(array: Array, index: Sequence[Array], x: Expr) -> Array:
    if array.size == 0:
        return np.zeros((), x.dtype)
    # Both branches of a `where` are evaluated, so the one not taken may point outside.
    inside = tuple(np.clip(each.astype(np.int64), 0, size - 1) for each, size in zip(index, array.shape, strict=True))
    return np.asarray(array[inside], object if array.dtype == object else x.dtype)


def call_on_host(function: Any, arrays: Sequence[Array], operands: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    """A Function's result. Sizes stay Sizes where the function allows."""
    if not function.on_sizes:
        arrays = [array.astype(operand.dtype, copy=False) for array, operand in zip(arrays, operands, strict=True)]
    symbolic = any(array.dtype == object for array in arrays) and dtype.kind == "i"
    with np.errstate(all="ignore"):
        result = function.numpy(*arrays)
        return np.asarray(result, object) if symbolic else np.asarray(result).astype(dtype, copy=False)

"""Proves that the rows of a batch do not mix, so that several callers' rows may share one.

The model is traced with the number of rows as its only unknown. Each tensor must then be either the same for
every batch, or have one axis that runs over the rows, with each element read from its own row alone, by a
formula in which neither the row's number nor the number of rows appears.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, singledispatch

import numpy as np

from ..errors import ModelError
from ..kernels.attention.linear import LinearAttention
from ..kernels.contraction.convolution import Convolution
from ..kernels.contraction.product import Product
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import TRUE, Expr, Index, constant, divide, linear, symbol, variable, within
from ..kernels.language.functions import conversion
from ..kernels.language.sizes import Tape, exact_quotient, same, varies
from ..kernels.language.tensor import SMALL, Constant, Input, Tensor, holds_size, in_order
from ..kernels.language.types import INT32, INT64, register_type
from ..kernels.launch import Array
from ..kernels.ordered.scan import Scan
from ..kernels.ordered.sort import ArgSort
from ..kernels.recurrence import Recurrence
from ..kernels.reduce import Reduce
from .program import Program

MAX_INLINED = 40  # steps of index arithmetic that are followed
SAMPLE_SIZES = (32, 224, 1, 4096)
MAX_BOUNDED = 1 << 20  # elements of a constant whose range is looked at
EVERY = "every"

Read = tuple[Tensor, Index]


@dataclass(frozen=True)
class Rows:
    """Position p along `axis` belongs to row p // inner % rows."""

    axis: int
    inner: int


# For each output, how it divides among the rows. None if every caller gets all of it.
Division = dict[str, Rows | None]


def row_inputs(program: Program) -> set[str]:
    """The inputs whose first axis may vary."""
    return {info.name for info in program.inputs if info.shape and not isinstance(info.shape[0], int)}


def check_model(program: Program, max_rows: int) -> None:
    """Raises ModelError if rows mix at a sample size. Each size that really comes is proved again by `prove`."""
    if not (names := row_inputs(program)):
        raise ModelError("max_batch needs an input whose first axis may vary, and the model has none")
    required = [info for info in program.inputs if not info.optional and info.shape is not None]
    if any(not info.optional and info.shape is None for info in program.inputs):
        return
    for size in SAMPLE_SIZES:
        arrays = {}
        for info in required:
            declared = info.shape or ()
            free = [3 if (axis, len(declared)) == (1, 4) else size for axis in range(len(declared))]  # colours
            shape = [fixed if isinstance(fixed, int) else guess for fixed, guess in zip(declared, free, strict=True)]
            arrays[info.name] = np.broadcast_to(np.ones((), info.dtype), shape)
        try:
            prove(program, arrays, names, max_rows)
        except ModelError as error:
            if not isinstance(error.__cause__, Invalid):  # the sample does not fit the model
                raise
        else:
            return


def prove(program: Program, arrays: Mapping[str, Array], names: Collection[str], max_rows: int) -> Division:
    """For batches like this one, with up to `max_rows` rows in the inputs `names`."""
    tape = Tape([max_rows])
    rows = tape.inputs[0]
    values: dict[str, Tensor] = {}
    for name, array in arrays.items():
        if name not in program.on_host:
            values[name] = Input(name, (rows, *array.shape[1:]) if name in names else array.shape, array.dtype)
        elif name in names:
            raise ModelError(f'max_batch cannot be used: the values of input "{name}" decide a shape')
        else:
            values[name] = Constant(array)
    outputs = program.traced(values)
    proof = _Proof(rows)
    for node in in_order(outputs.values(), lambda node: not node.known):
        proof.add(node)
    division = {name: proof.division(name, output) for name, output in outputs.items()}
    for count in (*range(1, min(max_rows, 65)), max_rows - 1):
        if count and tape.replay([count]) is None:
            raise ModelError(f"max_batch cannot be used: the model treats {count} and {max_rows} rows differently")
    return division


@singledispatch
def reads(node: Tensor, index: Index) -> Iterable[Read] | None:
    """What one element of a node that has a kernel of its own is made from. None if that is not known."""
    return None


def _at(tensor: Tensor, fixed: Mapping[int, Expr]) -> Read:
    """The elements at `fixed` on some axes, and anywhere on the others."""
    return tensor, tuple(fixed.get(axis, variable(f"{EVERY}{axis}", size)) for axis, size in enumerate(tensor.shape))


@reads.register
def _(node: Reduce, index: Index) -> Iterable[Read]:
    return [_at(node.operands[0], {axis: each for axis, each in enumerate(index) if axis not in node.axes})]


@reads.register
def _(node: Product, index: Index) -> Iterable[Read]:
    (a, b), (batch, m, n) = node.operands, index
    return [_at(a, {0: batch, 1: m}), _at(b, {0: batch, 2: n})]


@reads.register
def _(node: Convolution, index: Index) -> Iterable[Read]:
    x, weights = node.operands
    return [_at(x, {0: index[0]}), _at(weights, {})]


@reads.register
def _(node: Scan, index: Index) -> Iterable[Read]:
    return [_at(node.operands[0], {0: index[0], 2: index[2]})]


@reads.register
def _(node: ArgSort | LinearAttention, index: Index) -> Iterable[Read]:
    return [_at(operand, {0: index[0]}) for operand in node.operands]


@reads.register
def _(node: Recurrence, index: Index) -> Iterable[Read]:
    inputs, parameters, initial, lengths, *weights = node.operands
    by_row = [_at(inputs, {1: index[2]}), _at(initial, {2: index[2]}), _at(lengths, {0: index[2]})]
    return [*by_row, *(_at(each, {}) for each in (parameters, *weights))]


class _Proof:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._row = variable("row", rows)
        self._numbers = itertools.count()
        self._layouts: dict[Tensor, Rows | None] = {}  # None where no element depends on the batch's rows
        # Index arithmetic is judged where it is used: a gather may well read x[row] with a row from a Range.
        self._inlined: dict[Tensor, int] = {}
        self._suspects: dict[Tensor, Tensor] = {}  # for such tensors that vary by row, the node that began it

    def add(self, node: Tensor) -> None:
        if isinstance(node, Input):
            self._layouts[node] = Rows(0, 1) if varies(*node.shape) else None
            return
        depth = 1 + max((self._inlined.get(operand, 0) for operand in node.operands), default=0)
        formula = node.inline or (isinstance(node, Constant) and 0 < node.size <= SMALL)
        arithmetic = formula and node.on_host and depth <= MAX_INLINED
        if isinstance(node, Constant):
            holds = not node.varying
            self._layouts[node] = None
        else:
            holds = node.known or any(self._holds(node, layout) for layout in self._candidates(node))
            self._layouts.setdefault(node, None)
        origin = next((self._suspects[operand] for operand in node.operands if operand in self._suspects), node)
        if not holds:
            if not arithmetic:
                raise self._refusal(node, origin)
            self._suspects[node] = origin
        if not holds or (arithmetic and not node.known and node.dtype.kind == "i"):
            self._inlined[node] = depth

    def division(self, name: str, output: Tensor) -> Rows | None:
        if output in self._suspects:
            raise self._refusal(self._suspects[output], self._suspects[output])
        axes = [axis for axis, size in enumerate(output.shape) if varies(size)]
        if not axes:
            return None
        inner = exact_quotient(output.shape[axes[0]], self._rows)
        if len(axes) > 1 or inner is None or varies(inner) or self._layouts[output] not in (None, Rows(axes[0], inner)):
            raise ModelError(f'max_batch cannot be used: node "{output.label}" scatters the rows of output "{name}"')
        return Rows(axes[0], inner)

    @staticmethod
    def _refusal(node: Tensor, origin: Tensor) -> ModelError:
        through = f', through "{origin.label}"' if origin.label not in ("", node.label) else ""
        return ModelError(f'max_batch cannot be used: at node "{node.label}"{through}, a row may depend on the others')

    def _candidates(self, node: Tensor) -> Iterator[Rows | None]:
        yield None
        axes = [axis for axis, size in enumerate(node.shape) if varies(size)]
        share = exact_quotient(node.shape[axes[0]], self._rows) if len(axes) == 1 else None
        if share is None or varies(share):
            return
        inners, stride = [share, 1], math.prod(node.shape[axes[0] + 1 :])
        for operand in node.operands:
            if layout := self._layouts[operand]:
                inners += [layout.inner, layout.inner * math.prod(operand.shape[layout.axis + 1 :]) // max(stride, 1)]
        yield from (Rows(axes[0], inner) for inner in dict.fromkeys(inners) if inner and share % inner == 0)

    def _holds(self, node: Tensor, layout: Rows | None) -> bool:
        index = [variable(f"i{axis}", size) for axis, size in enumerate(node.shape)]
        if layout:
            outer = variable("outer", node.shape[layout.axis] // self._rows // layout.inner)
            index[layout.axis] = (outer * self._rows + self._row) * layout.inner + variable("inner", layout.inner)
        if node.inline:
            values = [node.element(tuple(index), self._fetch, TRUE)]
        elif (parts := reads(node, tuple(index))) is not None:
            values = [self._fetch(operand, at, TRUE) for operand, at in parts]
            # Summing even a constant over the rows counts them.
            values += [each for _, at in parts for each in at if each.kind == "variable" and EVERY in each.data[0]]
        else:
            values = [constant(size) for each in (node, *node.operands) for size in each.shape]
            values += [self._row for operand in node.operands if operand in self._suspects]
        if holds := all(_is_free(_as_int32(value)) for value in values):
            self._layouts[node] = layout
        return holds

    def _fetch(self, tensor: Tensor, index: Index, guard: Expr) -> Expr:
        """Stands for an element. It mentions the row's number unless it is the same read for every row."""
        if tensor in self._inlined:
            return tensor.element(index, self._fetch, guard)
        rest = list(map(_as_int32, index))
        if layout := self._layouts[tensor]:
            coarse, inner = divide(rest[layout.axis], layout.inner)
            outer, row = divide(coarse, self._rows)
            rest[layout.axis : layout.axis + 1] = [outer, inner, row - self._row]
            if rest[layout.axis + 2].kind != "constant" or not same(rest[layout.axis + 2].data, 0):
                rest.append(self._row)
        else:
            rest = [each for each, size in zip(rest, tensor.shape, strict=True) if not varies(size)]
        name = f"value{next(self._numbers)}"  # unlike any other, so that no difference or choice simplifies away
        if not all(map(_is_free, rest)):
            return Expr("element", register_type(tensor.dtype), (self._row,), name)
        if tensor.known and tensor.dtype in (INT32, INT64) and 0 < tensor.size <= MAX_BOUNDED:
            low, high = (int(extreme(tensor.array())) for extreme in (np.min, np.max))
            if low > -(2**31) and high < 2**31:
                return (variable(name, high - low + 1) + low).astype(tensor.dtype)
        return symbol(name, tensor.dtype)


def _is_free(x: Expr) -> bool:
    """Whether it mentions neither the number of rows, nor an index that runs over them."""
    sizes = {"variable": 1, "checked": 0}
    return not any(
        holds_size(part) or (part.kind in sizes and varies(part.data[sizes[part.kind]])) for part in x.walk()
    )


def _as_int32(root: Expr) -> Expr:
    """The expression with its int64 arithmetic as int32, which simplifies."""

    @cache
    def visit(x: Expr) -> Expr:
        args = tuple(map(visit, x.args))
        match x.kind:
            case "constant" if x.dtype == INT64:
                return constant(x.data)
            case "symbol" if x.dtype == INT64:
                return symbol(x.data[0], INT32)
            case "sum":
                return linear(zip(args, x.data[0], strict=True), x.data[1])
            case "quotient" | "remainder":
                return divide(args[0], x.data)[x.kind == "remainder"]
            case "checked":
                return args[0] if within(args[0], x.data[0]) is TRUE else Expr("checked", INT32, (args[0],), x.data)
            case "call" if x.data in (conversion(INT32, INT64), conversion(INT64, INT32)):
                return args[0]
            case "call":
                return Expr.apply(x.data, args)
        return x

    return visit(root)

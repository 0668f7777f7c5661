"""Reductions. One kernel runs several over the same rows, so that a softmax or a normalisation is one launch.

Pooling and depthwise convolution are reductions too, over a view of each window.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from .builder import Generated, Job, Kernel
from .choices import Knob, choose
from .language import functions
from .language.expression import ZERO, Expr, Index, constant, replaced, sliding_variable, symbol, vector_variable
from .language.functions import Function
from .language.sizes import ceil_div, decide, derive, largest_dividing, rough, round_up, same, static_factor, varies
from .language.tensor import Tensor, settle
from .language.types import BOOL, FLOAT, INT32, INT64, DType, c_type, is_float, register_type
from .language.views import pad, permute, reshape
from .launch import Array, Launch
from .map import in_memory_order, vector_width
from .target import Settings

SPLIT = Knob("reduction group", 1, "reduce")
UNROLLED_TRIPS = 25
CPU_WORK = 16384  # elements for each work item
CPU_KEPT = 1 << 18  # floats of a row's terms
COSTLY = 8  # additions
LONG_ROW = {"gpu": 1 << 15, "cpu": 1 << 18}  # elements, from which more launches pay
PIECE = 4096
FEW_ROWS = 1024


class Reduce(Generated):
    """`combine` over `axes`, which stay with size 1. A `window` is a reduction that makes activations."""

    foldable = True

    def __init__(self, combine: Function, x: Tensor, axes: tuple[int, ...], window: bool = False) -> None:
        super().__init__([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype, [x], x.order)
        self.combine, self.axes, self.keeps_rounding = combine, axes, window

    def parameters(self) -> Hashable:
        return self.combine, self.axes, self.keeps_rounding

    def fold(self, *arrays: Array) -> Array:
        array = arrays[0] if arrays[0].dtype == object else arrays[0].astype(register_type(self.dtype), copy=False)
        start = identity(self.combine, self.dtype)
        result = np.asarray(cast(np.ufunc, self.combine.numpy).reduce(array, self.axes, keepdims=True, initial=start))
        return result if result.dtype == object else result.astype(self.dtype)

    def prepare(self, settings: Settings) -> Tensor:
        """A few very long rows would leave most of the device idle, so their pieces are reduced first."""
        x = self.operands[0]
        reduced = [axis in self.axes for axis in x.order if not same(x.shape[axis], 1)]
        if self.keeps_rounding or x.dtype not in (FLOAT, INT32, INT64) or reduced != sorted(reduced):
            return self
        rows, columns = self.size, math.prod(x.shape[axis] for axis in self.axes)
        if not decide(_needs_pieces, rows, columns, settings.target.kind, settings.target.compute_units):
            return self
        count = ceil_div(columns, PIECE)
        flat = reshape(permute(x, x.order), (rows, columns))
        padded = pad(flat, (rows, count * PIECE), fill=identity(self.combine, x.dtype))
        pieces = Reduce(self.combine, reshape(padded, (rows, count, PIECE)), (2,))
        whole = reshape(Reduce(self.combine, pieces, (1,)), [self.shape[axis] for axis in x.order])
        return permute(whole, [x.order.index(axis) for axis in range(x.rank)])

    def generate(self, job: Job) -> list[Launch]:
        return [_generate(job)]


def _needs_pieces(rows: int, columns: int, kind: str, units: int) -> bool:
    return 0 < 2 * rows <= units and columns >= LONG_ROW[kind]


def identity(combine: Function, dtype: DType) -> float:
    if combine in (functions.maximum, functions.minimum):
        limits = np.iinfo(register_type(dtype)) if not is_float(dtype) else None
        lowest, highest = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        return lowest if combine is functions.maximum else highest
    if combine is functions.log_add_exp:
        return -math.inf
    return int(combine in (functions.multiply, functions.logical_and))


def reduce(combine: Function, x: Tensor, axes: Sequence[int], keep: bool = True, window: bool = False) -> Tensor:
    """`combine` is add, multiply, maximum, minimum, logical_and or logical_or."""
    if x.dtype == BOOL:
        combine = (
            functions.logical_or if combine in (functions.maximum, functions.logical_or) else functions.logical_and
        )
    axes = tuple(sorted({axis % x.rank for axis in axes}))
    result = settle(Reduce(combine, x, axes, window)) if axes else x
    return result if keep else reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


def total(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return reduce(functions.add, x, axes, keep)


def mean(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return total(x, axes, keep) / math.prod(x.shape[axis] for axis in axes)


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    powers = functions.exp(x - reduce(functions.maximum, x, axes))
    return powers / total(powers, axes)


@dataclass(frozen=True)
class Split:
    """How rows and columns are dealt to work items."""

    row_width: int  # a vector holds this many neighbouring rows,
    column_width: int  # or this many columns of one row
    lanes: int  # work items that share a row
    group_rows: int  # vectors of rows that a group works on at once
    steps: int  # and how many times it does so


def cpu_steps(work: int) -> int:
    """How many rows of this many elements one work item takes."""
    return 1 << (CPU_WORK // max(1, work)).bit_length()


def _lanes_along(trips: int, rows: int, threads: int) -> int:
    """A warp to a row while rows are short, with a few vectors for each lane unless the rows are few."""
    each = 1 if rows <= FEW_ROWS else 3
    return min(threads if trips > 512 else 32, threads, 1 << (trips // each).bit_length() - (trips >= each))


def _choose_split(x: Tensor, kept: list[int], rows: int, columns: int, width: int, settings: Settings) -> Split:
    target = settings.target
    innermost = next((axis for axis in reversed(x.order) if not same(x.shape[axis], 1)), None)
    widths = [each for each in (2, 4, 8, 16) if each <= width]
    row_width = largest_dividing(x.shape[kept[-1]], widths) if kept and kept[-1] == innermost else 1
    along = innermost not in kept
    column_width = max((each for each in widths if varies(columns) or each <= columns), default=1) if along else 1
    trips = ceil_div(rough(columns), column_width)
    if target.kind == "cpu":
        if along and kept and not varies(columns) and columns < width:  # short rows, side by side
            row_width, column_width, trips = largest_dividing(rows, widths), 1, columns
            row_width = width if row_width < 4 and rows >= 4 * width else row_width
        elif not along and row_width < 4:  # most vectors lie within a line, and the last overlaps the one before it
            row_width = next((each for each in reversed(widths[1:]) if x.shape[kept[-1]] >= 2 * each), row_width)
        return Split(row_width, column_width, 1, 1, derive(cpu_steps, trips * width))
    threads = 1 << min(256, target.max_group_size).bit_length() - 1
    if along:
        lanes = decide(_lanes_along, trips, rows, threads)
    else:
        lanes = 1
        while trips >= 32 * lanes and lanes < threads and rough(rows) * lanes < 1024 * row_width * target.compute_units:
            lanes *= 4
        lanes = min(lanes, threads)
    return Split(row_width, column_width, lanes, threads // lanes, 1)


def _splits(split: Split, settings: Settings) -> list[Split]:
    """Other shapes of a GPU's group, in lanes by rows."""
    lanes, threads = split.lanes, split.lanes * split.group_rows
    shapes = [
        (lanes, threads // 2),
        (2 * lanes, threads),
        (lanes // 2, threads),
        (lanes, threads // 4),
        (4 * lanes, threads),
        (lanes // 4, threads),
    ]
    valid = [(across, size) for across, size in shapes if 1 <= across <= size and settings.target.kind == "gpu"]
    return [replace(split, lanes=across, group_rows=size // across) for across, size in valid]


def _generate(job: Job) -> Launch:
    kernel, group = Kernel(job), job.group
    reductions = cast(list[Reduce], group.anchors)
    x, axes = reductions[0].operands[0], reductions[0].axes
    kept, reduced = (
        [axis for axis in x.order if (axis in axes) == wanted and not same(x.shape[axis], 1)]
        for wanted in (False, True)
    )
    rows, columns = (math.prod(x.shape[axis] for axis in part) for part in (kept, reduced))
    split = _choose_split(x, kept, rows, columns, vector_width(group.root, job.settings), job.settings)
    split = choose(SPLIT, group.label, (rows, columns, len(reductions)), split, lambda: _splits(split, job.settings))
    ragged = static_factor(columns) % split.column_width != 0
    row = in_memory_order(sliding_variable("row", rows, split.row_width), x, kept)

    def index(column_width: int | None) -> Index:
        column = in_memory_order(vector_variable("column", columns, column_width), x, reduced) if column_width else {}
        return tuple((row | column).get(axis, ZERO) for axis in range(x.rank))

    totals: dict[Tensor, Expr] = {}
    width_of_term, costly = split.column_width * split.row_width, None
    declared, column_widths = "int row, int column", {"": split.column_width} | ({"_single": 1} if ragged else {})
    for number, reduction in enumerate(reductions):
        for name, column_width in column_widths.items():
            term = kernel.element(reduction.operands[0], index(column_width), totals)
            kernel.define(f"term{number}{name}", declared, term, column_width * split.row_width)
            if not name and term.dtype == FLOAT and term.kind == "call" and term.data.cost >= COSTLY:
                costly = number, term
        for width in (1, 2, 4, 8, 16):
            if width <= split.column_width or width == split.row_width:
                a, b = (symbol(name, reduction.dtype, width > 1) for name in "ab")
                kind = c_type(reduction.dtype, width)
                kernel.define(f"combine{number}_{width}", f"{kind} a, {kind} b", reduction.combine(a, b), width)
        start = constant(identity(reduction.combine, reduction.dtype), reduction.dtype)
        kernel.define(f"start{number}", "int row", start, split.column_width * split.row_width)
        totals[reduction] = symbol(f"total{number}", reduction.dtype, split.row_width > 1)
        declared += f", {c_type(reduction.dtype, split.row_width)} total{number}"
    # A CPU has room to keep a softmax's exponentials, rather than work them out again.
    may_keep = job.settings.target.kind == "cpu" and group.spreads and columns * split.row_width <= CPU_KEPT
    kept_term = costly if may_keep else None
    for name, each in column_widths.items() if group.spreads else [("", None)]:
        at, width = kernel.root_index(index(each)), (each or 1) * split.row_width
        value, parameters = kernel.element(group.root, at, totals), declared
        if kept_term and not name:
            value = replaced(value, kept_term[1], symbol("kept", FLOAT, width > 1))
            parameters += f", {c_type(FLOAT, width)} kept"
        kernel.define_store(f"finish{name}", parameters, at, value, width)

    trips = ceil_div(columns // split.column_width, split.lanes)
    partials = split.lanes * split.group_rows * split.row_width if split.lanes > 1 else 0
    constants = {
        "ROWS": rows,
        "COLUMNS": columns,
        "TRIPS": trips,
        "ROW_WIDTH": split.row_width,
        "COLUMN_WIDTH": split.column_width,
        "LANES": split.lanes,
        "GROUP_ROWS": split.group_rows,
        "STEPS": split.steps,
    }
    return kernel.launch(
        "reduce.cl",
        [ceil_div(ceil_div(rows, split.row_width), split.group_rows * split.steps)],
        [split.lanes * split.group_rows],
        constants,
        flops=x.size * (len(reductions) + 1),
        variant=f"reduce {split.row_width}x{split.column_width}, {split.lanes} lanes",
        local_bytes=sum(round_up(partials * max(4, each.dtype.itemsize), 128) for each in reductions),
        kinds=tuple((c_type(each.dtype), each.dtype == BOOL) for each in reductions),
        split=replace(split, steps=1),  # which may vary, and is a macro
        along=not kept or (bool(reduced) and x.order.index(reduced[-1]) > x.order.index(kept[-1])),
        ragged=ragged,
        spreads=group.spreads,
        keeps=kept_term and kept_term[0],
        kept_trips=kept_term and (CPU_KEPT // width_of_term if varies(trips) else max(1, trips)),
        unrolled=not varies(trips) and trips <= UNROLLED_TRIPS,
    )

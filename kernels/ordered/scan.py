"""Running sums and products."""

import math
from collections.abc import Hashable
from typing import cast

import numpy as np

from ..builder import Generated, Job, Kernel
from ..language import views
from ..language.expression import Index, constant, symbol, unflatten, variable, vector_variable
from ..language.functions import Function
from ..language.sizes import ceil_div, derive, largest_dividing, rough, same
from ..language.tensor import Tensor, settle
from ..language.types import c_type, register_type
from ..launch import Array, Launch
from ..map import vector_width
from ..reduce import cpu_steps, identity, reduce
from ..target import Settings

ITEMS = 4  # neighbouring elements for each work item, where several share a line
CPU_ROW = 128  # lines that advance together where they lie side by side, so that memory is read in order


class Scan(Generated):
    """Along the middle axis of [outer, length, inner], each element combined with all before it."""

    foldable = True
    keeps_rounding = False

    def __init__(self, combine: Function, x: Tensor) -> None:
        super().__init__(x.shape, x.dtype, [x])
        self.combine = combine

    def parameters(self) -> Hashable:
        return self.combine

    def fold(self, *arrays: Array) -> Array:
        kind = arrays[0].dtype
        wide = kind if kind == np.dtype(object) else register_type(kind)
        return cast(np.ufunc, self.combine.numpy).accumulate(arrays[0], 1, wide).astype(kind)

    def prepare(self, settings: Settings) -> Tensor:
        """Lines too few to fill a GPU are cut into pieces, and each piece starts from the total of those before."""
        (outer, length, inner), x, target = self.shape, self.operands[0], settings.target
        piece, busy = (2048, 2) if same(inner, 1) else (64, 1024)
        if target.kind == "cpu" or rough(length) <= 4 * piece or rough(outer * inner) >= busy * target.compute_units:
            return self
        count = ceil_div(length, piece)
        padded = views.pad(x, (outer, count * piece, inner), fill=identity(self.combine, self.dtype))
        pieces = views.reshape(padded, (outer * count, piece, inner))
        totals = views.reshape(reduce(self.combine, pieces, [1]), (outer, count, inner))
        before = views.reshape(scan(self.combine, totals, 1, exclusive=True), (outer * count, 1, inner))
        return views.narrow(views.reshape(self.combine(before, Scan(self.combine, pieces)), padded.shape), 1, 0, length)

    def generate(self, job: Job) -> list[Launch]:
        (outer, length, inner), kernel, target = self.shape, Kernel(job), job.settings.target
        lines, cpu = outer * inner, target.kind == "cpu"
        width = largest_dividing(inner, [w for w in (2, 4, 8, 16) if cpu and w <= vector_width(self, job.settings)])
        threads = 1 if cpu else 1 << min(256, target.max_group_size).bit_length() - 1
        shared = not cpu and same(inner, 1) and rough(length) > 4 * ITEMS
        if shared:
            threads = min(threads, 32 if rough(length) <= 64 * ITEMS else threads)
        abreast = CPU_ROW // width if cpu and inner > width else 1
        steps = derive(cpu_steps, rough(length) * width * abreast) if cpu else 1

        def index(width: int) -> Index:
            before, after = unflatten(vector_variable("line", lines, width), (outer, inner))
            return before, variable("at", length), after

        kind, (a, b) = c_type(self.dtype, width), (symbol(name, self.dtype, width > 1) for name in "ab")
        kernel.define("term", "int line, int at", kernel.element(self.operands[0], index(width)), width)
        kernel.define("start", "int line", constant(identity(self.combine, self.dtype), self.dtype), width)
        kernel.define("combine", f"{kind} a, {kind} b", self.combine(a, b), width)
        kernel.define_epilogue("int line, int at", index, [width])
        constants: dict[str, int | str] = {"LINES": lines, "LENGTH": length, "VALUE": kind, "WIDTH": width}
        constants |= {"STEPS": steps, "ABREAST": abreast, "LANES": threads, "ITEMS": ITEMS}
        groups = lines if shared else ceil_div(lines, width * abreast * steps * threads)
        return [kernel.launch("ordered/scan.cl", [groups], [threads], constants, shared=shared, width=width)]


def scan(combine: Function, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    if reverse:
        return views.flip(scan(combine, views.flip(x, axis), axis, exclusive), axis)
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    lines = views.pad(views.reshape(x, shape), shape, (0, int(exclusive), 0), identity(combine, x.dtype))
    return views.reshape(settle(Scan(combine, lines)), x.shape)

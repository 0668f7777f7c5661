"""Reductions whose number of terms differs from element to element, as over a region of interest."""

from collections.abc import Callable, Hashable, Sequence

from .builder import Generated, Job, Kernel
from .language.expression import Expr, Index, constant, symbol, unflatten, variable, variables, vector_variable
from .language.formula import Formula
from .language.functions import Function
from .language.sizes import ceil_div, largest_dividing
from .language.tensor import MAX_ELEMENTS, Tensor
from .language.types import c_type
from .launch import Launch
from .map import vector_width
from .reduce import identity


class Ragged(Generated):
    """`combine` over `term(index, step)` for each step below `counts[index[:-1]]`. Every read must be in range."""

    def __init__(
        self, combine: Function, shape: Sequence[int], counts: Tensor, term: Callable[[Index, Expr], Expr]
    ) -> None:
        self.step = variable("step", MAX_ELEMENTS)
        self.formula, operands = Formula.capture((*variables(shape), self.step), term(variables(shape), self.step))
        super().__init__(shape, self.formula.body.dtype, [*operands, counts])
        self.combine = combine

    def parameters(self) -> Hashable:
        return self.combine, self.formula

    def generate(self, job: Job) -> list[Launch]:
        kernel, target, channels = Kernel(job), job.settings.target, self.shape[-1]
        width = largest_dividing(channels, [each for each in (2, 4, 8, 16) if each <= vector_width(self, job.settings)])
        rows = self.size // channels
        row = unflatten(variable("row", rows), self.shape[:-1])
        index = (*row, vector_variable("column", channels, width))
        term = self.formula.at((*index, self.step), self.operands, lambda x, at, guard: kernel.element(x, at))
        so_far = symbol("so_far", self.dtype, width > 1)
        declared = f"int row, int column, int step, {c_type(self.dtype, width)} so_far"
        kernel.define("count", "int row", kernel.element(self.operands[-1], row))
        kernel.define("start", "int row", constant(identity(self.combine, self.dtype), self.dtype), width)
        kernel.define("advance", declared, self.combine(so_far, term), width)
        kernel.define_epilogue("int row, int column", lambda _: index, [width])
        threads = 1 if target.kind == "cpu" else min(128, target.max_group_size)
        share = channels // width if target.kind == "cpu" else 1
        constants: dict[str, int | str] = {"ROWS": rows, "VECTORS": channels // width, "SHARE": share}
        constants["vector_t"] = c_type(self.dtype, width)
        groups = ceil_div(rows if target.kind == "cpu" else self.size // width, threads)
        return [kernel.launch("ragged.cl", [groups], [threads], constants, width=width)]

"""The CPU's loader of A, which copies rows to private memory whatever view they come through. See rows.cl."""

from collections.abc import Callable

from ..builder import Kernel
from ..language.expression import Expr, unaligned_variable, variable
from ..language.sizes import static_factor, varies
from ..language.tensor import Tensor
from .operands import run_length


def define_rows(
    kernel: Kernel, a: Tensor, slice_depth: int, width: int, convert: Callable[[Expr], Expr] = lambda value: value
) -> tuple[dict[str, int | str], int]:
    """Gives the constants that rows.cl needs, and its `run_width`."""
    run = run_length(a)
    if static_factor(run) % slice_depth == 0:
        run = slice_depth
    width = next(each for each in (16, 8, 4, 2, 1) if each <= width and (varies(run) or each <= run))
    row, start = map(variable, ("batch", "m"), a.shape), variable("run", a.shape[2] // run) * run
    at = tuple(row)
    for name, lanes in [("load_a", width)] * (width > 1) + [("load_a_single", 1)]:
        k = unaligned_variable("k", run, lanes)
        kernel.define(name, "int batch, int m, int run, int k", convert(kernel.element(a, (*at, start + k))), lanes)
    return {"RUN": run, "WHOLE_RUNS": not varies(run) and slice_depth % run == 0}, width

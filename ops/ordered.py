"""Operators in which the order of elements matters: running totals, TopK and scatters."""

from functools import partial

from ..kernels.language import functions as f
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Tensor
from ..kernels.ordered.scan import scan
from .registry import axes_of, axis_of, operator


def _running(combine: Function, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return scan(combine, x, axes_of(axis, x.rank)[0], bool(exclusive), bool(reverse))


operator("CumSum", host=["axis"])(partial(_running, f.add))
operator("CumProd", host=["axis"])(partial(_running, f.multiply))


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return scan(f.log_add_exp, x, axis_of(axis, x.rank))

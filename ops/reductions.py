"""Reductions and softmax."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.functions import Function
from ..kernels.language.tensor import MAX_ELEMENTS, Map, Tensor
from ..kernels.language.types import INT32, INT64, is_float
from ..kernels.language.views import iota, reshape
from ..kernels.ordered.sort import sort_key
from ..kernels.reduce import Reduce, mean, reduce, softmax, total
from .arithmetic import as_float, log1p
from .registry import Numbers, axes_of, axis_of, operator

Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def _in_floats(reduction: Reduction) -> Reduction:
    """The sum on the way to a result may need more range than the input's type has."""
    return lambda x, axes, keep: reduction(as_float(x), axes, keep).astype(x.dtype)


def _mean(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return mean(as_float(x) if is_float(x.dtype) else x, axes, keep).astype(x.dtype)


def log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    top = reduce(f.maximum, x, axes)
    top = f.where(f.absolute(top) < math.inf, top, 0)
    result = f.log(total(f.exp(x - top), axes)) + top
    return result if keep else _without(result, axes)


def _without(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": _mean,
    "ReduceMax": partial(reduce, f.maximum),
    "ReduceMin": partial(reduce, f.minimum),
    "ReduceProd": partial(reduce, f.multiply),
    "ReduceL1": lambda x, axes, keep: total(f.absolute(x), axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: total(x * x, axes, keep),
    "ReduceL2": _in_floats(lambda x, axes, keep: f.sqrt(total(x * x, axes, keep))),
    "ReduceLogSum": _in_floats(lambda x, axes, keep: f.log(total(x, axes, keep))),
    "ReduceLogSumExp": _in_floats(log_sum_exp),
}


def _register(name: str, reduction: Reduction) -> None:
    @operator(name, host=["axes"])
    def run(x: Tensor, axes: Numbers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [] if axes is None else axes_of(axes, x.rank)
        return reduction(x, chosen if chosen or noop_with_empty_axes else range(x.rank), bool(keepdims))


for _name, _reduction in REDUCTIONS.items():
    _register(_name, _reduction)


def position_of(extreme: Function, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """The int32 index of the maximum or minimum along `axis`, which stays with size 1. A NaN wins."""
    length = x.shape[axis]
    if length == 0:
        raise Invalid(f"axis {axis} is empty")
    x = as_float(x) if is_float(x.dtype) else x
    key = sort_key(x if extreme is f.maximum else -x if is_float(x.dtype) else f.bitwise_not(x))
    places = iota(length, axis, x.rank)
    ranks = places if last else MAX_ELEMENTS - places
    if key.dtype == INT32:  # a key and a rank fit in one word, so one pass does
        best = reduce(f.maximum, f.shift_left(key.astype(INT64), 32) + ranks.astype(INT64), [axis]).astype(INT32)
    else:
        best = reduce(f.maximum, f.where(f.equal(key, reduce(f.maximum, key, [axis])), ranks, 0), [axis])
    return best if last else MAX_ELEMENTS - best


def _arg(extreme: Function, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    found = position_of(extreme, x, axis, bool(select_last_index)).astype(INT64)
    return found if keepdims else _without(found, [axis])


operator("ArgMax")(partial(_arg, f.maximum))
operator("ArgMin")(partial(_arg, f.minimum))


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> Sequence[int]:
    if opset < 13:  # it ran over all the axes from `axis` on
        return range(axis_of(1 if axis is None else axis, x.rank), x.rank)
    return [axis_of(-1 if axis is None else axis, x.rank)]


@operator("Softmax")
def softmax_(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return softmax(x, _softmax_axes(x, axis, opset))


def _log_of_total(shifted: Tensor, axes: Sequence[int]) -> Tensor:
    """log(sum(exp(shifted))), where the maximum is 0. Its term of 1 would swamp small ones, so it is kept apart."""
    is_top, x = f.equal(shifted, 0), as_float(shifted)
    rest, tops = total(f.where(is_top, 0, f.exp(x)), axes), total(is_top.astype(x.dtype), axes)
    return log1p(rest + (tops - 1))


@operator("Log")
def log(x: Tensor) -> Tensor:
    match x:  # a log-softmax that is spelt out
        case Reduce(combine=f.add, operands=(Map(function=f.exp, operands=(Map(function=f.subtract) as shifted,)),)):
            scores, top = shifted.operands
            if isinstance(top, Reduce) and (top.combine, top.operands, top.axes) == (f.maximum, (scores,), x.axes):
                return _log_of_total(shifted, x.axes).astype(x.dtype)
    return f.log(x)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    shifted = x - reduce(f.maximum, x, axes)
    return shifted - _log_of_total(shifted, axes).astype(x.dtype)


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    if x.size == 0:
        return x
    axis, *others = _softmax_axes(x, axis, opset)
    rows = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))) if others else x
    hot = f.equal(iota(rows.shape[axis], axis, rows.rank), position_of(f.maximum, rows, axis))
    return reshape(hot.astype(x.dtype), x.shape)

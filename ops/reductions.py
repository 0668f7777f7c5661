"""Reductions and softmax."""

from collections.abc import Callable, Sequence
from functools import partial

from ..kernels.language import functions as f
from ..kernels.language.tensor import Tensor
from ..kernels.reduce import mean, reduce, softmax, total
from .registry import Numbers, axes_of, axis_of, operator

Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]

REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": mean,
    "ReduceMax": partial(reduce, f.maximum),
    "ReduceMin": partial(reduce, f.minimum),
    "ReduceProd": partial(reduce, f.multiply),
}


def _register(name: str, reduction: Reduction) -> None:
    @operator(name, host=["axes"])
    def run(x: Tensor, axes: Numbers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [] if axes is None else axes_of(axes, x.rank)
        return reduction(x, chosen if chosen or noop_with_empty_axes else range(x.rank), bool(keepdims))


for _name, _reduction in REDUCTIONS.items():
    _register(_name, _reduction)


@operator("Softmax")
def softmax_(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    if opset < 13:  # it ran over all the axes from `axis` on
        return softmax(x, range(axis_of(1 if axis is None else axis, x.rank), x.rank))
    return softmax(x, [axis_of(-1 if axis is None else axis, x.rank)])

"""Operators that read elements at indices."""

from ..kernels.language.expression import Expr, Index, checked
from ..kernels.language.functions import where
from ..kernels.language.tensor import Constant, Tensor, compute, current_label
from ..kernels.language.views import narrow, reshape
from .registry import axis_of, operator


def position(index: Expr, size: int) -> Expr:
    """An index from data, which counts from the end if it is negative."""
    limit = f"{size} entries" if isinstance(size, int) else "the axis"
    return checked(
        where(index < 0, index + size, index),
        size,
        f'node "{current_label.get()}": an index is out of range for {limit}',
    )


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    end, length = axis + indices.rank, x.shape[axis]
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, Constant) and indices.size == 1 and -length <= (only := indices.sizes()[0]) < length:
        return reshape(narrow(x, axis, only + length if only < 0 else only, 1), shape)

    def body(index: Index) -> Expr:
        return x[*index[:axis], position(indices[index[axis:end]], length), *index[end:]]

    return compute(shape, body, x.dtype)

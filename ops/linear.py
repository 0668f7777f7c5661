"""Matrix products."""

from ..kernels.contraction.product import matmul
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index, checked
from ..kernels.language.tensor import Tensor, compute, current_label
from ..kernels.language.types import DOUBLE, is_float
from ..kernels.language.views import move_axis, permute
from ..kernels.ordered.determinant import Determinant
from ..kernels.reduce import total
from .registry import operator

operator("MatMul")(matmul)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.rank != 2:
        raise Invalid(f"the second operand has the shape {b.shape}, expected a matrix")
    y = matmul(move_axis(a, -1, -2) if transA else a, permute(b, (1, 0)) if transB else b)
    terms = [(y, alpha)] if c is None or beta == 0 else [(y, alpha), (c, beta)]
    whole = is_float(y.dtype) or all(factor == int(factor) for _, factor in terms)
    dtype = y.dtype if whole else DOUBLE
    scaled = [x.astype(dtype) if factor == 1 else x.astype(dtype) * factor for x, factor in terms]
    return sum(scaled[1:], scaled[0]).astype(y.dtype)


@operator("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, choices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    """Each row reads only the matrices that it chose."""
    weights = permute(weights, (0, 2, 1)) if transB else weights
    groups, depth, columns = weights.shape
    if choices.rank != 2 or x.shape != (choices.shape[0], depth):
        raise Invalid(f"rows {x.shape} and choices {choices.shape} do not suit weights {weights.shape}")
    message = f'node "{current_label.get()}": a group is out of range'
    chosen = compute(choices.shape, lambda index: checked(choices[index], groups, message))

    def term(index: Index) -> Expr:
        return x[index[0], index[2]] * weights[chosen[index[:2]], *index[2:]]

    order = (0, 1, 3, 2) if transB and not weights.known else (0, 1, 2, 3)
    y = total(compute((*choices.shape, depth, columns), term, x.dtype, order), [2], keep=False)
    return y if bias is None else y + compute(y.shape, lambda index: bias[chosen[index[:2]], index[2]], x.dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise Invalid(f"got the shape {x.shape}, expected square matrices")
    return Determinant(x)

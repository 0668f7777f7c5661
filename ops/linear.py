"""Matrix products."""

from ..kernels.contraction.product import matmul
from ..kernels.language.tensor import Tensor
from ..kernels.language.views import permute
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
    y = matmul(permute(a, (1, 0)) if transA else a, permute(b, (1, 0)) if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)

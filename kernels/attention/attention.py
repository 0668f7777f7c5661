"""softmax(score(Q K)) V as one node, so that the scores never reach memory."""

from collections.abc import Hashable, Sequence

from ..builder import Generated, Kernel
from ..language.expression import symbol, variable, vector_variable
from ..language.formula import Formula
from ..language.tensor import Tensor

DOT = "dot"


class Attention(Generated):
    """Queries [batch, M, D], keys [batch, L, D] and values [batch, L, E] give [batch, M, E].

    `score` turns the product of query m and key n into what the softmax sees: it scales, masks and biases.
    Its variables are (batch, m, n, that product), and it reads the `extras`. With `zero_if_empty`, a row
    whose keys are all masked gives zeros, not NaN.
    """

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, score: Formula, extras: Sequence[Tensor], zero_if_empty: bool
    ) -> None:
        self.batch, self.m, self.depth = q.shape
        self.length, self.width = v.shape[1:]
        super().__init__((self.batch, self.m, self.width), v.dtype, [q, k, v, *extras])
        self.score, self.zero_if_empty = score, zero_if_empty
        self.flops = 2 * self.batch * self.m * self.length * (self.depth + self.width)

    def parameters(self) -> Hashable:
        return self.score, self.zero_if_empty

    def define_score(self, kernel: Kernel, name: str = "score", width: int = 1) -> None:
        """Defines name(batch, m, n, dot), for `width` neighbouring keys."""
        dot = symbol(DOT, self.dtype, width > 1)
        at = (variable("batch", self.batch), variable("m", self.m), vector_variable("n", self.length, width), dot)
        value = self.score.at(at, self.operands[3:], lambda x, index, _: kernel.element(x, index))
        kernel.define(name, f"int batch, int m, int n, float{width if width > 1 else ''} {DOT}", value, width)

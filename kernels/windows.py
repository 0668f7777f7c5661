"""The sliding windows of convolution and pooling, as a view."""

from collections.abc import Sequence
from dataclasses import dataclass

from .language.expression import Expr, Index
from .language.tensor import Shape, Tensor
from .language.views import View


@dataclass(frozen=True)
class Windows:
    """One entry for each spatial axis. Windows may reach past the input on either side."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape  # the padding ahead of the input
    count: Shape  # the output's size

    def positions(self, window: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        axes = zip(window, tap, self.strides, self.dilations, self.before, strict=True)
        return [at * stride + offset * dilation - before for at, offset, stride, dilation, before in axes]


def patches(x: Tensor, windows: Windows, fill: float = 0) -> Tensor:
    """[batch, *spatial, channels] as [batch, *windows.count, *windows.kernel, channels]."""
    rank = len(windows.kernel)

    def locate(index: Index) -> list[Expr]:
        return [index[0], *windows.positions(index[1 : 1 + rank], index[1 + rank : -1]), index[-1]]

    shape = (x.shape[0], *windows.count, *windows.kernel, x.shape[-1])
    return View(x, shape, locate, fill, range(len(shape)))

"""Operators that draw random numbers."""

from collections.abc import Callable, Sequence

from ..kernels import draws
from ..kernels.language import functions as f
from ..kernels.language import views
from ..kernels.language.errors import Invalid
from ..kernels.language.tensor import Tensor, scalar_of
from ..kernels.language.types import BOOL, FLOAT, DType
from ..kernels.ordered.scan import scan
from ..kernels.reduce import reduce
from .arithmetic import as_float
from .registry import operator, type_of


def _uniform(shape: Sequence[int], kind: DType, seed: float | None = None, low: float = 0, high: float = 1) -> Tensor:
    return (low + (high - low) * draws.uniform(shape, kind, seed)).astype(kind)


def _normal(shape: Sequence[int], kind: DType, seed: float | None = None, mean: float = 0, scale: float = 1) -> Tensor:
    return (mean + scale * draws.normal(shape, kind, seed)).astype(kind)


def _register(name: str, draw: Callable[..., Tensor]) -> None:
    @operator(name)
    def of_shape(*, shape: Sequence[int], dtype: int = 1, **attributes: float) -> Tensor:
        return draw(shape, type_of(dtype), **attributes)

    @operator(f"{name}Like", shape_only=True)
    def like(x: Tensor, *, dtype: int | None = None, **attributes: float) -> Tensor:
        return draw(x.shape, x.dtype if dtype is None else type_of(dtype), **attributes)


_register("RandomUniform", _uniform)
_register("RandomNormal", _normal)


@operator("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    return (draws.uniform(x.shape, x.dtype, seed) < x).astype(x.dtype if dtype is None else type_of(dtype))


@operator("Multinomial")
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    if logits.rank != 2 or logits.shape[1] == 0:
        raise Invalid(f"got the shape {logits.shape}, expected (batch, classes)")
    (rows, classes), x = logits.shape, views.reshape(as_float(logits), (logits.shape[0], 1, logits.shape[1]))
    weights = f.exp(x - reduce(f.maximum, x, [2]))
    ends = scan(f.add, weights, 2)
    points = draws.uniform((rows, sample_size, 1), x.dtype, seed) * reduce(f.maximum, ends, [2])
    # The last class that starts by the point. Rounding could give one of no weight a sliver, so those are left out.
    starts = views.pad(ends, ends.shape, (0, 0, 1))
    reached = f.where((starts <= points) & (weights > 0), views.iota(classes, 2, 3), 0)
    return reduce(f.maximum, reached, [2], keep=False).astype(type_of(dtype))


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
    opset: int,
) -> list[Tensor]:
    if training is None or scalar_of(training) == 0:
        return [x, views.full(x.shape, 1, BOOL if opset >= 10 else x.dtype)]
    rate = f.where(training, ratio.astype(FLOAT) if isinstance(ratio, Tensor) else 0.5, 0.0)
    kept, wide = draws.uniform(x.shape, FLOAT, seed) >= rate, as_float(x)
    return [f.where(kept, wide / (1 - rate).astype(wide.dtype), 0).astype(x.dtype), kept]

"""The operators of ai.onnx.ml that prepare numeric features for a network."""

import math
from collections.abc import Sequence
from functools import partial

from ..kernels.language import functions as f
from ..kernels.language import views
from ..kernels.language.tensor import Tensor, tensor
from ..kernels.language.types import FLOAT, is_float
from .indexing import gather
from .reductions import REDUCTIONS
from .registry import choose, operator

ml_operator = partial(operator, domain="ai.onnx.ml")


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return gather(views.reshape(x, (1, x.size)) if x.rank == 1 else x, views.reshape(indices, [indices.size]), axis=-1)


@ml_operator("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0) -> Tensor:
    return ((x if is_float(x.dtype) else x.astype(FLOAT)) > threshold).astype(x.dtype)


@ml_operator("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    missing = f.is_nan(x) if math.isnan(replaced) else f.equal(x, replaced)
    return f.where(missing, tensor(imputed_value_floats or imputed_value_int64s, x.dtype), x)


@ml_operator("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.astype(FLOAT)
    size = REDUCTIONS[choose("norm", norm, {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"})](x, [-1], True)
    return f.where(f.equal(size, 0), x, x / size)


@ml_operator("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    return (x.astype(FLOAT) - tensor(offset, FLOAT)) * tensor(scale, FLOAT)

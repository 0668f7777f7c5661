"""Which float32 tensors may be stored as half precision under `precision="fp16"`.

What the graph shows to be at risk stays float32. Any other overflow is caught where the value is stored.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from .language.functions import exp
from .language.tensor import SMALL, Compute, Constant, Copy, Input, Map, Packed, Tensor, in_order
from .language.types import FLOAT, HALF, HALF_MAX, DType, is_float
from .language.views import View
from .quantized.matrix import PackedMatrix
from .target import Settings

LARGE_TABLE = 2**16  # elements; smaller constants, such as biases, stay float32 at no real cost


@dataclass(frozen=True)
class Traits:
    rounded: bool = False  # it follows from a product or a large table, so it has half precision's error already
    huge: bool = False  # a constant beyond half precision's range flows into it, as into a mask
    counted: bool = False  # it follows from integers alone, which half precision holds only up to 2048


_traits: WeakKeyDictionary[Tensor, Traits] = WeakKeyDictionary()
_fitting: WeakKeyDictionary[Tensor, dict[int, bool]] = WeakKeyDictionary()


def traits(x: Tensor) -> Traits:
    if x not in _traits:
        for node in in_order([x], lambda node: node not in _traits and not node.known):
            if node not in _traits:
                _traits[node] = _derive(node)
    return _traits[x]


def _derive(x: Tensor) -> Traits:
    if not is_float(x.dtype):
        return Traits(counted=x.dtype.itemsize > 1)
    if x.known:
        return Traits(huge=isinstance(x, Constant) and x.size <= SMALL and not _in_range(x))
    if isinstance(x, PackedMatrix):
        return Traits(counted=not x.fits_half)
    if isinstance(x, Input):
        return Traits()
    floats = [operand for operand in x.operands if is_float(operand.dtype)]
    sources = [_traits[operand] for operand in floats or x.operands if not operand.known]
    counted = all(each.counted for each in sources) and (bool(sources) or not floats)
    if not isinstance(x, Map | View | Compute | Copy):
        return Traits(rounded=x.keeps_rounding and not counted, counted=counted)
    huge = any(_traits[operand].huge for operand in floats) and not (isinstance(x, Map) and x.function is exp)
    huge |= isinstance(x, View) and abs(x.fill or 0) > HALF_MAX
    from_table = isinstance(x, Compute) and any(each.known and each.size >= LARGE_TABLE for each in floats)
    return Traits(from_table or any(each.rounded for each in sources), huge, counted)


def _in_range(x: Tensor) -> bool:
    array = x.array()
    return array.size == 0 or bool(np.maximum(array.max(), -array.min()) <= HALF_MAX)


def fits_half(x: Tensor) -> bool:
    """Whether an operand of a product may be rounded to half precision."""
    if not x.known:
        return not traits(x).counted
    # The answer takes a pass over the weight, so it is kept with the model's array, which outlives a trace.
    largest = max((node for node in in_order([x]) if not node.operands), key=lambda node: node.size)
    answers = _fitting.setdefault(largest, {})
    key = hash(x.key)
    if key not in answers:
        answers[key] = _in_range(x)
    return answers[key]


def stored_type(x: Tensor, settings: Settings) -> DType:
    """The type that `x` has in device memory, if it is stored."""
    if isinstance(x, Copy):
        return x.stored
    if not settings.half or x.dtype != FLOAT or isinstance(x, Packed):
        return x.dtype
    if x.known:
        return HALF if x.size >= LARGE_TABLE and fits_half(x) else FLOAT
    own = traits(x)
    return HALF if own.rounded and not own.huge else FLOAT

"""Which float32 tensors may be stored as half precision under `precision="fp16"`.

What the graph shows to be at risk stays float32. Any other overflow is caught where the value is stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from .language.functions import divide, exp, maximum, minimum
from .language.sizes import same
from .language.tensor import Compute, Copy, Input, Map, Packed, Tensor, in_order
from .language.types import BOOL, FLOAT, HALF, HALF_MAX, DType, is_float, register_type
from .language.views import View
from .quantized.matrix import PackedMatrix
from .target import Settings

LARGE_TABLE = 2**16  # elements; smaller constants, such as biases, stay float32 at no real cost
WHOLE_NUMBERS = 2048  # half precision holds every integer up to this
FAINT = 2.0**-12  # a weight that is all below this would be mostly subnormal

_ARITHMETIC = {"add", "subtract", "multiply", "divide", "negate", "absolute", "copy_sign", "where", "convert"}
_ARITHMETIC |= {"floor", "ceil", "rint", "fmod"}


@dataclass(frozen=True)
class Traits:
    rounded: bool = False  # it follows from a product or a large table, so it has half precision's error already
    huge: bool = False  # a constant that would swamp other values flows into it, as into a mask
    counted: bool = False  # it follows from integers by arithmetic alone


class Span(NamedTuple):
    largest: float
    whole: bool  # it is all integers, some of which half precision lacks


_traits: WeakKeyDictionary[Tensor, Traits] = WeakKeyDictionary()
_spans: WeakKeyDictionary[Tensor, dict[int, Span]] = WeakKeyDictionary()


def mark_exact(outputs: Sequence[Tensor]) -> None:
    """Marks what leads to a function that magnifies rounding, such as a sine or a cast to an index.

    The marks go back through elementwise work, and through products that only arithmetic has led to.
    They stop at a network's layers, whose results are approximate in any case.
    """
    nodes = [node for node in in_order(outputs, lambda node: not node.known) if not node.known]
    layered: set[Tensor] = set()
    for node in nodes:
        if not is_float(node.dtype):
            is_layer = node.dtype.itemsize == 1 and node.dtype != BOOL  # a quantised activation
        else:
            is_layer = isinstance(node, Map) and node.function.name not in _ARITHMETIC
            is_layer |= not layered.isdisjoint(node.operands)
        if is_layer:
            layered.add(node)
    for node in reversed(nodes):
        passes = node.exact and (
            isinstance(node, Map | View | Compute | Copy) or not node.keeps_rounding or node not in layered
        )
        for operand in node.operands if passes else _magnified(node):
            if operand.dtype == FLOAT and not operand.known:
                operand.exact = True


def _magnified(x: Tensor) -> Sequence[Tensor]:
    if isinstance(x, Map) and x.function.magnifies:
        return x.operands
    calls = (part for part in x.formula.body.walk() if part.kind == "call") if isinstance(x, Compute) else ()
    return [
        x.operands[part.data] for call in calls if call.data.magnifies for part in call.walk() if part.kind == "element"
    ]


def traits(x: Tensor) -> Traits:
    if x not in _traits:
        for node in in_order([x], lambda node: node not in _traits and not node.known):
            if node not in _traits:
                _traits[node] = _derive(node)
    return _traits[x]


def _derive(x: Tensor) -> Traits:
    if not is_float(x.dtype):
        return Traits(counted=x.dtype.itemsize > 1)
    if x.known or isinstance(x, Input):
        return Traits()
    if isinstance(x, PackedMatrix):
        return Traits(counted=not x.fits_half)
    floats = [operand for operand in x.operands if is_float(operand.dtype)]
    sources = [_traits[operand] for operand in floats or x.operands if not operand.known]
    counted = all(each.counted for each in sources) and (bool(sources) or not floats)
    if not isinstance(x, Map | View | Compute | Copy):
        return Traits(rounded=x.keeps_rounding and not counted and not x.exact, counted=counted)
    function = x.function if isinstance(x, Map) else None
    if function in (maximum, minimum):  # a constant here is a bound
        floats = [operand for operand in floats if not operand.known]
    huge = function is not exp and any(map(_is_huge, floats[:1] if function is divide else floats))
    huge |= isinstance(x, View) and abs(x.fill or 0) > WHOLE_NUMBERS
    from_table = isinstance(x, Compute) and any(each.known and _is_half_table(each) for each in floats)
    rounded = (from_table or any(each.rounded for each in sources)) and not x.exact
    return Traits(rounded, huge, counted and (function is None or function.name in _ARITHMETIC))


def _is_huge(x: Tensor) -> bool:
    return not _span(x).largest <= 2 * WHOLE_NUMBERS if x.known else _traits[x].huge


def _span(x: Tensor) -> Span:
    # The answer takes a pass over the weight, so it is kept with the model's array, which outlives a trace.
    spans = _spans.setdefault(
        max((node for node in in_order([x]) if not node.operands), key=lambda node: node.size), {}
    )
    if (key := hash(x.key)) not in spans:
        array = x.array().astype(register_type(x.dtype), copy=False)
        largest = float(np.maximum(array.max(initial=0), -array.min(initial=0)))
        spans[key] = Span(largest, largest > WHOLE_NUMBERS and np.array_equal(array, np.rint(array)))
    return spans[key]


def fits_half(x: Tensor) -> bool:
    """Whether an operand of a product may be rounded to half precision."""
    if not x.known:
        return not (x.exact or traits(x).counted)
    largest, whole = _span(x)
    return (largest == 0 or FAINT <= largest <= HALF_MAX) and not whole


def _is_half_table(x: Tensor) -> bool:
    return x.size >= LARGE_TABLE and fits_half(x)


def without_division(x: Tensor) -> Tensor:
    """Many values that have half precision's error already are multiplied by their shared divisor's inverse."""
    if not (isinstance(x, Map) and x.function is divide and x.dtype == FLOAT and traits(x).rounded):
        return x
    top, bottom = x.operands
    if same(bottom.size, x.size):
        return x
    inverse = 1 / bottom
    inverse.exact = not inverse.known  # that of a large number would be subnormal as a half
    return top * inverse


def stored_type(x: Tensor, settings: Settings) -> DType:
    """The type that `x` has in device memory, if it is stored."""
    if isinstance(x, Copy):
        return x.stored
    if not settings.half or x.dtype != FLOAT or isinstance(x, Packed):
        return x.dtype
    if x.known:
        return HALF if _is_half_table(x) else FLOAT
    own = traits(x)
    return HALF if own.rounded and not own.huge else FLOAT

"""Values between stages: how a stage is told of them, and how it hands them on."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..kernels.language.functions import reinterpretation
from ..kernels.language.sizes import Size, Tape, static_factor, varies
from ..kernels.language.tensor import SMALL, Constant, Input, Tensor
from ..kernels.language.types import FLOAT, INT32, INT64, DType
from ..kernels.launch import Array
from .steps import FEW
from .trace import Shown, Value

INT32_RANGE = range(-(2**31) + 1, 2**31 - 1)


class Varying(NamedTuple):
    """A size that the next trace must not rely on. Those with the same symbol and value become one unknown."""

    value: int
    symbol: Hashable
    factor: int = 1  # it is always a multiple of this


type Extent = int | Varying


def plain(extent: Extent) -> int:
    return extent.value if isinstance(extent, Varying) else extent


@dataclass(frozen=True)
class Held:
    """A tensor in C order. Its `data` is an array, memory on the device, or None if `numbers` say it all."""

    dtype: DType
    shape: tuple[Extent, ...]
    data: Any = None
    numbers: tuple[Extent, ...] | None = None  # a few integers, or the bits of a few floats, to be traced as sizes
    content: bytes | None = None  # any other elements that the tracer is to see

    @classmethod
    def of(cls, array: Array) -> "Held":
        return cls(array.dtype, array.shape, array)

    def array(self) -> Any:
        """Its `data`, made from its `numbers` if need be."""
        if self.data is not None or self.numbers is None:
            return self.data
        return (
            np.array(list(map(plain, self.numbers)), object).astype(self.dtype).reshape(tuple(map(plain, self.shape)))
        )

    def shown(self, name: str) -> "Held":
        """The same tensor, with its elements in the tracer's sight. They must be on the host."""
        array = self.array()
        if self.dtype not in (INT32, INT64, FLOAT) or not 0 < array.size <= FEW:
            return Held(self.dtype, array.shape, array, content=array.tobytes())
        values = enumerate(array.ravel().view(INT32 if self.dtype == FLOAT else self.dtype).tolist())
        numbers = tuple(Varying(value, (name, at)) if value in INT32_RANGE else value for at, value in values)
        return Held(self.dtype, array.shape, array, numbers)


# A constant stays the lazy tensor that it was, so that it can still be folded and packed.
type Carried = Held | Tensor | tuple[Carried, ...] | None


def leaf_name(name: str, position: int) -> str:
    return f"{name}\0{position}"


class _Unknown(NamedTuple):
    number: int
    factor: int


class _Form(NamedTuple):
    """What a trace may rely on of a held tensor."""

    dtype: DType
    shape: tuple[int | _Unknown, ...]
    numbers: tuple[int | _Unknown, ...] | None
    content: bytes | None
    on_device: bool


@dataclass(frozen=True)
class _Known:
    key: Hashable
    tensor: Tensor = field(compare=False)


type Forms = tuple[tuple[str, Any], ...]


def describe(values: Mapping[str, Carried]) -> tuple[Forms, tuple[int, ...], dict[str, Any]]:
    """The values taken apart: what a trace may rely on, the sizes that may vary, and each tensor's data."""
    unknowns: dict[Varying, int] = {}
    data: dict[str, Any] = {}
    forms = tuple((name, _form(name, value, unknowns, data)) for name, value in values.items())
    return forms, tuple(each.value // each.factor for each in unknowns), data


def _form(name: str, value: Carried, unknowns: dict[Varying, int], data: dict[str, Any]) -> Hashable:
    """Not a closure: one that calls itself is a cycle, which would keep `data` on the device until a collection."""

    def extents(sizes: tuple[Extent, ...]) -> tuple[int | _Unknown, ...]:
        return tuple(
            _Unknown(unknowns.setdefault(size, len(unknowns)), size.factor) if isinstance(size, Varying) else size
            for size in sizes
        )

    if isinstance(value, Held):
        data[name] = value.data
        on_device = value.data is not None and not isinstance(value.data, np.ndarray)
        numbers = None if value.numbers is None else extents(value.numbers)
        return _Form(value.dtype, extents(value.shape), numbers, value.content, on_device)
    if isinstance(value, tuple):
        return tuple(_form(leaf_name(name, at), item, unknowns, data) for at, item in enumerate(value))
    return None if value is None else _Known(value.key, value)


class Boundary:
    """The tensors that enter and leave one stage's trace."""

    def __init__(self, forms: Forms, tape: Tape) -> None:
        self._tape = tape
        self.inputs: dict[str, Input] = {}
        self.outputs: dict[str, Tensor] = {}
        self.on_device: set[str] = set()  # the inputs that are there already
        self.staying: set[str] = set()  # the outputs that are not downloaded
        self._names: dict[tuple[Tensor, bool], str] = {}
        self.values = {name: self._enter(name, form) for name, form in forms}

    def _sizes(self, extents: tuple[int | _Unknown, ...]) -> tuple[int, ...]:
        return tuple(self._tape.inputs[e.number] * e.factor if isinstance(e, _Unknown) else e for e in extents)

    def _enter(self, name: str, form: Any) -> Any:
        if form is None or isinstance(form, _Known):
            return form and form.tensor
        if not isinstance(form, _Form):
            return tuple(self._enter(leaf_name(name, at), item) for at, item in enumerate(form))
        shape = self._sizes(form.shape)
        if form.numbers is not None:
            numbers = np.array(self._sizes(form.numbers), object).reshape(shape)
            if form.dtype == FLOAT:
                return reinterpretation(FLOAT)(Constant(numbers, INT32))
            return Constant(numbers, form.dtype)
        if form.content is None:
            self.inputs[name] = Input(name, shape, form.dtype)
        else:
            self.inputs[name] = shown = Shown(name, shape, form.dtype)
            shown.content = Constant(np.frombuffer(form.content, form.dtype).reshape(shape))
        if form.on_device:
            self.on_device.add(name)
        return self.inputs[name]

    def leave(self, name: str, value: Value, *, wanted: bool = False, final: bool = False) -> Carried:
        """How a value is handed on: `settled` fills it in. A `final` one is the caller's, and so a copy of its own."""
        if not isinstance(value, Tensor):
            return value and tuple(self.leave(leaf_name(name, at), item, final=final) for at, item in enumerate(value))
        if not final:
            if value.known:
                return value
            if isinstance(value, Constant) and value.dtype.kind == "i":
                return Held(value.dtype, value.shape, numbers=tuple(value.value.flat))
            if isinstance(value, Input) and not (wanted and value.name in self.on_device):
                return Held(value.dtype, value.shape, (False, value.name))
        stays = not (final or wanted) and (varies(value.size) or value.size > SMALL)
        name = name if final else self._names.setdefault((value, stays), name)
        self.outputs[name] = value
        if stays:
            self.staying.add(name)
        return Held(value.dtype, value.shape, (True, name))


def evaluated(value: Carried, value_of: Callable[[int], int]) -> Carried:
    """What `Boundary.leave` gave, at one batch's sizes."""

    def extents(sizes: Any) -> tuple[Extent, ...]:
        return tuple(
            Varying(value_of(size), id(size), static_factor(size)) if isinstance(size, Size) else int(size)
            for size in sizes
        )

    if isinstance(value, Held):
        return replace(value, shape=extents(value.shape), numbers=value.numbers and extents(value.numbers))
    return tuple(evaluated(item, value_of) for item in value) if isinstance(value, tuple) else value


def settled(value: Carried, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Carried:
    """And with the data of one run."""
    if isinstance(value, Held) and value.data is not None:
        is_output, name = value.data
        return Held(value.dtype, value.shape, (outputs if is_output else inputs)[name])
    return tuple(settled(item, inputs, outputs) for item in value) if isinstance(value, tuple) else value

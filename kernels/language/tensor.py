"""Lazy tensors: the few primitives that every operator is written in."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, cast
from weakref import WeakValueDictionary

import numpy as np

from ..launch import Array
from ..target import Settings
from .errors import Invalid, Unsupported
from .expression import ZERO, Expr, Index, as_index, constant, flatten, variables
from .formula import Fetch, Formula, call_on_host
from .functions import Function, Operand, equal, where
from .sizes import Size, derive, like, same, varies
from .types import DType, register_type

Shape = tuple[int, ...]

MAX_ELEMENTS = 2**31 - 2**20  # kernels index with int32, and round their sizes up
SMALL = 64  # constants of up to this many elements are folded at once, for shape arithmetic

# The model's name for the tensors being made.
current_label: ContextVar[str] = ContextVar("current_label", default="")


class Key:
    """Equal keys are one object, so comparing two takes no time, however deep the graphs that they name."""

    __slots__ = ("__weakref__", "_hash", "_parts")
    _all: ClassVar[WeakValueDictionary[tuple[Hashable, ...], Key]] = WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def of(cls, *parts: Hashable) -> Key:
        with cls._lock:
            return cls._all.setdefault(parts, cls(parts))


class Tensor(Operand):
    """A node of the graph. It never changes once made.

    `order` lists the axes from outermost to innermost, as the tensor lies in memory if it is stored.
    Convolutions make it channels-last, and other nodes inherit it, so layouts need no pass of their own.
    """

    priority = 1
    inline: ClassVar[bool] = False  # whether `element` can compute it inside another kernel
    foldable: ClassVar[bool] = False  # whether `fold` can compute it on the host
    sets_order: ClassVar[bool] = False  # whether its kernel is slow to store in any other order
    exact = False  # what follows would magnify its rounding; `precision.mark_exact` decides
    keeps_rounding = True  # whether half precision suits the result of its kernel; statistics say no
    _key: Key | None = None

    def __init__(
        self, shape: Iterable[int], dtype: DType, operands: Iterable[Tensor] = (), order: Iterable[int] | None = None
    ) -> None:
        self.shape: Shape = tuple(size if isinstance(size, Size) else int(size) for size in shape)
        self.dtype = np.dtype(dtype)
        self.operands = tuple(operands)
        self.rank = len(self.shape)
        self.order: Shape = tuple(range(self.rank) if order is None else order)
        self.size: int = math.prod(self.shape)
        self.label = current_label.get()
        self.since_product: float = (
            0 if self.sets_order else 1 + min((each.since_product for each in self.operands), default=math.inf)
        )
        if any(size < 0 for size in self.shape):
            raise Invalid(f"the result would have the shape {self.shape}")
        if self.size > MAX_ELEMENTS:
            raise Invalid(f"a tensor of shape {self.shape} is past the limit of {MAX_ELEMENTS:,} elements")
        # It follows from constants and shapes alone.
        self.on_host: bool = self.foldable and all(operand.on_host for operand in self.operands)
        # It is the same in every batch and no larger than what it comes from, so it is folded into a weight.
        self.known: bool = (
            self.on_host
            and not self.is_varying()
            and all(operand.known for operand in self.operands)
            and self.size <= 2 * sum(operand.size for operand in self.operands) + 2**16
        )
        # It is the same in every batch too, but comes from packed weights, and so is only computed on the device.
        self.from_packed: bool = any(each.from_packed for each in self.operands) and all(
            each.from_packed or each.known for each in self.operands
        )

    def is_varying(self) -> bool:
        """Whether the node itself holds a Size."""
        return varies(*self.shape)

    def parameters(self) -> Hashable:
        """With its class, shape, type and operands, all that decides the value. By default, it is like no other."""
        return object()

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        raise NotImplementedError

    def fold(self, *arrays: Array) -> Array:
        raise NotImplementedError

    def prepare(self, settings: Settings) -> Tensor:
        """An equal tensor, in the terms that this device runs best. New nodes in it are prepared in turn."""
        return self

    def with_operands(self, operands: Sequence[Tensor]) -> Self:
        if all(new is old for new, old in zip(operands, self.operands, strict=True)):
            return self
        twin = copy.copy(self)
        twin.operands, twin._key = tuple(operands), None
        return twin

    @property
    def key(self) -> Key:
        """Names a known tensor's value, across traces."""
        if self._key is None:
            for node in in_order([self], lambda node: node._key is None):
                own: tuple[Any, ...] = type(node), node.shape, node.dtype, node.parameters()
                node._key = node._key or Key.of(*own, *(each._key for each in node.operands))
        return cast(Key, self._key)

    def array(self) -> Array:
        """The value of a tensor that is `on_host`. Integers may be Size objects."""
        if not self.on_host:
            raise Unsupported("a value that decides a shape is computed from the data")
        arrays: dict[Tensor, Array] = {}
        with np.errstate(all="ignore"):  # infinities and NaNs are values like any other
            for node in in_order([self]):
                arrays[node] = node.fold(*(arrays[operand] for operand in node.operands))
        return arrays[self]

    def sizes(self) -> list[int]:
        """The elements of an integer tensor that is `on_host`, to use as sizes."""
        if self.known or not self.on_host or isinstance(self, Constant):
            return cast(list[int], self.array().ravel().tolist())
        # They come through arithmetic that Size does not follow, so the tape repeats that for each batch.
        nodes = in_order([self], lambda node: not node.known)
        held = [each for node in nodes if isinstance(node, Constant) for each in node.varying]
        if held and not any(node.is_varying() for node in nodes):
            return [derive(Refold(self.key, at, nodes), *held) for at in range(self.size)]
        values: list[int] = self.array().ravel().tolist()
        source = next((size for node in nodes for size in (*held, *node.shape) if isinstance(size, Size)), None)
        return values if source is None or varies(*values) else [like(value, source) for value in values]

    def __getitem__(self, index: Expr | int | Sequence[Expr | int]) -> Expr:
        """One element, for use in `compute`."""
        index = tuple(map(as_index, index if isinstance(index, Sequence) else [index]))
        assert len(index) == self.rank
        return Expr("element", register_type(self.dtype), index, self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label!r} {self.dtype} rank {self.rank}>"

    @classmethod
    def apply(cls, function: Function, operands: Sequence[Any]) -> Tensor:
        dtype = register_type(function.number_type(operands))
        tensors = [each if isinstance(each, Tensor) else tensor(each, dtype) for each in operands]
        return settle(Map(function, tensors, function.number_type(operands)))


def in_order(outputs: Iterable[Tensor], enter: Callable[[Tensor], bool] = lambda _: True) -> list[Tensor]:
    """Every node that `outputs` need, each after its operands. Operands are skipped where `enter` is false."""
    done: dict[Tensor, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready or not enter(node):
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands) if operand not in done)]
    return list(done)


class Input(Tensor):
    def __init__(self, name: str, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.name = name


class Constant(Tensor):
    """An array on the host. A small one may hold Size objects."""

    foldable = True

    def __init__(self, array: Array, dtype: DType | None = None) -> None:
        dtype = array.dtype if dtype is None else dtype
        if array.dtype == object and dtype.kind == "i" and not all(-(2**31) <= each < 2**31 for each in array.flat):
            array = np.array([_wrapped(each, dtype) for each in array.flat], object).reshape(array.shape)
        self.varying = [each for each in array.flat if isinstance(each, Size)] if array.dtype == object else []
        self.value = array if self.varying else array.astype(dtype, copy=False)
        super().__init__(array.shape, dtype)
        self.known = not self.varying
        self._identity = object()  # not the constant itself, which the table of keys would keep alive

    def parameters(self) -> Hashable:
        if self.varying:
            return tuple(self.value.flat)
        return self.value.tobytes() if self.size <= SMALL else self._identity

    def fold(self, *arrays: Array) -> Array:
        return self.value

    def array(self) -> Array:
        return self.value

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        position, values = flatten(index, self.shape), [constant(each, self.dtype) for each in self.value.flat]
        result = values[0]
        for number, value in enumerate(values[1:], 1):
            result = where(equal(position, number), value, result)
        return result


def _wrapped(number: int, dtype: DType) -> int:
    """Kernels take a Size as an int32, so a larger one is fixed. It overflows as its type would."""
    half = 1 << 8 * dtype.itemsize - 1
    return number if -(2**31) <= number < 2**31 else (int(number) + half) % (2 * half) - half


@dataclass(frozen=True)
class Refold:
    """One element of the last of `nodes`, given plain values for the Sizes that their constants hold."""

    key: Key
    position: int
    nodes: Sequence[Tensor] = field(compare=False)

    def __call__(self, *values: int) -> int:
        given, arrays = iter(values), dict[Tensor, Array]()
        for node in self.nodes:
            if isinstance(node, Constant) and node.varying:
                flat = [next(given) if isinstance(each, Size) else each for each in node.value.flat]
                arrays[node] = np.array(flat, node.dtype).reshape(node.shape)
            else:
                arrays[node] = node.array() if node.known else node.fold(*map(arrays.__getitem__, node.operands))
        return int(arrays[self.nodes[-1]].flat[self.position])


def tensor(values: Any, dtype: Any = None) -> Constant:
    """A constant from an array, a number or a list. Sizes are welcome, and make it int64 by default."""
    array = np.asarray(values)
    if array.dtype == object:
        return Constant(array, np.dtype(np.int64 if dtype is None else dtype))
    with np.errstate(all="ignore"):
        return Constant(array, None if dtype is None else np.dtype(dtype))


def scalar_of(x: Tensor) -> float | None:
    """The value of a constant with one element."""
    return float(x.value.item()) if isinstance(x, Constant) and x.known and x.size == 1 else None


def settle(node: Tensor) -> Tensor:
    """`node`, folded now if it is a small piece of shape arithmetic."""
    if not node.on_host or varies(*node.shape) or node.size > SMALL:
        return node
    if not all(isinstance(operand, Constant) for operand in node.operands):
        return node
    # Other arithmetic on sizes is left to the kernels, since folding it would tie the trace to one batch.
    follows_sizes = node.dtype.kind in "ib" and (not isinstance(node, Map) or node.function.on_sizes)
    if node.known or (follows_sizes and all(each.known or each.dtype.kind == "i" for each in node.operands)):
        return Constant(node.array(), node.dtype)
    return node


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(size, 1) or same(size, result[axis]):
                continue
            if same(result[axis], 1) or (size != result[axis] and result[axis] == 1):
                result[axis] = size
            elif size != result[axis] and size != 1:
                raise Invalid(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def broadcast_index(index: Index, shape: Shape, operand_shape: Shape) -> Index:
    """Where an operand is read for the element at `index` of a result of `shape`."""
    skipped = len(shape) - len(operand_shape)
    sizes = zip(index[skipped:], shape[skipped:], operand_shape, strict=True)
    return tuple(ZERO if same(own, 1) or own != size else each for each, size, own in sizes)


def inherited_order(shape: Shape, operands: Iterable[Tensor]) -> Shape | None:
    """That of the nearest product, whose kernel will store the result. Else of the fullest with an unusual one."""
    alike = [each for each in operands if each.rank == len(shape) and not each.on_host]
    if made := [each for each in alike if each.since_product < math.inf and all(map(same, each.shape, shape))]:
        return min(made, key=lambda each: each.since_product).order
    unusual = [each for each in alike if each.order != tuple(range(len(shape)))]
    return max(unusual, key=lambda each: sum(map(same, each.shape, shape))).order if unusual else None


class Map(Tensor):
    """A function of each element, with NumPy's broadcasting."""

    inline = foldable = True

    def __init__(self, function: Function, operands: Sequence[Tensor], dtype: DType) -> None:
        values = operands[1:] if function is where else operands
        if len({register_type(each.dtype) for each in values}) > 1:
            raise Invalid(f"{function.name} got the types {', '.join(str(each.dtype) for each in values)}")
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        super().__init__(
            shape, dtype if function.result is None else function.result, operands, inherited_order(shape, operands)
        )
        self.function = function

    def parameters(self) -> Hashable:
        return self.function

    def operand_index(self, operand: Tensor, index: Index) -> Index:
        return broadcast_index(index, self.shape, operand.shape)

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        return Expr.apply(
            self.function, [fetch(each, self.operand_index(each, index), guard) for each in self.operands]
        )

    def fold(self, *arrays: Array) -> Array:
        return call_on_host(self.function, arrays, self.operands, self.dtype)


class Compute(Tensor):
    """A tensor given by a formula for each element, which may read other tensors anywhere."""

    inline = foldable = True

    def __init__(
        self,
        shape: Sequence[int],
        body: Callable[[Index], Expr],
        dtype: DType | None = None,
        order: Shape | None = None,
    ) -> None:
        index = variables(shape)
        self.formula, operands = Formula.capture(index, body(index))
        if dtype is None:
            narrow = (each.dtype for each in operands if register_type(each.dtype) == self.formula.body.dtype)
            dtype = next(narrow, self.formula.body.dtype)
        assert register_type(dtype) == self.formula.body.dtype
        super().__init__(shape, dtype, operands, inherited_order(tuple(shape), operands) if order is None else order)

    def is_varying(self) -> bool:
        return varies(*self.shape) or any(map(holds_size, self.formula.body.walk()))

    def parameters(self) -> Hashable:
        return self.formula.body

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        return self.formula.at(index, self.operands, fetch, guard)

    def fold(self, *arrays: Array) -> Array:
        array = self.formula.evaluate(self.shape, arrays)
        return array if array.dtype == object else array.astype(self.dtype)


def holds_size(x: Expr) -> bool:
    return varies(*x.data[0], x.data[1]) if x.kind == "sum" else isinstance(x.data, Size)


def compute(
    shape: Sequence[int], body: Callable[[Index], Expr], dtype: DType | None = None, order: Shape | None = None
) -> Tensor:
    """The tensor whose element at each index is `body(index)`. Read tensors in it as `x[i, j]`.

    Reads must be in range: put a `where` around those that may not be, and use `checked` for indices
    that come from data.
    """
    return settle(Compute(shape, body, dtype, order))


class Copy(Tensor):
    """A tensor that is always stored, in a given order and as a given type. With a name, it is a model output."""

    inline = True

    def __init__(
        self, operand: Tensor, order: Shape | None = None, stored: DType | None = None, name: str | None = None
    ):
        super().__init__(operand.shape, operand.dtype, [operand], order)
        self.stored = operand.dtype if stored is None else stored
        self.name = name
        self.label = operand.label or self.label

    def parameters(self) -> Hashable:
        return self.order, self.stored, self.name

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        return fetch(self.operands[0], index, guard)


class Packed(Tensor):
    """A weight as a kernel wants it: `pack(*arrays, *options)`, run on the host once per model."""

    foldable = True

    def __init__(
        self, shape: Shape, dtype: DType, pack: Callable[..., Array], operands: Sequence[Tensor], *options: Hashable
    ) -> None:
        assert all(operand.known for operand in operands)
        super().__init__(shape, dtype, operands)
        self.pack, self.options, self.known = pack, options, True

    def parameters(self) -> Hashable:
        return self.pack, self.options

    def fold(self, *arrays: Array) -> Array:
        return np.ascontiguousarray(self.pack(*arrays, *self.options), self.dtype).reshape(self.shape)

"""Tensors that only rearrange elements. They become index arithmetic in the kernel that reads them."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..launch import Array
from .errors import Invalid
from .expression import FALSE, TRUE, Expr, Index, all_of, as_index, constant, flatten, unflatten, variables, within
from .formula import Fetch, Formula
from .functions import where
from .memo import remembered
from .sizes import hint, same, varies
from .tensor import (
    SMALL,
    Compute,
    Constant,
    Copy,
    Shape,
    Tensor,
    broadcast_index,
    broadcast_shapes,
    compute,
    holds_size,
    settle,
    tensor,
)

MAX_JOINED = 24  # operands of one concatenation: a kernel's arguments are limited
MAX_NESTED = 24  # views of views; a longer chain is stored on the way, which bounds its index arithmetic


class View(Tensor):
    """Each element is the operand's at `locate(index)`. With a `fill`, that may be outside the operand."""

    inline = foldable = True

    def __init__(
        self,
        operand: Tensor,
        shape: Sequence[int],
        locate: Callable[[Index], Sequence[Expr | int]],
        fill: float | None = None,
        order: Sequence[int] | None = None,
    ) -> None:
        self._locate, self.fill = locate, fill
        self.depth: int = operand.depth + 1 if isinstance(operand, View) and not operand.known else 1
        if self.depth > MAX_NESTED:
            self.depth, operand = 1, Copy(operand, operand.order)
        keeps_order = order is None and len(shape) == operand.rank
        super().__init__(shape, operand.dtype, [operand], operand.order if keeps_order else order)

    def locate(self, index: Index) -> tuple[Index, Expr]:
        """The operand's index, and whether it lies inside the operand."""
        source = tuple(map(as_index, self._locate(index)))
        return source, TRUE if self.fill is None else all_of(map(within, source, self.operands[0].shape))

    def is_varying(self) -> bool:
        source = self.locate(variables(self.shape))[0]
        return varies(*self.shape) or any(holds_size(part) for each in source for part in each.walk())

    def parameters(self) -> Hashable:
        return self.locate(variables(self.shape)), repr(self.fill)

    def element(self, index: Index, fetch: Fetch, guard: Expr) -> Expr:
        source, inside = self.locate(index)
        if inside is FALSE:
            return constant(self.fill, self.dtype)
        value = fetch(self.operands[0], source, guard & inside)
        if inside is TRUE or (value.kind in ("read", "pixel") and repr(self.fill) in ("0", "0.0")):
            return value  # a guarded read gives 0
        return where(inside, value, constant(self.fill, self.dtype))

    def fold(self, *arrays: Array) -> Array:
        index = variables(self.shape)
        formula, _ = Formula.capture(index, self.element(index, lambda operand, source, _: operand[source], TRUE))
        array = formula.evaluate(self.shape, arrays)
        return array if array.dtype == object else array.astype(self.dtype)


class Rearranged(View):
    """A view with each of the operand's elements exactly once, so that an epilogue can pass through it."""

    def forward(self, index: Index) -> Index:
        """Where the operand's element at `index` lands."""
        raise NotImplementedError

    def is_varying(self) -> bool:
        return varies(*self.shape)


class Reshape(Rearranged):
    def __init__(self, operand: Tensor, shape: Shape) -> None:
        old = operand.shape
        super().__init__(
            operand, shape, lambda index: _reindex(tuple(index), shape, old), None, _reshaped_order(operand, shape)
        )

    def forward(self, index: Index) -> Index:
        return _reindex(tuple(index), self.operands[0].shape, self.shape)

    def parameters(self) -> Hashable:
        return None

    def fold(self, *arrays: Array) -> Array:
        return arrays[0].reshape(tuple(map(int, self.shape)))


@remembered
def _reindex(index: Index, old: Shape, new: Shape) -> Index:
    """The index in shape `new` with the same position in C order. Axes that both shapes end or start with pass."""
    shared = min(len(old), len(new))
    head = next((axis for axis in range(shared) if not same(old[axis], new[axis])), shared)
    tail = next((back for back in range(shared - head) if not same(old[-1 - back], new[-1 - back])), shared - head)
    middle, new_middle = slice(head, len(old) - tail), new[head : len(new) - tail]
    return *index[:head], *unflatten(flatten(index[middle], old[middle]), new_middle), *index[len(old) - tail :]


def _reshaped_order(operand: Tensor, shape: Shape) -> list[int]:
    """Each new axis goes where the old axis that it mostly comes from is."""

    def strides(sizes: Shape) -> list[int]:
        return [math.prod(map(hint, sizes[axis + 1 :])) for axis in range(len(sizes))]

    if operand.order == tuple(range(operand.rank)):
        return list(range(len(shape)))
    old = strides(operand.shape)
    sources = [next((axis for axis, step in enumerate(old) if step <= new), 0) for new in strides(shape)]
    return sorted(range(len(shape)), key=lambda axis: operand.order.index(sources[axis]))


class Permute(Rearranged):
    def __init__(self, operand: Tensor, axes: Shape) -> None:
        self.axes = axes
        back = [axes.index(axis) for axis in range(len(axes))]
        shape, order = [operand.shape[axis] for axis in axes], [back[axis] for axis in operand.order]
        super().__init__(operand, shape, lambda index: [index[axis] for axis in back], None, order)

    def forward(self, index: Index) -> Index:
        return tuple(index[axis] for axis in self.axes)

    def parameters(self) -> Hashable:
        return self.axes

    def fold(self, *arrays: Array) -> Array:
        return arrays[0].transpose(self.axes)


class Broadcast(View):
    def __init__(self, operand: Tensor, shape: Shape) -> None:
        old = operand.shape
        super().__init__(operand, shape, lambda index: broadcast_index(index, shape, old))

    def fold(self, *arrays: Array) -> Array:
        return np.broadcast_to(arrays[0], tuple(map(int, self.shape)))


class Slice(View):
    """`shape[axis]` elements along each axis, from `starts[axis]`, `steps[axis]` apart."""

    def __init__(self, operand: Tensor, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int]) -> None:
        self.starts, self.steps = starts, steps
        super().__init__(
            operand, shape, lambda index: [i * b + a for i, a, b in zip(index, starts, steps, strict=True)]
        )

    def fold(self, *arrays: Array) -> Array:
        strided = arrays[0][tuple(slice(int(a), None, int(b)) for a, b in zip(self.starts, self.steps, strict=True))]
        return np.asarray(strided[tuple(slice(int(size)) for size in self.shape)])


class Pad(View):
    """The operand with `before[axis]` elements of `fill` ahead of it, and more after it, up to `shape`."""

    def __init__(self, operand: Tensor, shape: Sequence[int], before: Sequence[int], fill: float) -> None:
        self.before = before
        super().__init__(operand, shape, lambda index: [i - gap for i, gap in zip(index, before, strict=True)], fill)

    def fold(self, *arrays: Array) -> Array:
        sizes = zip(self.before, self.shape, arrays[0].shape, strict=True)
        widths = [(int(gap), int(size - gap - own)) for gap, size, own in sizes]
        if np.min(widths) < 0:
            return super().fold(*arrays)
        return np.pad(arrays[0], widths, constant_values=np.array(self.fill).astype(arrays[0].dtype))


class Concatenation(Compute):
    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        self.axis = axis
        ends = list(itertools.accumulate(part.shape[axis] for part in parts))

        def body(index: Index) -> Expr:
            def read(number: int) -> Expr:
                start = ends[number] - parts[number].shape[axis]
                return parts[number][replace(index, axis, index[axis] - start)]

            result = read(len(parts) - 1)
            for number in reversed(range(len(parts) - 1)):
                result = where(index[axis] < ends[number], read(number), result)
            return result

        super().__init__(replace(parts[0].shape, axis, ends[-1]), body, parts[0].dtype)
        self.parts = [self.operands.index(part) for part in parts if part in self.operands]

    def fold(self, *arrays: Array) -> Array:
        return np.concatenate([arrays[number] for number in self.parts], self.axis)


def replace[T](items: Sequence[T], position: int, item: T) -> tuple[T, ...]:
    return *items[:position], item, *items[position + 1 :]


def _same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if math.prod(shape) != x.size:
        raise Invalid(f"cannot reshape {x.shape} to {tuple(shape)}")
    source = x.operands[0] if isinstance(x, Reshape) else x
    return source if _same_shape(source.shape, shape) else settle(Reshape(source, tuple(shape)))


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    if sorted(axes) != list(range(x.rank)):
        raise Invalid(f"{list(axes)} is no permutation of {x.rank} axes")
    if isinstance(x, Permute):
        axes, x = [x.axes[axis] for axis in axes], x.operands[0]
    return x if list(axes) == list(range(x.rank)) else settle(Permute(x, tuple(axes)))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = [axis for axis in range(x.rank) if axis != source % x.rank]
    axes.insert(destination % x.rank, source % x.rank)
    return permute(x, axes)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` stretched to `shape`, or `shape` to it."""
    shape = broadcast_shapes(x.shape, tuple(shape))
    if _same_shape(shape, (1,) * (len(shape) - x.rank) + x.shape):
        return reshape(x, shape)
    return settle(Broadcast(x, shape))


def full(shape: Sequence[int], value: float, dtype: np.dtype[np.generic]) -> Tensor:
    return broadcast(tensor(value, dtype), shape)


def iota(size: int, axis: int = 0, rank: int = 1) -> Tensor:
    """0, 1, ... `size` - 1 as int32, along one axis of a tensor whose other sizes are 1."""
    return compute(replace([1] * rank, axis % rank, size), lambda index: index[axis])


def strided(x: Tensor, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int]) -> Tensor:
    whole = _same_shape(shape, x.shape) and all(same(start, 0) for start in starts) and all(same(s, 1) for s in steps)
    return x if whole else settle(Slice(x, shape, starts, steps))


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    axis %= x.rank
    return strided(x, replace(x.shape, axis, length), replace([0] * x.rank, axis, start), [1] * x.rank)


def split(x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    if sum(lengths) != x.shape[axis]:
        raise Invalid(f"parts of {lengths} do not make up axis {axis} of {x.shape}")
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def flip(x: Tensor, axis: int) -> Tensor:
    return strided(x, x.shape, replace([0] * x.rank, axis, x.shape[axis] - 1), replace([1] * x.rank, axis, -1))


def pad(x: Tensor, shape: Sequence[int], before: Sequence[int] | None = None, fill: float = 0) -> Tensor:
    """`x` grown to `shape`; by default at the end of each axis, with zeros."""
    before = [0] * x.rank if before is None else before
    unchanged = _same_shape(shape, x.shape) and all(same(gap, 0) for gap in before)
    return x if unchanged else settle(Pad(x, shape, before, fill))


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis %= first.rank
    for part in parts[1:]:
        if part.dtype != first.dtype or replace(part.shape, axis, 0) != replace(first.shape, axis, 0):
            raise Invalid(f"cannot join {first.dtype}{first.shape} and {part.dtype}{part.shape} along axis {axis}")
    parts = [part for part in parts if not same(part.shape[axis], 0)] or [first]
    if len(parts) > MAX_JOINED:
        runs = [concatenate(parts[start : start + MAX_JOINED], axis) for start in range(0, len(parts), MAX_JOINED)]
        return concatenate([run if run.on_host else Copy(run, run.order) for run in runs], axis)
    if len(parts) > 1 and first.rank == 1 and first.dtype.kind == "i" and sum(map(_constant_size, parts)) <= SMALL:
        return Constant(np.concatenate([part.array() for part in parts]), first.dtype)  # a shape, most often
    return parts[0] if len(parts) == 1 else settle(Concatenation(parts, axis))


def _constant_size(x: Tensor) -> float:
    return x.size if isinstance(x, Constant) else math.inf


def under_views(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The tensor that x is a view of, and what makes the same view of another."""
    views = []
    while isinstance(x, View) and x.fill is None and not x.known:
        views.append(x)
        x = x.operands[0]

    def rebuild(other: Tensor) -> Tensor:
        for view in reversed(views):
            other = view.with_operands([other])
        return other

    return x, rebuild


def resolve(x: Tensor, index: Index) -> tuple[Tensor, Index, Expr]:
    """Through views that fill with zeros: the tensor that holds the element, its index there, and whether it is."""
    inside = TRUE
    while isinstance(x, View) and not x.known and not x.fill:
        index, here = x.locate(index)
        x, inside = x.operands[0], inside & here
    return x, index, inside

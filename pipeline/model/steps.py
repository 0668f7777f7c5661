"""A graph as the tracer and the stages take it: calls in order, on values that have names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..kernels.language.types import DType

FEW = 16  # up to this many numbers are traced as sizes, so that other values compile nothing

# Shape arithmetic is written with these. On a few integers they run on the host, where sizes keep their formulas.
ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Equal", "Less", "LessOrEqual", "Greater"}
    | {"GreaterOrEqual", "Not", "And", "Or", "Where", "Identity", "Cast", "Concat", "Gather", "Slice", "Split"}
    | {"Reshape", "Squeeze", "Unsqueeze", "Transpose"}
)


class Machine(Protocol):
    """What control flow runs on: the tracer, which inlines it, or a slot, which runs it a stage at a time."""

    def call(self, body: Body, arguments: Sequence[Any]) -> list[Any]:
        """The body's results, given its parameters and then what it captures."""

    def number(self, value: Any) -> int:
        """The one element of a tensor."""

    def constant(self, value: np.generic) -> Any: ...

    def next_trip(self, trip: int, limit: int | None, before: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        """A loop's `state`, ready for that trip. The trip `before` started from the other."""

    def stack(self, rows: Sequence[Any]) -> Any: ...


@dataclass(frozen=True, eq=False)
class Step:
    """A node, ready to call. An input or output that is left out has the name "".

    A value is a tensor, a tuple of tensors for a sequence, or None for an empty optional.
    """

    label: str
    kind: str
    call: Callable[[Machine, list[Any]], Sequence[Any]]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    host: tuple[str, ...] = ()  # the inputs whose elements it reads on the host
    hints: tuple[str, ...] = ()  # those that are shape-like in a body of its own


@dataclass(frozen=True, eq=False)
class Body:
    """The main graph, a subgraph or a function."""

    inputs: tuple[str, ...]  # its parameters, then the names that it captures
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    constants: Mapping[str, Any]
    on_host: frozenset[str]  # what some step reads on the host
    shape_like: frozenset[str]  # those, and what they follow from by arithmetic alone
    _sections: dict[tuple[Step, ...], Section] = field(default_factory=dict)

    def section(self, steps: tuple[Step, ...]) -> Section:
        if steps not in self._sections:
            self._sections.setdefault(steps, Section(self, steps, tuple(free_names(steps, self.results))))
        return self._sections[steps]

    def is_read(self, name: str, dtype: DType, fixed_size: int | None) -> bool:
        """Whether to show the tracer the elements of a small input."""
        return name in self.on_host or (name in self.shape_like and are_few_integers(dtype, fixed_size))


@dataclass(frozen=True, eq=False)
class Section:
    """The steps of a body that are still to run."""

    body: Body
    steps: tuple[Step, ...]
    live: tuple[str, ...]  # what they need from before


def are_few_integers(dtype: DType, fixed_size: int | None) -> bool:
    return dtype.kind in "ib" and fixed_size is not None and fixed_size <= FEW


def free_names(steps: Sequence[Step], results: Iterable[str]) -> list[str]:
    """What the steps read, or are to return, and do not make."""
    made = {"", *(name for step in steps for name in step.outputs)}
    read = dict.fromkeys([*(name for step in steps for name in step.inputs), *results])
    return [name for name in read if name not in made]


def shape_like(steps: Sequence[Step]) -> frozenset[str]:
    names: set[str] = set()
    for step in reversed(steps):
        names.update(step.host, step.hints)
        if step.kind in ARITHMETIC and not names.isdisjoint(step.outputs):
            names.update(filter(None, step.inputs))
    return frozenset(names)

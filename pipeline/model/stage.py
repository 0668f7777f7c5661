"""A stage: the launches from one download to the next, and what follows them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from ..kernels.language.errors import Unsupported
from ..kernels.language.memo import remembering
from ..kernels.language.sizes import Tape
from ..kernels.language.tensor import Tensor
from ..kernels.language.types import DType
from ..kernels.launch import Block, Lowered
from ..kernels.target import Settings
from .lower import evaluate, lower
from .steps import Section, Step, free_names
from .trace import Tracer, Value
from .values import Boundary, Carried, Forms, evaluated


class Request(NamedTuple):
    """All that a stage's launches depend on."""

    section: Section
    forms: Forms
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Sequel:
    """What follows a stage's launches, in this order."""

    values: Mapping[str, Carried]  # all that is still needed
    wanted: frozenset[str]  # the next stage is shown their elements
    driven: tuple[Step, ...]
    section: Section | None  # None at the end of the body


@dataclass(frozen=True, kw_only=True)
class Stage(Lowered):
    """Launches that are not the whole of a batch. Carried blocks have no ports: each is a buffer of its own."""

    received: Mapping[str, Block]
    sent: Mapping[str, Block]
    sequel: Sequel


@dataclass(frozen=True)
class Trace:
    """A stage for all the sizes that satisfy `tape`."""

    tape: Tape
    lowered: Lowered
    received: frozenset[str]
    sent: frozenset[str]
    sequel: Sequel

    @property
    def is_last(self) -> bool:
        return self.sequel.section is None

    def at(self, value_of: Callable[[int], int]) -> Stage:
        lowered = evaluate(self.lowered, value_of)
        inputs, outputs = dict(lowered.inputs), dict(lowered.outputs)
        received = {name: inputs.pop(name).block for name in self.received if name in inputs}
        sent = {name: outputs.pop(name).block for name in self.sent}
        new = {block: replace(block, role="carried") for block in (*received.values(), *sent.values())}
        launches = tuple(
            replace(
                launch,
                memory=tuple(new.get(item, item) if isinstance(item, Block) else item for item in launch.memory),
                writes=frozenset(new.get(block, block) for block in launch.writes),
            )
            for launch in lowered.launches
        )
        lowered = replace(lowered, launches=launches, inputs=inputs, outputs=outputs)
        values = {name: evaluated(value, value_of) for name, value in self.sequel.values.items()}
        return Stage(
            **{field.name: getattr(lowered, field.name) for field in fields(lowered)},
            received={name: new[block] for name, block in received.items()},
            sent={name: new[block] for name, block in sent.items()},
            sequel=replace(self.sequel, values=values),
        )


@remembering()
def trace_stage(request: Request, settings: Settings, types: Mapping[str, tuple[DType, bool]] | None) -> Trace:
    """`types` are those of the model's outputs, and whether each is a sequence, if this is the main graph."""
    body, tape = request.section.body, Tape(request.sizes)
    boundary = Boundary(request.forms, tape)
    values = {**body.constants, **boundary.values}
    halt = Tracer().advance(request.section.steps, values, body.shape_like)
    section = None
    if halt.rest or halt.driven:
        section = body.section(tuple(halt.rest))
        # The next stage has the body's constants too, but other bodies do not.
        names = [
            name for name in section.live if name in values and (name not in body.constants or name in halt.wanted)
        ]
        names = list(dict.fromkeys(names + free_names(halt.driven, ())))
        left = {name: boundary.leave(name, values[name], wanted=name in halt.wanted) for name in names}
    elif types is None:
        left = {name: boundary.leave(name, values[name]) for name in body.results}
    else:
        left = {name: boundary.leave(name, as_declared(name, values[name], *types[name]), final=True) for name in types}
    lowered = lower(boundary.inputs, boundary.outputs, settings)
    sequel = Sequel(left, frozenset(halt.wanted), tuple(halt.driven), section)
    return Trace(tape, lowered, frozenset(boundary.on_device), frozenset(boundary.staying), sequel)


def as_declared(name: str, value: Value, dtype: DType, sequence: bool) -> Value:
    if value is not None and isinstance(value, Tensor) == sequence:
        found, expected = ("tensor", "sequence") if sequence else ("sequence", "tensor")
        raise Unsupported(f'the output "{name}" is a {found}, but the model declares a {expected}')
    return value.astype(dtype) if isinstance(value, Tensor) else value

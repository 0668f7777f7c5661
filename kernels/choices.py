"""The one hook through which tuning overrides a heuristic."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from .language.sizes import static_factor, varies


class Knob(NamedTuple):
    """A kind of choice."""

    name: str
    phase: int  # one that decides which other choices there are comes first; two of one kernel differ
    kernel: str = ""  # the only kernel whose time it changes, if there is just one


@dataclass
class Site:
    """Where a knob applies: all the layers of one shape."""

    knob: Knob
    others: list[str]  # the alternatives to the heuristic's choice, the most promising first
    labels: set[str] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Choices:
    picks: Mapping[str, str]  # for a site, the `repr` of what to use there
    sites: dict[str, Site] = field(default_factory=dict)  # filled in by the trace


_current: ContextVar[Choices | None] = ContextVar("choices", default=None)


@contextlib.contextmanager
def choosing(choices: Choices | None) -> Iterator[None]:
    token = _current.set(choices)
    try:
        yield
    finally:
        _current.reset(token)


def choose[T](knob: Knob, label: str, sizes: Iterable[int], default: T, candidates: Callable[[], Iterable[T]]) -> T:
    """`default`, unless tuning picked one of the `candidates`, each of which must give the right result.

    `label` is that of the launches concerned. Without tuning, `candidates` is never called.
    """
    if (choices := _current.get()) is None:
        return default
    shape = "x".join(f"{static_factor(size)}{'n' * varies(size)}" for size in sizes)
    name, others = f"{knob.name} {shape}", {repr(each): each for each in candidates() if each != default}
    choices.sites.setdefault(name, Site(knob, list(others))).labels.add(label)
    return others.get(choices.picks.get(name, ""), default)

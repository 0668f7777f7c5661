"""Kernel launches as plain data: what the generators make and the planner takes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# Every block and weight starts at a multiple of this many bytes.
ALIGNMENT = 256
STATUS_BYTES = 16
PIXEL = 4  # values in a pixel of an image


@dataclass(frozen=True)
class Image:
    """A 2-D RGBA image of float32, float16 or int32."""

    width: int
    height: int
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return self.width * self.height * PIXEL * self.dtype.itemsize

    def covers(self, other: "Image") -> bool:
        return self.dtype == other.dtype and self.width >= other.width and self.height >= other.height


@dataclass(frozen=True, eq=False)
class Block:
    """Device memory that belongs to one batch.

    A `status` block holds two int32 that are zero before a run. A kernel sets the first to the number,
    counted from 1, of a check that the data failed, and the second when a value overflows half precision.
    Two more follow, which are drawn at random for each run.
    A `carried` block passes between the stages of a batch, so it is a buffer of its own, outside the arena.
    A `table` tells a relay what to run, and is uploaded with the inputs.
    """

    name: str
    role: Literal["input", "output", "scratch", "status", "carried", "table"]
    nbytes: int
    image: Image | None = None  # a scratch block may be an image, which is outside the arena too


@dataclass(frozen=True)
class Weight:
    """Read-only device memory that all batches share. Equal keys mean equal bytes, so `make` runs once."""

    key: Hashable
    nbytes: int = field(compare=False)
    make: Callable[[], Array] = field(compare=False, repr=False)
    image: Image | None = field(default=None, compare=False, kw_only=True)


@dataclass(frozen=True)
class Source:
    """One OpenCL C program, holding one kernel called `name`."""

    name: str
    text: str = field(repr=False)
    # Not 0 if it has instructions hidden behind "//90a ", which need the PTX retargeted to sm_90a. Its registers
    # are then limited so that this many groups fit on a compute unit.
    hopper: int = 0
    # None unless it can be a leg of a relay. For that it takes local memory only through LOCAL, and at most this much.
    local_bytes: int | None = None


@dataclass(frozen=True)
class Launch:
    """One run of a kernel.

    Its arguments are a buffer or image and a `ulong` byte offset for each of `memory`, and then `scalars`.
    """

    label: str  # the model's name for the work: any text
    source: Source
    global_size: tuple[int, ...]  # never empty, and a multiple of `local_size`
    local_size: tuple[int, ...]
    memory: tuple[Block | Weight, ...]
    writes: frozenset[Block]  # the rest of `memory` is only read; writes to the status block need no order
    scalars: tuple[np.generic, ...] = ()
    flops: int = 0
    variant: str = ""  # the core and tile, for people


@dataclass(frozen=True)
class Staged(Weight):
    """A weight that `launch` unpacks from other weights, shortly before each use. It has no lasting place."""

    launch: Launch = field(compare=False, repr=False)


@dataclass(frozen=True)
class Port:
    """A model's input or output on the device: C-ordered, in its declared type."""

    block: Block
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Lowered:
    """A model at one set of input shapes. Running `launches` in order is one right way to compute it."""

    launches: tuple[Launch, ...]
    inputs: dict[str, Port]  # only those that some kernel reads
    outputs: dict[str, Port]
    status: Block | None = None
    checks: tuple[str, ...] = ()  # what each failed check means


def staged_for(launch: Launch) -> list[Staged]:
    return [item for item in launch.memory if isinstance(item, Staged)]


def with_unpacking(launches: Iterable[Launch]) -> Iterator[Launch]:
    """The launches, each after those that stage its weights."""
    for launch in launches:
        yield from (staged.launch for staged in staged_for(launch))
        yield launch


def weights_of(launches: Iterable[Launch]) -> list[Weight]:
    """The weights from the host that launches need, to read or to stage others from."""
    items = (item for launch in with_unpacking(launches) for item in launch.memory)
    return list(dict.fromkeys(item for item in items if isinstance(item, Weight) and not isinstance(item, Staged)))

"""A relay: many small kernels as one launch, since a launch costs the host more time than such a kernel takes.

Its program holds each distinct kernel once. Its table says which to run in turn, and with what. See relay.cl.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .builder import render
from .launch import Array, Block, Launch, Source, Weight
from .target import Core, Target

THREADS = 256
RESIDENT = 2  # groups on a compute unit, so that one can wait while the other works
REGISTERS = 128  # which leaves each work item these
BUFFERS = 8  # the arena, and those that hold the weights
MOST_LEGS, MOST_WORDS = 126, 60
MOST_KINDS = 48  # bounds the time that a program takes to build
LOCAL_BYTES = 96 << 10  # for the legs. With 112 KB, which should fit as well, two relays do not share a unit
LINE = 128
# In the table. Counters start at zero, and the two busy ones each have a cache line.
DRAWN_AT, DONE_AT, ENDS_AT, ARRIVALS_AT, WORDS_AT = 0, 128, 256, 512, 1536


@dataclass(frozen=True)
class Kind:
    """A kernel, and how it is called."""

    source: Source
    threads: int
    pointers: int
    scalars: int

    @classmethod
    def of(cls, launch: Launch) -> "Kind":
        return cls(launch.source, launch.local_size[0], len(launch.memory), len(launch.scalars))

    @property
    def words(self) -> int:
        """In the table: the kind's number, the count of groups, and the arguments."""
        return 2 + self.pointers + self.scalars

    @property
    def local_bytes(self) -> int:
        return -(-(self.source.local_bytes or 0) // 1024) * 1024

    @property
    def teams(self) -> int:
        """How many of its groups one of the relay's can run at once."""
        return min(THREADS // self.threads, LOCAL_BYTES // max(1, self.local_bytes))


def has_relays(target: Target, core: Core) -> bool:
    """OpenCL promises nothing of how groups see each other's work, so they are kept to hardware that does."""
    return core == "wgmma" and target.compute_capability == 90


def can_be_leg(launch: Launch) -> bool:
    kind = Kind.of(launch)
    if launch.source.local_bytes is None or launch.local_size not in ((32,), (64,), (128,), (THREADS,)):
        return False
    elsewhere = (x.image or (isinstance(x, Block) and x.role == "carried") for x in launch.memory)
    return kind.local_bytes <= LOCAL_BYTES and kind.words <= MOST_WORDS and not any(elsewhere)


class Relay:
    def __init__(self, legs: Sequence[Launch], target: Target) -> None:
        self.legs, self._tickets = legs, RESIDENT * target.compute_units
        self._kinds = {kind: number for number, kind in enumerate(dict.fromkeys(map(Kind.of, legs)))}
        self._words = max(kind.words for kind in self._kinds)
        self.table = Block("relay", "table", WORDS_AT + 8 * self._words * len(legs))
        source = _source(tuple(self._kinds), target)
        # With one group on each unit, it leaves room for another batch's relay, whose work fills its waits.
        self.narrow_size = target.compute_units * THREADS
        size = RESIDENT * self.narrow_size
        self.launch = Launch(legs[0].label, source, (size,), (THREADS,), (self.table,), frozenset())

    def fill_table(self, locate: Callable[[Block | Weight], tuple[int, int]]) -> Array:
        """`locate` gives the number of a buffer, and the offset in it."""
        table = np.zeros(self.table.nbytes, np.uint8)
        ends, rows = (
            table[ENDS_AT:ARRIVALS_AT].view(np.uint16),
            table[WORDS_AT:].view(np.uint64).reshape(-1, self._words),
        )
        for number, leg in enumerate(self.legs):
            groups = leg.global_size[0] // leg.local_size[0]
            words = [self._kinds[Kind.of(leg)], groups]
            for item in leg.memory:
                buffer, offset = locate(item)
                is_read_whole = isinstance(item, Weight) and item.nbytes <= leg.flops  # unlike a table of embeddings
                words.append(-(-item.nbytes // LINE) * is_read_whole << 44 | buffer + 1 << 40 | offset)
            words += [int(scalar.item()) % 2**32 for scalar in leg.scalars]
            rows[number, : len(words)] = words
            ends[number + 2 :] = ends[number + 1] + min(groups, self._tickets)
        return table


@lru_cache(maxsize=64)
def _source(kinds: tuple[Kind, ...], target: Target) -> Source:
    pool = max(128, *(kind.local_bytes * kind.teams for kind in kinds))
    macros = {"RELAY_THREADS": THREADS, "POOL_BYTES": pool, "LEG_WORDS": max(kind.words for kind in kinds)}
    macros |= {"MOST_LEGS": MOST_LEGS, "MOST_WORDS": MOST_WORDS, "LINE_BYTES": LINE}
    macros |= {"DRAWN_AT": DRAWN_AT, "DONE_AT": DONE_AT, "ENDS_AT": ENDS_AT, "WORDS_AT": WORDS_AT}
    macros |= {"ARRIVALS_AT": ARRIVALS_AT, "MOST_UNITS": 256, "UNITS": target.compute_units}
    legs = list(map(_leg, kinds))
    ptx = target.compute_capability >= 80
    text = render("relay.cl", macros=macros.items(), legs=legs, threads=THREADS, buffers=BUFFERS, ptx=ptx)
    return Source("relay_kernel", text, hopper=RESIDENT * ptx)


def _leg(kind: Kind) -> dict[str, object]:
    """With all that its text declares, which must not meet another leg's."""
    text = kind.source.text
    functions = re.findall(r"^[A-Z]+ [\w *]*?(\w+)\(", text, re.MULTILINE)
    types = re.findall(r"^typedef .*?(\w+);$", text, re.MULTILINE)
    macros = re.findall(r"^\s*#define (\w+)", text, re.MULTILINE)
    return vars(kind) | {
        "text": text,
        "names": tuple(dict.fromkeys(functions + types)),
        "macros": tuple(name for name in dict.fromkeys(macros) if name not in ("KERNEL_HEAD", "LOCAL")),
        "local_bytes": kind.local_bytes,
        "teams": kind.teams,
    }

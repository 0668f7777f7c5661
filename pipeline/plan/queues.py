"""Which queue runs each launch, and which events it waits for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headrace.kernels.launch import Block, Launch
from headrace.kernels.target import Target

# Rough costs, in seconds. They only rank schedules, so one set serves every device.
ENQUEUE = 5e-6
LATENCY = 4e-6
EVENT = 15e-6
FLOPS_PER_UNIT = 2e11
BYTES_PER_UNIT = 2e10
WORTHWHILE = 0.8  # unasked, several queues are used only if they should take this share of the time

# For each queue, how many of its steps are known to have finished.
Clock = tuple[int, ...]


class Step(NamedTuple):
    """One command of a plan: a launch, or the upload that comes first, or the download that comes last."""

    launch: Launch | None
    queue: int
    waits: tuple[int, ...]  # earlier steps, on other queues
    before: Clock  # all that has finished when it starts


@dataclass(frozen=True)
class _Spread:
    queues: list[int]
    starts: list[float]
    share: float  # of the time on one queue


def schedule(launches: Sequence[Launch], target: Target, queues: int, *, eager: bool) -> tuple[Step, ...]:
    """The steps in the order they are enqueued. `eager` spreads branches even where it may not pay."""
    if queues > 1:
        needs = dependencies(launches)
        spread = _spread(launches, needs, target, queues, event=0.0 if eager else EVENT)
        if eager or spread.share < WORTHWHILE:
            return _with_events(launches, needs, spread)
    return tuple(Step(launch, 0, (), (index,)) for index, launch in enumerate((None, *launches, None)))


def dependencies(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the earlier ones that write what it touches, or read what it writes."""
    writer: dict[Block, int] = {}
    readers: dict[Block, list[int]] = {}
    needs = []
    for index, launch in enumerate(launches):
        earlier = set()
        blocks = {item for item in launch.memory if isinstance(item, Block) and item.role != "status"}
        for block in blocks:
            if block in writer:
                earlier.add(writer[block])
            if block in launch.writes:
                earlier.update(readers.pop(block, ()))
                writer[block] = index
            else:
                readers.setdefault(block, []).append(index)
        if index and len(launch.memory) > len(blocks) and blocks == launch.writes:
            earlier.add(index - 1)  # it only unpacks weights, which would take memory for longer if it ran early
        needs.append(earlier)
    return needs


def traffic(launch: Launch) -> int:
    """The bytes that a launch moves if it touches all of its memory once."""
    return sum(item.nbytes for item in set(launch.memory))


def _spread(launches: Sequence[Launch], needs: list[set[int]], target: Target, count: int, event: float) -> _Spread:
    """List scheduling: each launch goes where it could start first, and stays with its producer on a tie."""
    free = [0.0] * count
    queues: list[int] = []
    starts: list[float] = []
    ends: list[float] = []
    serial = occupied = 0.0
    for launch, earlier in zip(launches, needs, strict=True):
        units = max(1, min(target.compute_units, math.prod(launch.global_size) // math.prod(launch.local_size)))
        work = max(launch.flops / FLOPS_PER_UNIT, traffic(launch) / BYTES_PER_UNIT)
        home = queues[max(earlier, key=ends.__getitem__)] if earlier else 0
        start, _, queue = min(
            (max([free[q], *(ends[i] + (event if queues[i] != q else 0) for i in earlier)]), q != home, q)
            for q in range(count)
        )
        seconds = LATENCY + work / units
        free[queue] = start + seconds
        queues.append(queue)
        starts.append(start)
        ends.append(free[queue])
        serial += seconds
        occupied += work / target.compute_units
    host = ENQUEUE * len(launches)
    return _Spread(queues, starts, max(max(free) + 2 * event, occupied, host) / max(serial, host, LATENCY))


def _with_events(launches: Sequence[Launch], needs: list[set[int]], spread: _Spread) -> tuple[Step, ...]:
    """Adds only the waits that queue order and earlier waits do not already imply."""
    count = max(spread.queues, default=0) + 1
    steps: list[Step] = []
    after: list[Clock] = []
    clocks: list[Clock] = [(0,) * count] * count

    def add(launch: Launch | None, queue: int, earlier: set[int]) -> int:
        clock, waits = clocks[queue], []
        for index in sorted(earlier, reverse=True):
            other = steps[index].queue
            if after[index][other] > clock[other]:
                waits.append(index)
                clock = tuple(map(max, clock, after[index]))
        clocks[queue] = (*clock[:queue], clock[queue] + 1, *clock[queue + 1 :])
        steps.append(Step(launch, queue, tuple(waits), clock))
        after.append(clocks[queue])
        return len(steps) - 1

    upload = add(None, 0, set())
    step_of: dict[int, int] = {}
    # Enqueueing by expected start keeps every queue fed while the host is still working.
    for index in sorted(range(len(launches)), key=spread.starts.__getitem__):
        step_of[index] = add(launches[index], spread.queues[index], {upload, *(step_of[i] for i in needs[index])})
    add(None, 0, set(step_of.values()))
    return tuple(steps)

"""Brings streamed and staged weights to the batches in flight, a leg ahead of their kernels.

    upload queue    ██ leg k+2 ██
    weights queue    ░ leg k+1 ░
    each batch      ███ leg k ███

Batches that need the same weights ride one pass together. The thread of one of them enqueues it for all.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

from headrace.device.copying import copy_all
from headrace.device.driver import cl
from headrace.device.traffic import has_ended
from headrace.errors import DeviceError
from headrace.kernels.launch import Array, Source, Staged, Weight
from headrace.plan.supply import Leg, size_of

if TYPE_CHECKING:
    from headrace.device.allocation import Allocation
    from headrace.device.device import Device

GRACE = 3e-3  # seconds that a pass may wait for the last one's callers to come back
PATIENCE = 20e-3  # and for batches whose inputs are being staged


class Hosted(NamedTuple):
    """A weight that stays on the host."""

    memory: Array  # bytes
    is_pinned: bool


@dataclass(eq=False)
class Route:
    """A plan's legs, and where each of its weights is."""

    legs: tuple[Leg, ...]
    programs: Mapping[Source, Any]
    resident: Mapping[Weight, Allocation]
    hosted: Mapping[Weight, Hosted]
    lingers: bool  # a pass costs so much that it should wait for company
    unpackers: list[list[_Unpacker]] = field(default_factory=list)  # for each leg
    name: int = field(init=False)  # the same for routes that carry the same weights

    def __post_init__(self) -> None:
        self.name = hash(tuple((*leg.uploaded, None, *leg.staged) for leg in self.legs))


class Delivery(NamedTuple):
    """Work on one of the conveyor's queues. It lasts from a time of its first event to the end of its last."""

    kind: Literal["weight upload", "dequantize"]
    label: str
    nbytes: int
    events: list[Any]
    since: Literal["start", "end"] = "start"

    def times(self, offset: int) -> tuple[int, int]:
        _wait(self.events)
        return getattr(self.events[0].profile, self.since) + offset, self.events[-1].profile.end + offset


class Rider(Protocol):
    """A batch whose launches are bound, and whose upload is enqueued."""

    deliveries: list[Delivery]

    @property
    def route(self) -> Route: ...

    def reads_uploads(self, leg: int) -> bool:
        """Whether its own launches read the upload cell, and not only those that stage from it."""

    def enqueue(self, leg: int, cells: Sequence[Any], ready: list[Any]) -> list[Any]:
        """Launches a leg, reading the upload and staging cells once they are `ready`. Gives the last readers."""

    def abandon(self) -> None:
        """Waits for whatever was enqueued."""


@dataclass(eq=False)
class _Cell:
    allocation: Allocation
    readers: list[Any] = field(default_factory=list)  # events, after which it may be filled again


class _Ring:
    def __init__(self) -> None:
        self.cells: deque[_Cell] = deque()

    def resize(self, device: Device, nbytes: int, count: int) -> None:
        if [cell.allocation.nbytes for cell in self.cells] != [nbytes] * count * bool(nbytes):
            _wait([event for cell in self.cells for event in cell.readers])
            self.cells.clear()
            self.cells.extend(_Cell(device.allocate(nbytes)) for _ in range(count * bool(nbytes)))

    def take(self) -> _Cell:
        self.cells.rotate(-1)
        return self.cells[-1]


class _Unpacker:
    """The kernel that fills a staged weight's part of a cell."""

    def __init__(self, staged: Staged, leg: Leg, route: Route) -> None:
        self.launch = launch = staged.launch
        self.kernel = cl.Kernel(route.programs[launch.source], launch.source.name)
        self.moving: list[tuple[int, int]] = []  # each argument that is a cell, and which
        self.nbytes = staged.nbytes
        for index, item in enumerate(launch.memory):
            if isinstance(item, Weight) and item not in leg.uploaded:
                self.kernel.set_arg(2 * index, route.resident[item].buffer)
                offset = route.resident[item].offset
            else:
                offset = leg.uploaded[item] if isinstance(item, Weight) else leg.staged[staged]
                self.moving.append((2 * index, not isinstance(item, Weight)))
            self.kernel.set_arg(2 * index + 1, np.uint64(offset))

    def enqueue(self, queue: Any, cells: Sequence[Any], waits: list[Any]) -> Delivery:
        for index, which in self.moving:
            self.kernel.set_arg(index, cells[which])
        launch = self.launch
        event = cl.enqueue_nd_range_kernel(queue, self.kernel, launch.global_size, launch.local_size, None, waits)
        return Delivery("dequantize", f"dequantize {launch.label}", self.nbytes, [event])


class Conveyor:
    """One device's. It is given the device at each call, so that the two form no cycle."""

    def __init__(self) -> None:
        self.launches = self.streamed_bytes = 0
        self._uploads, self._staging = _Ring(), _Ring()
        self._queues: list[Any] = []
        self._leading = threading.Lock()
        self._arrived = threading.Condition()
        self._expected: dict[Rider, int] = {}  # those whose inputs are being staged, and their routes
        self._waiting: list[Rider] = []
        self._outcomes: dict[Rider, BaseException | None] = {}
        self._last: tuple[int | None, int, list[Any]] = (None, 0, [])  # a pass's route, riders and final events

    def resize(self, device: Device, upload_cell: int, staging_cell: int, cells: int) -> None:
        with self._leading:
            self._uploads.resize(device, upload_cell, cells)
            self._staging.resize(device, staging_cell, cells)

    def release(self) -> None:
        """Frees the rings, once no batch is left to use them."""
        self._uploads, self._staging, self._queues, self._last = _Ring(), _Ring(), [], (None, 0, [])

    def make_room(self, device: Device, staging_cell: int, cells: int) -> None:
        """Grows the staging ring if its cells are smaller."""
        with self._leading:
            if staging_cell > min((cell.allocation.nbytes for cell in self._staging.cells), default=0):
                self._staging.resize(device, staging_cell, cells)

    def expect(self, rider: Rider) -> None:
        """The rider is on its way, unless `forget` says otherwise."""
        with self._arrived:
            self._expected[rider] = rider.route.name

    def forget(self, rider: Rider) -> None:
        with self._arrived:
            if self._expected.pop(rider, None) is not None:
                self._arrived.notify_all()

    def carry(self, device: Device, rider: Rider) -> None:
        """Returns when all of the rider's launches are enqueued."""
        with self._arrived:
            self._expected.pop(rider, None)
            self._waiting.append(rider)
            self._arrived.notify_all()
            # The rider that has waited longest leads. It stays first in line until its pass is enqueued.
            self._arrived.wait_for(lambda: rider in self._outcomes or self._waiting[0] is rider)
        if rider not in self._outcomes:
            self._lead(device, rider)
        if (error := self._outcomes.pop(rider)) is not None:
            raise DeviceError(f"supplying weights failed: {error}") from error

    def _lead(self, device: Device, leader: Rider) -> None:
        riders, error = [leader], None
        with self._leading:
            try:
                self._queues = self._queues or [device.queue(profile=True) for _ in range(2)]
                riders = self._gather(device, leader.route)
                self._run_pass(device, riders)
            except BaseException as failure:
                error = failure
                self._recover(riders)
        with self._arrived:
            for rider in riders:
                self._waiting.remove(rider)
                self._outcomes[rider] = error
            self._arrived.notify_all()

    def _gather(self, device: Device, route: Route) -> list[Rider]:
        """The riders of the next pass. They are chosen as late as can be, when its first cells are free."""

        def company() -> list[Rider]:
            return [rider for rider in self._waiting if rider.route.name == route.name]

        def wait(events: list[Any]) -> None:
            for event in events:
                device.traffic.sleep_until(event)
            _wait(events)

        time.sleep(0)  # other lanes may have a batch, and lack only the interpreter's lock to get here
        name, before, ends = self._last
        before *= name == route.name
        running = 0 if all(map(has_ended, ends)) else before
        first = route.legs[0]
        for ring, is_used in ((self._uploads, first.uploaded), (self._staging, first.staged)):
            wait(ring.cells[0].readers if is_used else [])
        if route.lingers:
            wanted = max(before, len(company()) + running)
            wait(ends)
            with self._arrived:
                self._arrived.wait_for(lambda: len(company()) >= wanted, GRACE)
                return company()
        # Two even groups take turns, so that one's copies are hidden behind the other's kernels.
        with self._arrived:
            coming = sum(each == route.name for each in self._expected.values())
            wanted = max(2, (len(company()) + coming + running + 1) // 2)
            self._arrived.wait_for(
                lambda: len(company()) >= wanted or route.name not in self._expected.values(), PATIENCE
            )
            return company()[:wanted]

    def _run_pass(self, device: Device, riders: list[Rider]) -> None:
        route, deliveries = riders[0].route, riders[0].deliveries
        if not route.unpackers:
            route.unpackers = [[_Unpacker(staged, leg, route) for staged in leg.staged] for leg in route.legs]
        readers: list[Any] = []
        for number, (leg, unpackers) in enumerate(zip(route.legs, route.unpackers, strict=True)):
            uploads = self._uploads.take() if leg.uploaded else None
            staging = self._staging.take() if leg.staged else None
            cells = [cell and cell.allocation.buffer for cell in (uploads, staging)]
            ready: list[Any] = []
            if uploads:
                deliveries.append(self._upload(device, leg, route, uploads))
                ready = deliveries[-1].events[-1:]
            if staging:
                waits = ready + staging.readers
                for unpacker in unpackers:
                    deliveries.append(unpacker.enqueue(self._queues[1], cells, waits))
                    waits = []
                self._queues[1].flush()
                self.launches += len(unpackers)
                ready = deliveries[-1].events
            readers = [event for rider in riders for event in rider.enqueue(number, cells, ready)]
            if staging:
                staging.readers = readers
            if uploads:
                uploads.readers = readers if riders[0].reads_uploads(number) else ready
        self._last = (route.name, len(riders), readers)

    def _upload(self, device: Device, leg: Leg, route: Route, cell: _Cell) -> Delivery:
        queue, buffer, nbytes = self._queues[0], cell.allocation.buffer, size_of(leg.uploaded)
        parts = [(route.hosted[weight], offset) for weight, offset in leg.uploaded.items()]
        self.streamed_bytes += nbytes
        if all(part.is_pinned for part, _ in parts):
            events = [
                cl._cl._enqueue_write_buffer(queue, buffer, part.memory, offset, cell.readers, False)
                for part, offset in parts
            ]
            queue.flush()
            return Delivery("weight upload", "upload weights", nbytes, events)
        flags = cl.map_flags.WRITE_INVALIDATE_REGION
        mapped, opened = cl.enqueue_map_buffer(queue, buffer, flags, 0, (nbytes,), "u1", wait_for=cell.readers)
        try:
            copies = [(mapped[offset : offset + len(part.memory)], part.memory) for part, offset in parts]
            copy_all(copies, nbytes, device.copy_threads)
        finally:
            closed = mapped.base.release(queue)
            queue.flush()
        return Delivery("weight upload", "upload weights", nbytes, [opened, closed], since="end")

    def _recover(self, riders: list[Rider]) -> None:
        """Leaves no cell in use, and no failed event for a later pass to wait for."""
        cells = [*self._uploads.cells, *self._staging.cells]
        earlier = [event.wait for cell in cells for event in cell.readers]
        for finish in [*earlier, *(queue.finish for queue in self._queues), *(rider.abandon for rider in riders)]:
            with suppress(cl.Error):
                finish()
        for cell in cells:
            cell.readers = []
        self._last = (None, 0, [])


def _wait(events: list[Any]) -> None:
    if events:
        cl.wait_for_events(events)

"""A plan's launches on one slot, where some weights come from the conveyor."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.device.binding import Binding, bare_arguments, failure
from headrace.device.conveyor import Delivery, Route
from headrace.device.device import Device, Executable
from headrace.device.driver import bare_enqueue, cl, yielding_enqueue
from headrace.kernels.launch import Staged, Weight


class Passenger(Binding):
    """Enqueued a leg at a time, by whichever thread leads the pass."""

    def __init__(self, device: Device, executable: Executable, queues: Sequence[Any], profile: bool) -> None:
        super().__init__(executable, queues, profile)
        self.deliveries: list[Delivery] = []
        self._device, self._profile = device, profile
        self._queues = list(queues)
        self._events: dict[int, Any] = {}
        self._enqueue = bare_enqueue
        self._bare = {command.step: bare_arguments(command) for command in self._commands}
        self._route: weakref.ref[Route] | None = None  # it holds weights, which a new budget must be able to free
        # For each leg: the arguments that are cells, and the first and last step that reads a cell on each queue.
        self._legs: list[tuple[list[tuple[Any, int, int]], set[int], set[int]]] = []

    @property
    def route(self) -> Route:
        route = self._route() if self._route else None
        assert route is not None
        return route

    def follow(self, route: Route | None) -> None:
        """Points the launches at the weights."""
        assert route is not None
        if self._route is not None and self._route() is route:
            return
        self._legs = []
        for command in self._commands:
            for index, item in enumerate(command.launch.memory):
                if isinstance(item, Weight) and item in route.resident:
                    command.kernel.set_arg(2 * index, route.resident[item].buffer)
                    command.kernel.set_arg(2 * index + 1, np.uint64(route.resident[item].offset))
        for leg in route.legs:
            moving: list[tuple[Any, int, int]] = []
            readers: dict[Any, list[int]] = {}
            for step, queue, kernel, launch, *_ in self._commands[leg.steps.start - 1 : leg.steps.stop - 1]:
                for index, item in enumerate(launch.memory):
                    if isinstance(item, Weight) and item not in route.resident:
                        offset = leg.staged[item] if isinstance(item, Staged) else leg.uploaded[item]
                        kernel.set_arg(2 * index + 1, np.uint64(offset))
                        moving.append((kernel, 2 * index, isinstance(item, Staged)))
                        readers.setdefault(queue, []).append(step)
            self._legs.append((moving, {steps[0] for steps in readers.values()}, {s[-1] for s in readers.values()}))
        self._route = weakref.ref(route)

    def replay(self, events: dict[int, Any], yields: bool) -> None:
        self._events, self.deliveries = events, []
        self._enqueue = yielding_enqueue if yields else bare_enqueue
        if self._legs:
            self._device.conveyor.carry(self._device, self)
        else:
            super().replay(events, yields)

    def reads_uploads(self, leg: int) -> bool:
        return not all(is_staged for *_, is_staged in self._legs[leg][0])

    def enqueue(self, leg: int, cells: Sequence[Any], ready: list[Any]) -> list[Any]:
        (moving, firsts, lasts), steps, events = self._legs[leg], self.route.legs[leg].steps, self._events
        for kernel, index, which in moving:
            kernel.set_arg(index, cells[which])
        for step, queue, kernel, launch, waits, awaited in self._commands[steps.start - 1 : steps.stop - 1]:
            earlier = [events[index] for index in waits] + ready * (step in firsts)
            if not (self._profile or earlier or awaited or step in lasts):
                if code := self._enqueue(*self._bare[step]):
                    raise failure(launch, code)
                continue
            events[step] = cl.enqueue_nd_range_kernel(
                queue, kernel, launch.global_size, launch.local_size, None, earlier
            )
            if awaited or step in lasts:
                queue.flush()
        return [events[step] for step in lasts]

    def abandon(self) -> None:
        for queue in self._queues:
            queue.finish()

"""How the batches in flight on one GPU keep out of each other's way."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from headrace.device.driver import cl

# Left alone, a GPU shares itself among all its batches, so they end together and it idles while the next
# ones are staged. A few at a time still fill each other's gaps.
COMPUTING_AT_ONCE = 3
LOOK_SECONDS = 5e-5  # between two looks at the device, by whichever of its waiting threads

_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS


def has_ended(event: Any) -> bool:
    """Whether waiting for it would return, or fail, at once."""
    try:
        return bool(event.get_info(_STATUS) <= 0)
    except cl.Error:
        return True


class Traffic:
    def __init__(self) -> None:
        self._ends: dict[Hashable, Any] = {}  # for each slot in flight, oldest first: its last command's event
        self._present: set[Hashable] = set()  # those, and the slots that are still being filled

    def arrive(self, slot: Hashable) -> None:
        self._present.add(slot)

    def has_company(self) -> bool:
        return len(self._present) > 1

    @contextmanager
    def deferred(self, queue: Any) -> Iterator[None]:
        """What is enqueued inside waits for the block's end, and for its turn.

        Behind an unfinished user event NVIDIA's driver only notes each launch, in half the time, and a thread of
        its own submits them later. That leaves the GIL to the threads that stage the next batches.
        """
        gate, ends = cl.UserEvent(queue.context), list(self._ends.values())
        try:
            cl.enqueue_barrier(queue, wait_for=[gate, *ends[-COMPUTING_AT_ONCE : 1 - COMPUTING_AT_ONCE]])
            yield
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)

    def enter(self, slot: Hashable, end: Any) -> None:
        """The event's queue must have been flushed."""
        self._ends[slot] = end

    def sleep_until(self, end: Any) -> None:
        """Returns when the event has ended, or its batch is the only one.

        A thread that waits in the driver spins on a lock that launches need, and makes each half as slow again.
        """
        while (batches := len(self._ends)) > 1 and not has_ended(end):
            time.sleep(LOOK_SECONDS * batches)

    def leave(self, slot: Hashable) -> None:
        self._ends.pop(slot, None)
        self._present.discard(slot)

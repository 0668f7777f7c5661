"""The results of `Engine.stream`, and the task that feeds it."""

import time
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from headrace.calls import Call, Outputs
from headrace.errors import ClosedError, Error
from headrace.inputs import Batch, is_refillable
from headrace.kernels.launch import Array
from headrace.scheduler import Scheduler
from headrace.wakeups import Wakeups

# A turn of the event loop costs a third as much as a small batch. So a few results that are ready are taken in a row,
# and their slots are then filled in one turn.
BURST_SHARE = 3  # of the slots
BURST_SECONDS = 3e-4


class _Change:
    """What tasks wait on, before they look again. It costs nothing while none does."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()

    def announce(self) -> None:
        if self._event:
            self._event.set()
            self._event = None


class Results:
    """Outputs in the order of the batches. A batch's error is raised in its turn, and later batches still come."""

    def __init__(
        self, scheduler: Scheduler, arrays: Callable[[Batch], Awaitable[dict[str, Array]]], wakeups: Wakeups
    ) -> None:
        self._scheduler = scheduler
        self._arrays = arrays
        self._wakeups = wakeups
        # A call stays here until it is delivered, so that a timeout around `anext` loses nothing.
        self._calls: deque[Call] = deque()
        self._room, self._progress = _Change(), _Change()
        self._is_feeding, self._abandoned = True, False
        self._burst_left, self._burst_end = 0, 0.0

    def __aiter__(self) -> "Results":
        return self

    async def __anext__(self) -> Outputs:
        self._burst_left -= 1
        if self._burst_left > 0 and time.perf_counter() < self._burst_end:
            await checkpoint_if_cancelled()
            if call := self._take():
                return call.result()
        await checkpoint()
        while not (call := self._take()):
            if self._calls:
                await self._wait_for(self._calls[0])
            elif self._is_feeding:
                await self._progress.wait()
            else:
                raise StopAsyncIteration
        self._burst_left, self._burst_end = self._scheduler.slots // BURST_SHARE, time.perf_counter() + BURST_SECONDS
        return call.result()

    def _take(self) -> Call | None:
        """The oldest call, if it has ended. With a device that keeps up, no thread is woken for that."""
        if self._abandoned:
            raise ClosedError("the stream is closed: read its results inside the `async with`")
        if not (self._calls and (self._calls[0].done or self._scheduler.collect(self._calls[0]))):
            return None
        self._room.announce()
        self._progress.announce()  # to another task, which may be waiting for this very call
        return self._calls.popleft()

    async def _wait_for(self, call: Call) -> None:
        call.on_done = self._wakeups.caller(self._progress.announce)
        self._scheduler.hand_over(call)
        if not call.done:  # a lane sets this and then reads `on_done`, so one of us sees the other
            await self._progress.wait()

    async def feed(self, batches: Iterable[Batch] | AsyncIterable[Batch]) -> None:
        refillable = is_refillable(batches)
        try:
            if isinstance(batches, AsyncIterable):
                async for batch in batches:
                    await self._submit(batch, refillable)
            else:
                for batch in batches:
                    await self._submit(batch, refillable)
        except Exception as error:
            self._fail(error)
        finally:
            self._is_feeding = False
            self._progress.announce()

    def abandon(self) -> None:
        self._abandoned = True
        while self._calls:
            self._scheduler.cancel(self._calls.popleft())
        self._progress.announce()

    async def _submit(self, batch: Batch, refillable: bool) -> None:
        """Returns when there is room for another and, if its producer may refill the batch, that has been read."""
        try:
            call = Call(await self._arrays(batch))
            self._scheduler.submit(call, comes_back=True, awaits_read=refillable)
        except ClosedError:
            raise
        except Error as error:
            self._fail(error)
        else:
            self._add(call)
            if refillable and not call.read:
                call.on_read = self._wakeups.caller(self._room.announce)
                while not call.read:
                    await self._room.wait()
        while len(self._calls) >= self._scheduler.slots:
            await self._room.wait()

    def _fail(self, error: Exception) -> None:
        call = Call({})
        call.error, call.done = error, True
        self._add(call)

    def _add(self, call: Call) -> None:
        if not self._calls:
            self._progress.announce()
        self._calls.append(call)

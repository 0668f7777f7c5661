"""The results of `Engine.stream`, and the task that feeds it."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress

import anyio
from anyio.lowlevel import checkpoint

from headrace.calls import Call, Outputs
from headrace.errors import ClosedError, Error
from headrace.inputs import Batch, is_refillable
from headrace.kernels.launch import Array
from headrace.scheduler import Scheduler
from headrace.wakeups import Wakeups


class Results:
    """Outputs in the order of the batches. A batch's error is raised in its turn, and later batches still come."""

    def __init__(
        self, scheduler: Scheduler, arrays: Callable[[Batch], Awaitable[dict[str, Array]]], wakeups: Wakeups
    ) -> None:
        self._scheduler = scheduler
        self._arrays = arrays
        self._wakeups = wakeups
        self._room = anyio.Semaphore(scheduler.slots, fast_acquire=True)
        self._send, self._receive = anyio.create_memory_object_stream[tuple[Call, anyio.Event]](math.inf)
        self._oldest: tuple[Call, anyio.Event] | None = None
        self._taking = anyio.Lock(fast_acquire=True)
        self._abandoned = False

    def __aiter__(self) -> "Results":
        return self

    async def __anext__(self) -> Outputs:
        async with self._taking:
            if self._abandoned:
                raise ClosedError("the stream is closed: read its results inside the `async with`")
            # Kept until it is delivered, so that a timeout around this call loses nothing.
            if self._oldest is None:
                try:
                    self._oldest = self._receive.receive_nowait()
                except anyio.WouldBlock:
                    self._oldest = await anext(self._receive)
                except anyio.EndOfStream:
                    raise StopAsyncIteration from None
            call, done = self._oldest
            await checkpoint()
            # A device that keeps up has finished it by now, and no thread is woken.
            if not done.is_set() and not self._scheduler.collect(call):
                self._scheduler.hand_over(call)
                await done.wait()
            self._oldest = None
        self._room.release()
        return call.result()

    async def feed(self, batches: Iterable[Batch] | AsyncIterable[Batch]) -> None:
        with self._send:
            try:
                refillable = is_refillable(batches)
                await self._room.acquire()
                async for batch in batches if isinstance(batches, AsyncIterable) else _each(batches):
                    await self._submit(batch, refillable)
                    await self._room.acquire()
            except Exception as error:
                self._fail(error)

    def abandon(self) -> None:
        self._abandoned = True
        self._send.close()
        if self._oldest:
            self._scheduler.cancel(self._oldest[0])
        with self._receive, suppress(anyio.EndOfStream):
            while True:
                self._scheduler.cancel(self._receive.receive_nowait()[0])

    async def _submit(self, batch: Batch, refillable: bool) -> None:
        """If its producer may refill the batch, this returns only when it has been read."""
        done = anyio.Event()
        try:
            call = Call(await self._arrays(batch))
            call.on_done = self._wakeups.setter(done)
            self._scheduler.submit(call, comes_back=True, awaits_read=refillable)
        except ClosedError:
            raise
        except Error as error:
            self._fail(error)
        else:
            self._send.send_nowait((call, done))
            if refillable and not call.read:
                read = anyio.Event()
                call.on_read = self._wakeups.setter(read)
                if not call.read:  # a lane sets this and then reads `on_read`, so one of us sees the other
                    await read.wait()

    def _fail(self, error: Exception) -> None:
        call, done = Call({}), anyio.Event()
        call.error = error
        done.set()
        self._send.send_nowait((call, done))


async def _each(batches: Iterable[Batch]) -> AsyncIterator[Batch]:
    for batch in batches:
        yield batch

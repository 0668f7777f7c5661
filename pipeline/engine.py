"""The engine for async code."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Unpack

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint, checkpoint_if_cancelled

from headrace.base import BaseEngine
from headrace.calls import Call, Outputs
from headrace.inputs import Batch
from headrace.kernels.launch import Array
from headrace.model.load import ModelSource
from headrace.options import OpenOptions, Options
from headrace.plan.plan import PlanInfo
from headrace.runner import Runner, open_runners
from headrace.stream import Results
from headrace.wakeups import Wakeups


class Engine(BaseEngine):
    """Runs a model on OpenCL devices, from any number of tasks. Make one with `Engine.open`."""

    def __init__(self, runners: Sequence[Runner], options: Options) -> None:
        self._wakeups = Wakeups()
        self._limiter = anyio.CapacityLimiter(4)  # the default one belongs to the application
        super().__init__(runners, options)

    @classmethod
    @asynccontextmanager
    async def open(cls, model: ModelSource, **options: Unpack[OpenOptions]) -> AsyncIterator["Engine"]:
        """Loads a model. Leaving the block fails the calls that still wait, and frees the device's memory."""
        chosen = Options.given(options)
        engine = cls(await _in_thread(lambda: open_runners(model, chosen), anyio.CapacityLimiter(1)), chosen)
        try:
            yield engine
        finally:
            await engine._close()

    @asynccontextmanager
    async def clone(self) -> AsyncIterator["Engine"]:
        """A second engine with its own queues and slots, on the same weights and programs."""
        engine = type(self)(self._scheduler.runners(), self._options)
        try:
            yield engine
        finally:
            await engine._close()

    async def run(self, batch: Batch) -> Outputs:
        """The model's outputs for one batch. Cancelling it returns at once, and harms no other call."""
        await checkpoint_if_cancelled()
        scheduler, call = self._scheduler, Call(await self._arrays(batch))
        try:
            if stay := scheduler.submit(call, may_stay=True):
                # The answer is due sooner than a thread could bring it. Other tasks run between looks.
                deadline = time.perf_counter() + stay
                await cancel_shielded_checkpoint()
                while (finished := scheduler.collect(call)) is None and time.perf_counter() < deadline:
                    await checkpoint()
                if finished:
                    return call.result()
                scheduler.hand_over(call)
            await self._completion(call)
        except BaseException:
            scheduler.cancel(call)
            raise
        return call.result()

    @asynccontextmanager
    async def stream(self, batches: Iterable[Batch] | AsyncIterable[Batch]) -> AsyncIterator[Results]:
        """The outputs of each batch, in order, with several batches in flight."""
        self._scheduler.runners()
        results = Results(self._scheduler, self._arrays, Wakeups())
        failure = None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(results.feed, batches)
                try:
                    yield results
                except BaseException as error:
                    failure = error  # raised outside the task group, which would wrap it
                tasks.cancel_scope.cancel()
        finally:
            results.abandon()
        if failure is not None:
            raise failure

    async def warm_up(self, *batches: Batch) -> None:
        """Readies every slot for these batches' shapes, so that no later call waits for a build."""
        for batch in batches:
            for slot, call in self._warm_ups(await self._arrays(batch)):
                try:
                    self._scheduler.submit_to(slot, call)
                    await self._completion(call)
                except BaseException:
                    self._scheduler.cancel(call)
                    raise
                call.result()

    async def plan(self, batch: Batch) -> PlanInfo:
        """What this batch would do on the device. Nothing is built or run."""
        return await _in_thread(lambda: self._describe(batch), self._limiter)

    async def _arrays(self, batch: Batch) -> dict[str, Array]:
        if arrays := self._inputs.if_like_last(batch):
            return arrays
        values = self._inputs.named(batch)
        if self._inputs.is_light(values):
            return self._inputs.checked(values)
        return await _in_thread(lambda: self._inputs.checked(values), self._limiter)

    async def _completion(self, call: Call) -> None:
        done = anyio.Event()
        call.on_done = (self._wakeups if self._wakeups.serves_this_loop() else Wakeups()).caller(done.set)
        # A lane sets `done` and then reads `on_done`, so one of us sees the other.
        await (checkpoint() if call.done else done.wait())

    async def _close(self) -> None:
        self._scheduler.close()
        with anyio.CancelScope(shield=True):
            await _in_thread(self._scheduler.join, anyio.CapacityLimiter(1))


async def _in_thread[T](work: Callable[[], T], limiter: anyio.CapacityLimiter) -> T:
    # A list, because the thread library holds on to what is returned until its next job.
    box: list[T] = []
    await anyio.to_thread.run_sync(lambda: box.append(work()), abandon_on_cancel=True, limiter=limiter)
    return box.pop()

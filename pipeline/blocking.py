"""The engine for scripts and notebooks."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Unpack

from headrace.base import BaseEngine
from headrace.calls import Call, Outputs
from headrace.errors import ClosedError
from headrace.inputs import Batch, is_refillable
from headrace.model.load import ModelSource
from headrace.options import OpenOptions, Options
from headrace.plan.plan import PlanInfo
from headrace.runner import open_runners
from headrace.scheduler import Scheduler


class BlockingEngine(BaseEngine):
    """`Engine` without `await`, for any number of threads. It uses no event loop, so it works inside one too."""

    @classmethod
    @contextmanager
    def open(cls, model: ModelSource, **options: Unpack[OpenOptions]) -> Iterator["BlockingEngine"]:
        chosen = Options.given(options)
        with closing(cls(open_runners(model, chosen), chosen)) as engine:
            yield engine

    @contextmanager
    def clone(self) -> Iterator["BlockingEngine"]:
        """A second engine with its own queues and slots, on the same weights and programs."""
        with closing(type(self)(self._scheduler.runners(), self._options)) as engine:
            yield engine

    def run(self, batch: Batch) -> Outputs:
        """The model's outputs for one batch."""
        scheduler, call = self._scheduler, self._call(batch)
        call.on_done, wait = _signal()
        try:
            if not (scheduler.submit(call, may_stay=True) and scheduler.collect(call, wait=True)):
                scheduler.hand_over(call)
                wait()
        except BaseException:
            scheduler.cancel(call)
            raise
        return call.result()

    @contextmanager
    def stream(self, batches: Iterable[Batch]) -> Iterator["Results"]:
        """The outputs of each batch, in order, with several batches in flight."""
        self._scheduler.runners()
        with closing(Results(self._scheduler, self._call, batches)) as results:
            yield results

    def warm_up(self, *batches: Batch) -> None:
        """Readies every slot for these batches' shapes, so that no later call waits for a build."""
        for batch in batches:
            for slot, call in self._warm_ups(self._call(batch).arrays):
                call.on_done, wait = _signal()
                self._scheduler.submit_to(slot, call)
                wait()
                call.result()

    def plan(self, batch: Batch) -> PlanInfo:
        """What this batch would do on the device. Nothing is built or run."""
        return self._describe(batch)

    def close(self) -> None:
        """What leaving the `with` block does."""
        self._scheduler.close()
        self._scheduler.join()

    def _call(self, batch: Batch) -> Call:
        return Call(self._inputs.if_like_last(batch) or self._inputs.checked(self._inputs.named(batch)))


class Results:
    """Outputs in the order of the batches. A batch's error is raised in its turn, and later batches still come."""

    def __init__(self, scheduler: Scheduler, make_call: Callable[[Batch], Call], batches: Iterable[Batch]) -> None:
        self._scheduler = scheduler
        self._make_call = make_call
        self._batches, self._refillable = iter(batches), is_refillable(batches)
        self._pending: deque[tuple[Call, Callable[[], object]]] = deque()
        self._exhausted = self._closed = False

    def __iter__(self) -> "Results":
        return self

    def __next__(self) -> Outputs:
        if self._closed:
            raise ClosedError("the stream is closed: read its results inside the `with`")
        while not self._exhausted and len(self._pending) < self._scheduler.slots:
            self._read_one()
        if not self._pending:
            raise StopIteration
        call, wait = self._pending[0]
        if not call.done and not self._scheduler.collect(call):
            self._scheduler.hand_over(call)
            wait()
        self._pending.popleft()
        return call.result()

    def close(self) -> None:
        self._closed = True
        while self._pending:
            self._scheduler.cancel(self._pending.pop()[0])

    def _read_one(self) -> None:
        """If its producer may refill the batch, this returns only when it has been read."""
        call = Call({})
        try:
            self._exhausted = True  # unless the source answers
            batch = next(self._batches)
            self._exhausted = False
            call = self._make_call(batch)
            (call.on_read, wait_until_read), (call.on_done, wait) = _signal(), _signal()
            self._pending.append((call, wait))
            self._scheduler.submit(call, comes_back=True, awaits_read=self._refillable)
            if self._refillable:
                wait_until_read()
        except StopIteration:
            pass
        except Exception as error:
            self._exhausted |= isinstance(error, ClosedError)
            call.error, call.done = error, True
            if call.on_done is None:
                self._pending.append((call, lambda: None))


def _signal() -> tuple[Callable[[], None], Callable[[], object]]:
    """A function to call once, and one that waits for that. A bare lock is several times quicker than an Event."""
    lock = threading.Lock()
    lock.acquire()
    return lock.release, lock.acquire

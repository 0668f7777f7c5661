"""The engine for scripts and notebooks."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Unpack

from headrace.base import BaseEngine
from headrace.errors import Error
from headrace.inputs import Batch
from headrace.lane import Call, Outputs
from headrace.model.load import ModelSource
from headrace.options import OpenOptions, Options
from headrace.plan.plan import PlanInfo
from headrace.runner import open_runners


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
    def stream(self, batches: Iterable[Batch]) -> Iterator[Iterator[Outputs]]:
        """The outputs of each batch, in order, with several batches in flight. The first error ends it."""
        self._scheduler.runners()
        with closing(self._results(iter(batches))) as results:
            yield results

    def warm_up(self, *batches: Batch) -> None:
        """Readies every slot for these batches' shapes, so that no later call waits for a build."""
        for batch in batches:
            arrays = self._call(batch).arrays
            for slot in range(self._scheduler.slots):
                call = Call(arrays, is_warm_up=True)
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
        return Call(self._inputs.checked(self._inputs.named(batch)))

    def _results(self, batches: Iterator[Batch]) -> Generator[Outputs, None, None]:
        pending: deque[tuple[Call, Callable[[], object]]] = deque()

        def oldest() -> Outputs:
            pending[0][1]()
            return pending.popleft()[0].result()

        try:
            failure = None
            while failure is None:
                try:
                    call = self._call(next(batches))
                    (call.on_read, read), (call.on_done, done) = _signal(), _signal()
                    pending.append((call, done))
                    try:
                        self._scheduler.submit(call)
                    except Error:
                        pending.pop()
                        raise
                    read()
                except Exception as error:
                    failure = error  # raised in its turn
                while pending and (failure or len(pending) == self._scheduler.slots or pending[0][0].done):
                    yield oldest()
            if not isinstance(failure, StopIteration):
                raise failure
        finally:
            for call, _ in pending:
                self._scheduler.cancel(call)


def _signal() -> tuple[Callable[[], None], Callable[[], object]]:
    """A function to call once, and one that waits for that. A bare lock is several times quicker than an Event."""
    lock = threading.Lock()
    lock.acquire()
    return lock.release, lock.acquire

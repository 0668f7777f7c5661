"""Threads that start a stream's large batches on a GPU, and leave them for the stream to collect."""

import threading
from queue import SimpleQueue

from headrace.calls import Call
from headrace.lane import Lane

# A few threads that always find work beat one for each slot, which must be woken and then wait for the GIL. Beside an
# H100, three suit batches of 3 MB and eight those of 19 MB, and either takes a fifth less time than twelve.
FEWEST = 2
BYTES_PER_THREAD = 3_000_000


class Stagers:
    """For one thread at a time."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._jobs: SimpleQueue[tuple[Lane, Call] | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []

    def start(self, lane: Lane, call: Call) -> None:
        wanted = FEWEST + sum(array.nbytes for array in call.arrays.values()) // BYTES_PER_THREAD
        if len(self.threads) < min(wanted, self._most):
            thread = threading.Thread(target=self._work, name="headrace-stager", daemon=True)
            thread.start()
            self.threads.append(thread)
        self._jobs.put((lane, call))

    def close(self) -> None:
        for _ in self.threads:
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job[0].start_ahead(job[1])
            job = None  # an idle thread must not keep arrays alive

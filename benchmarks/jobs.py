"""Runs measurements in processes of their own: all prepare at once, and then they take turns to be timed.

A job is a function that calls `wait_turn` before each timed stretch and returns something JSON can hold. Taking
turns round by round spreads a machine's noise over both sides of a ratio. A job that crashes or hangs fails alone.
"""

import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Any

from . import CORES, ROOT

REPORTED = 1500  # characters of a failure

Result = dict[str, Any]  # holds "error" if the job failed


@dataclass(frozen=True)
class Job:
    function: str  # "module.function" in this package
    arguments: Mapping[str, Any]
    timeout: float  # seconds to prepare, and for each turn
    python: str = sys.executable
    after: Future[Any] | None = None  # what it cannot start without
    environment: Mapping[str, str] = field(default_factory=dict)


def wait_turn() -> None:
    """In a job: return once every other job is idle."""
    send(None)
    if not sys.stdin.readline():
        raise SystemExit("the benchmark has gone")


def send(message: Result | None) -> None:
    os.write(int(sys.argv[1]), json.dumps(message).encode() + b"\n")


def plain(argument: object) -> str:
    """A path, or the future of one, as text."""
    return str(argument.result() if isinstance(argument, Future) else argument)


class Process:
    """A started job, which has either a `result` or is waiting for its turn."""

    def __init__(self, job: Job, crowding: float) -> None:
        self.timeout = job.timeout
        self.result: Result | None = None
        if job.after and (error := job.after.exception()):
            self.result = {"error": str(error)}
            return
        reading, writing = os.pipe()  # of its own, because libraries print
        self.messages = os.fdopen(reading)
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed in finish)
        self.child = subprocess.Popen(
            [job.python, "-X", "faulthandler", "-m", "benchmarks.jobs", str(writing), job.function,
             json.dumps(job.arguments, default=plain)],
            cwd=ROOT, env={**os.environ, **job.environment}, pass_fds=[writing], bufsize=0,
            stdin=subprocess.PIPE, stdout=self.log, stderr=self.log,
        )  # fmt: skip
        os.close(writing)
        self.listen(job.timeout * crowding)

    def take_turn(self) -> None:
        assert self.child.stdin
        if self.child.poll() is None:
            self.child.stdin.write(b"\n")
        self.listen(self.timeout)

    def listen(self, timeout: float) -> None:
        if not select.select([self.messages], [], [], timeout)[0]:
            self.finish(None, f"no answer in {timeout:g} s")
        elif not (line := self.messages.readline()):
            self.finish(None, "the process ended")
        elif (result := json.loads(line)) is not None:
            self.finish(result)

    def finish(self, result: Result | None, failure: str = "") -> None:
        self.child.kill()  # it has said all it will, and tearing down a GPU context politely takes seconds
        self.child.communicate()
        with self.log, self.messages:
            self.log.seek(0)
            log = self.log.read().strip()[-REPORTED:]
        self.result = {"error": f"{failure}:\n{log}"} if result is None else result


def run_jobs[Key: Hashable](jobs: Mapping[Key, Job], width: int) -> Iterator[tuple[Key, Result]]:
    """Run `width` jobs at a time, and give each result when it comes."""
    for wave in batched(jobs, width):
        with ThreadPoolExecutor(width) as pool:
            begin = partial(Process, crowding=max(1, len(wave) / CORES))  # preparing together takes longer
            running = dict(zip(wave, pool.map(begin, [jobs[key] for key in wave]), strict=True))
        wait([job.after for job in jobs.values() if job.after])  # later waves' exports must not disturb the timing
        while running:
            for key, process in list(running.items()):
                if process.result is None:
                    process.take_turn()
                if process.result is not None:
                    del running[key]
                    yield key, process.result


def run_job(job: Job) -> Result:
    return dict(run_jobs({0: job}, 1))[0]


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)  # or a compiler's workers would hide this process's death
    module, function = sys.argv[2].rsplit(".", 1)
    try:
        send(getattr(importlib.import_module(f"benchmarks.{module}"), function)(**json.loads(sys.argv[3])))
    except Exception as error:
        send({"error": "".join(traceback.format_exception(error, limit=-2, chain=False)[1:])[:REPORTED].strip()})

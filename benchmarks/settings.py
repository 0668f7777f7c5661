"""Where and how to measure, and the jobs that follow from it."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from . import CORES
from .jobs import Job
from .models.store import Store


@dataclass(frozen=True)
class Setup:
    device: str  # "cpu" or "gpu"
    store: Store
    options: Mapping[str, Any]  # for Engine.open
    rounds: int
    jobs: int
    timeout: float

    @contextmanager
    def preparing(self, models: Iterable[str], size: int | None = None) -> Iterator[dict[str, Future[Path]]]:
        """Export models in the background. With a batch size, each future is of the file of right answers."""
        work = self.store.export if size is None else partial(self.store.prepare, size=size)
        with ThreadPoolExecutor(max(1, CORES // 2)) as pool:
            yield {model: pool.submit(work, model) for model in dict.fromkeys(models)}

    def engine_options(self, precision: str = "float32") -> dict[str, Any]:
        # Targets hold without tuning, so a run that tunes keeps what it finds to itself.
        cache = self.store.folder / ("cache-tuned" if "tuning" in self.options else "cache")
        half = {"precision": "fp16"} if precision == "fp16" else {}
        return {"device": self.device, "cache_dir": cache, **half, **self.options}

    def job(self, function: str, precision: str = "float32", options: Mapping[str, Any] = {}, **arguments: Any) -> Job:
        """A job whose function takes the options of an engine."""
        return Job(function, arguments | {"options": {**self.engine_options(precision), **options}}, self.timeout)

    def our_job(
        self, model: str, answers: Future[Path], precision: str, size: int, mode: str, options: Mapping[str, Any]
    ) -> Job:
        arguments = {"model": self.store.path(model), "answers": answers, "size": size, "mode": mode}
        return replace(
            self.job("contenders.ours.measure", precision, options, rounds=self.rounds, **arguments), after=answers
        )

    def pytorch_job(self, function: str, arguments: Mapping[str, Any]) -> Job:
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": "3", "OMP_NUM_THREADS": "4"}  # many compile at once
        return Job(
            f"contenders.pytorch.{function}", arguments, 4 * self.timeout, self.store.torch_python, None, threads
        )

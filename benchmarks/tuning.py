"""What tuning gains, and that it never costs more than 3%."""

import shutil
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from .contenders.ours import driver, judge
from .jobs import Result, run_jobs
from .models.catalog import relative_error
from .report import Measure, reading
from .settings import Setup
from .timing import seconds, time_ways

FLOOR = 1 / 1.03


def compare(model: str, size: int, rounds: int, options: dict[str, Any]) -> Result:
    with driver(model, **options | {"tuning": "none"}) as untuned, driver(model, **options) as tuned:
        batches = untuned.batches(size)
        untuned.call(untuned.engine.warm_up, batches[0])
        spent = seconds(tuned.call, tuned.engine.warm_up, batches[0])
        mode = "run" if size == 1 else "stream"
        times = time_ways({"untuned": untuned.way(mode), "tuned": tuned.way(mode)}, batches, rounds)
        errors = [
            relative_error(tuned.kept[index][name], array)
            for index, outputs in untuned.kept.items()
            for name, array in outputs.items()
        ]
        ratios = [before / after for before, after in zip(times["untuned"], times["tuned"], strict=True)]
        before, after = ({*each.call(each.engine.plan, batches[0]).launches} for each in (untuned, tuned))
        return {
            "device": tuned.device,
            "ratio": statistics.median(ratios),
            "note": f"{min(ratios):.2f} to {max(ratios):.2f}; {statistics.median(times['tuned']):.2f} ms; "
            f"{len(after - before)} of {len(after)} launches changed in {spent:.0f} s",
            **judge(errors, options),
        }


def measure_tuning(setup: Setup, models: Sequence[str], precision: str, size: int) -> Iterator[Measure]:
    setup = replace(setup, options={"tuning": "fast", **setup.options})
    shutil.rmtree(setup.engine_options()["cache_dir"] / "tuning", ignore_errors=True)
    with setup.preparing(models) as files:
        jobs = {
            model: replace(
                setup.job("tuning.compare", precision, model=file, size=size, rounds=setup.rounds), after=file
            )
            for model, file in files.items()
        }
        for model, result in run_jobs(jobs, setup.jobs):
            yield reading(Measure(f"untuned over tuned, {model}, batch {size}", floor=FLOOR), result, "ratio")

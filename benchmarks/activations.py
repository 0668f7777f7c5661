"""The memory that a batch is given, beside the least that its schedule allows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.kernels.launch import Block
from headrace.plan.plan import Plan

from .contenders.ours import driver, input_names
from .jobs import Result, run_jobs
from .models.catalog import random_batch
from .report import Measure, reading
from .settings import Setup


def largest_live_set(plan: Plan) -> int:
    """In bytes. Inputs are alive from the upload, and outputs until the download."""
    ports = plan.lowered.inputs, plan.lowered.outputs
    uploaded, downloaded = ([port.block for port in each.values()] for each in ports)
    uses = [uploaded, *(step.launch.memory for step in plan.steps if step.launch), downloaded]
    spans: dict[Block, slice] = {}
    for at, used in enumerate(uses):
        for block in used:
            if isinstance(block, Block):
                spans[block] = slice(spans[block].start if block in spans else at, at + 1)
    live = np.zeros(len(uses), np.int64)
    for block, span in spans.items():
        live[span] += block.nbytes
    return int(live.max())


def excess(model: str, size: int, options: dict[str, Any]) -> Result:
    with driver(model, **options) as ours:
        # `engine.plan` does not say when a tensor is written.
        plan = ours.engine._scheduler.runners()[0].plan(random_batch(input_names(ours.engine), size, 0))
        given, live = plan.describe().activation_bytes, largest_live_set(plan)
        return {"device": ours.device, "ratio": given / live, "live": live, "note": f"{given / 1e6:.1f} MB"}


def measure(setup: Setup, models: Sequence[str], precision: str, sizes: Sequence[int]) -> Iterator[Measure]:
    with setup.preparing(models) as prepared:
        jobs = {
            f"{model} {precision} b{size}": replace(
                setup.job("activations.excess", precision, model=setup.store.path(model), size=size),
                after=prepared[model],
            )
            for model in models
            for size in sizes
        }
        for name, result in run_jobs(jobs, setup.jobs):
            yield reading(Measure(f"over the live set: {name}", floor=1.3, lower_is_better=True), result, "ratio")

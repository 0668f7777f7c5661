"""Tries each site's alternatives, and keeps those that clearly win.

A round changes every site at once, since each kernel is timed by its own events. So the rounds are as many as one site
has alternatives, however large the model, and each kernel is timed among its real neighbours, on real data.
"""

import logging
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from headrace.kernels.choices import Choices, Site
from headrace.kernels.launch import Array

log = logging.getLogger("headrace.tuning")


class Effort(NamedTuple):
    alternatives: int  # tried at each site
    least_share: float  # of a batch's time, for a site to be tried at all
    runs: int  # of each round


EFFORTS = {"fast": Effort(2, 0.01, 5), "full": Effort(8, 0.0, 11)}
SITE_GAIN = 0.96  # a kernel's time, as a share of the best so far
PLAN_GAIN = 0.99  # the whole batch's, in three quarters of the pairs of runs
CONFIRMING_RUNS = 16


class Run(NamedTuple):
    seconds: float  # from the first kernel's start to the last one's end
    kernels: Counter[tuple[str, str]]  # nanoseconds, by label and kernel
    outputs: Mapping[str, Array]


class Unfit(Exception):
    """A plan that cannot be built, or whose run fails."""


class Bench[P](Protocol):
    def load(self, choices: Choices) -> P: ...
    def run(self, plan: P) -> Run: ...


def search[P](bench: Bench[P], effort: Effort, tolerance: float) -> Choices:
    """Choices with which the batch is faster, and its outputs within `tolerance` of the untuned ones; or none."""
    best = Choices({})
    plan = bench.load(best)
    expected = {name: np.array(array) for name, array in bench.run(plan).outputs.items()}

    def race(choices: Choices, runs: int) -> tuple[P, list[Run], list[Run]]:
        """Runs of the best plan so far and of another, in turns, so that a busy spell slows both."""
        rival = bench.load(choices)
        if not all(_agrees(array, expected[name], tolerance) for name, array in bench.run(rival).outputs.items()):
            raise Unfit("its outputs differ")
        old, new = list[Run](), list[Run]()
        for turn in range(runs):
            for each, times in [(plan, old), (rival, new)][:: -1 if turn % 2 else 1]:
                times.append(bench.run(each)._replace(outputs={}))
        return rival, old, new

    phase, gain = -1, 1.0
    while later := [site.knob.phase for site in best.sites.values() if site.knob.phase > phase]:
        phase, first = min(later), bench.run(plan)
        least = effort.least_share * first.kernels.total()
        sites = {
            name: site for name, site in best.sites.items() if site.knob.phase == phase and _time(site, first) > least
        }
        if not (winners := _rounds(sites, best, effort, race)):
            continue
        try:
            rival, old, new = race(choices := Choices({**best.picks, **winners}), CONFIRMING_RUNS)
        except Unfit as error:
            log.info("The winners together were dropped: %s", error)
            continue
        _, middle, upper = statistics.quantiles(b.seconds / a.seconds for a, b in zip(old, new, strict=True))
        if upper < PLAN_GAIN:
            best, plan, gain = choices, rival, gain * middle
    log.info(
        "Changed %d of %d choices: the kernels take %.0f%% of the time", len(best.picks), len(best.sites), 100 * gain
    )
    return best


def _rounds(
    sites: Mapping[str, Site],
    best: Choices,
    effort: Effort,
    race: Callable[[Choices, int], tuple[object, list[Run], list[Run]]],
) -> dict[str, str]:
    winners, shares = dict[str, str](), dict.fromkeys(sites, SITE_GAIN)
    rounds = min(effort.alternatives, max((len(site.others) for site in sites.values()), default=0))
    for rank in range(rounds):
        tried = {name: site.others[rank] for name, site in sites.items() if rank < len(site.others)}
        knobs = ", ".join(sorted({sites[name].knob.name for name in tried}))
        log.info("Timing alternative %d of %d at %d sites: %s", rank + 1, rounds, len(tried), knobs)
        try:
            _, old, new = race(Choices({**best.picks, **tried}), effort.runs)
        except Unfit as error:
            log.info("That round was dropped: %s", error)
            continue
        for name, pick in tried.items():
            before, after = (sorted(_time(sites[name], run) for run in runs) for runs in (old, new))
            # Noise only ever adds time, so both the fastest runs and the typical ones must agree.
            share = max(after[at] / max(before[at], 1) for at in (0, len(before) // 2))
            if 0 < share < shares[name]:
                winners[name], shares[name] = pick, share
    return winners


def _time(site: Site, run: Run) -> int:
    return sum(
        time
        for (label, kernel), time in run.kernels.items()
        if label in site.labels and site.knob.kernel in ("", kernel)
    )


def _agrees(found: Array, expected: Array, tolerance: float) -> bool:
    if expected.dtype.kind in "iub":
        return np.array_equal(found, expected)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return False
    return bool(np.linalg.norm(found[finite] - expected[finite]) <= tolerance * np.linalg.norm(expected[finite]))

"""Measured figures beside their floors and goals, as text and as JSON."""

import json
import statistics
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from .jobs import Result


@dataclass(frozen=True)
class Measure:
    name: str
    value: float | None = None
    unit: str = "x"
    floor: float | None = None
    goal: float | None = None
    lower_is_better: bool = False
    group: str = ""  # ratios of one group get a geometric mean
    note: str = ""
    error: str = ""
    context: tuple[str, ...] = ()  # the device and the peer
    data: Mapping[str, Any] = field(default_factory=dict)

    def margin(self, target: float) -> float:
        """Over 1 when the value is better than `target`."""
        assert self.value is not None
        if self.lower_is_better:
            return target / self.value if self.value > 0 else float("inf")
        return self.value / target

    @property
    def verdict(self) -> str:
        if self.error:
            return "FAILED"
        if self.value is None or self.floor is None:
            return ""
        if self.margin(self.floor) < 1:
            return "MISSED"
        return "goal" if self.goal is not None and self.margin(self.goal) >= 1 else "floor"

    def __str__(self) -> str:
        value = "" if self.value is None else f"{self.value:.{2 if self.value < 100 else 0}f} {self.unit}"
        targets = "/".join(f"{target:.4g}" for target in (self.floor, self.goal) if target is not None)
        line = f"{self.name:<46} {value:>10} {targets:>9} {self.verdict:<6} {self.note}".rstrip()
        return f"{line}\n{textwrap.indent(self.error, '    ')}" if self.error else line


def summary(result: Result) -> str:
    times = result["ms"]
    spread = (max(times) - min(times)) / statistics.median(times)
    text = f"{statistics.median(times):.3f} ms" + (f" ±{spread / 2:.0%}" if len(times) > 1 else "")
    if "launches" in result:
        text += f", {result['launches']} kernels"
    if "kernel_ms" in result:
        text += f", kernels {result['kernel_ms']:.3f} ms"
    return text + (f", error {result['relative_error']:.1e}" if "relative_error" in result else "")


def ratio(measure: Measure, ours: Result, other_name: str, other: Result) -> Measure:
    """Fill in the other's median time over ours. A side that failed gives no ratio, and `other` may be empty."""
    sides = {"ours": ours, other_name: other}
    error = "\n".join(f"{name}: {side['error']}" for name, side in sides.items() if "error" in side)
    timed = {name: side for name, side in sides.items() if "ms" in side}
    return replace(
        measure,
        value=statistics.median(other["ms"]) / statistics.median(ours["ms"]) if other and not error else None,
        note="; ".join(f"{name} {summary(side)}" for name, side in timed.items()),
        error=error,
        context=tuple(side["device"] for side in timed.values() if "device" in side),
        data={"ours": ours, "other": other},
    )


def reading(measure: Measure, result: Result, key: str) -> Measure:
    """Fill in one figure of a job's result."""
    if "error" in result:
        return replace(measure, error=result["error"])
    return replace(measure, value=result[key], note=result.get("note", ""), context=(result["device"],), data=result)


def geometric_means(measures: Sequence[Measure], floors: Mapping[str, float]) -> Iterable[Measure]:
    """One for each group. With a ratio missing, the mean of the rest is not held against the floor."""
    for group in dict.fromkeys(measure.group for measure in measures if measure.group):
        values = [measure.value for measure in measures if measure.group == group]
        if len(known := [value for value in values if value is not None]) > 1:
            floor = floors.get(group) if len(known) == len(values) else None
            note = f"{len(known)} of {len(values)} rows"
            yield Measure(f"{group}, geometric mean", statistics.geometric_mean(known), floor=floor, note=note)


def worst_first(measure: Measure) -> float:
    """Failures, then ratios as they are, and other figures by how far they are from their floors."""
    if measure.value is None:
        return -1
    return measure.margin(measure.floor) if measure.lower_is_better and measure.floor else measure.value


def report(
    source: Iterable[Measure], json_file: Path | None, mean_floors: Mapping[str, float] = {}, ranked: bool = False
) -> bool:
    """Print and save each measure as it comes, so that a run cut short loses nothing. True if none failed."""
    measures: list[Measure] = []

    def add(measure: Measure) -> None:
        measures.append(measure)
        print(measure, file=sys.stderr if ranked else sys.stdout, flush=True)
        if json_file:
            rows = [asdict(measure) | {"verdict": measure.verdict} for measure in measures]
            json_file.write_text(json.dumps(rows, indent=1))

    print(f"{'':<45} {'value':>10} floor/goal", flush=True)
    for measure in source:
        add(measure)
    for mean in list(geometric_means(measures, mean_floors)):
        add(mean)
    if ranked:
        print(*sorted(measures, key=worst_first), sep="\n")
    for line in dict.fromkeys(line for measure in measures for line in measure.context):
        print(line)
    return not any(measure.error for measure in measures)

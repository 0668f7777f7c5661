"""Which runs of launches become relays."""

from collections.abc import Iterator, Sequence

from headrace.kernels.launch import Launch, staged_for
from headrace.kernels.relay import MOST_KINDS, MOST_LEGS, Relay, can_be_leg
from headrace.kernels.target import Target
from headrace.plan.queues import Step, traffic

# Rough figures for Hopper, the only architecture that has relays.
FLOPS, BYTES = 3e14, 2e12  # in a second
LAUNCH_SECONDS = 8e-6  # of the host
MEAN_SECONDS = 40e-6  # kernels that take longer than this on average gain nothing
OUTSIDE = 0.2
LEG_SECONDS = 120e-6  # a longer kernel gains more from a launch of its own, with more work items resident
FEWEST_LEGS = 4


def find_relays(steps: Sequence[Step], target: Target) -> dict[int, Relay]:
    """Each by its first step."""
    launches = [step.launch for step in steps if step.launch]
    if any(step.queue for step in steps) or any(map(staged_for, launches)):
        return {}
    # Large kernels that stay outside would wait for other batches' relays to leave the units.
    whole, outside = sum(map(_seconds, launches)), sum(_seconds(each) for each in launches if not _joins(each))
    if whole > (LAUNCH_SECONDS if outside > OUTSIDE * whole else MEAN_SECONDS) * len(launches):
        return {}
    return {1 + start: Relay(legs, target) for start, legs in _runs(launches) if len(legs) >= FEWEST_LEGS}


def _seconds(launch: Launch) -> float:
    return max(launch.flops / FLOPS, traffic(launch) / BYTES)


def _joins(launch: Launch) -> bool:
    return can_be_leg(launch) and _seconds(launch) <= LEG_SECONDS


def _runs(launches: Sequence[Launch]) -> Iterator[tuple[int, Sequence[Launch]]]:
    start, kinds = 0, set()
    for at, launch in enumerate(launches):
        kinds.add(launch.source)
        joins = _joins(launch)
        if not joins or len(kinds) > MOST_KINDS or at - start == MOST_LEGS:
            yield start, launches[start:at]
            start, kinds = (at, {launch.source}) if joins else (at + 1, set())
    yield start, launches[start:]

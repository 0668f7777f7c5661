"""Which runs of launches become relays."""

from collections.abc import Iterator, Sequence

from headrace.kernels.launch import Launch, staged_for
from headrace.kernels.relay import MOST_KINDS, MOST_LEGS, Relay, can_be_leg
from headrace.kernels.target import Target
from headrace.plan.queues import Step, traffic

# Rough figures for Hopper, the only architecture that has relays.
FLOPS, BYTES = 3e14, 2e12  # in a second
LAUNCH_SECONDS = 9e-6  # if the average kernel takes longer, the device does not wait for the host
LEG_SECONDS = 20e-6  # a longer kernel gains more from a launch of its own, with more work items resident
FEWEST_LEGS = 4


def find_relays(steps: Sequence[Step], target: Target) -> dict[int, Relay]:
    """Each by its first step."""
    launches = [step.launch for step in steps if step.launch]
    if any(step.queue for step in steps) or any(map(staged_for, launches)):
        return {}
    if sum(map(_seconds, launches)) > LAUNCH_SECONDS * len(launches):
        return {}
    return {1 + start: Relay(legs, target) for start, legs in _runs(launches, target) if len(legs) >= FEWEST_LEGS}


def _seconds(launch: Launch) -> float:
    return max(launch.flops / FLOPS, traffic(launch) / BYTES)


def _runs(launches: Sequence[Launch], target: Target) -> Iterator[tuple[int, Sequence[Launch]]]:
    start, kinds = 0, set()
    for at, launch in enumerate(launches):
        kinds.add(launch.source)
        joins = can_be_leg(launch, target) and _seconds(launch) <= LEG_SECONDS
        if not joins or len(kinds) > MOST_KINDS or at - start == MOST_LEGS:
            yield start, launches[start:at]
            start, kinds = (at, {launch.source}) if joins else (at + 1, set())
    yield start, launches[start:]

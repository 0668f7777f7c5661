"""How weights that have no lasting place on the device reach a plan's launches.

The plan is cut into legs. Each leg's weights fill one cell of a ring: those that are streamed from the host a
cell of the upload ring, and those that are unpacked ahead of their use a cell of the staging ring.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from headrace.kernels.launch import Staged, Weight, staged_for, weights_of
from headrace.plan.memory import aligned
from headrace.plan.plan import Plan

# Each leg costs events and host time, so small layers share a cell: up to this size, and this share of them all.
SHARED_CELL_BYTES = 16 << 20
FEWEST_LEGS = 12


@dataclass(frozen=True)
class Leg:
    steps: range  # of the plan
    uploaded: dict[Weight, int]  # byte offsets in the cell
    staged: dict[Staged, int]


def size_of(weights: Iterable[Weight]) -> int:
    return sum(aligned(weight.nbytes) for weight in weights)


def shared_cell(total: int) -> int:
    return min(SHARED_CELL_BYTES, total // FEWEST_LEGS)


def staging_cell(plan: Plan) -> int:
    """The bytes in a cell of the plan's staging ring; 0 if it needs none."""
    sizes = [size_of(staged_for(launch)) for launch in plan.lowered.launches]
    return max([shared_cell(sum(sizes)), *sizes])


def cut(plan: Plan, resident: Container[Weight], upload_cell: int) -> tuple[Leg, ...]:
    """The longest legs whose weights fit their cells; none if all weights are resident as they are read."""
    room = staging_cell(plan)
    legs: list[Leg] = []
    first = 1
    uploaded: dict[Weight, None] = {}
    staged: dict[Staged, None] = {}

    def close(end: int) -> None:
        legs.append(Leg(range(first, end), _offsets(uploaded), _offsets(staged)))

    for number, step in enumerate(plan.steps):
        if step.launch:
            own = dict.fromkeys(weight for weight in weights_of([step.launch]) if weight not in resident)
            own_staged = dict.fromkeys(staged_for(step.launch))
            if (own and size_of(uploaded | own) > upload_cell) or (own_staged and size_of(staged | own_staged) > room):
                close(number)
                first, uploaded, staged = number, {}, {}
            uploaded |= own
            staged |= own_staged
    if uploaded or staged:
        close(len(plan.steps) - 1)
    return tuple(legs)


def _offsets[W: Weight](weights: Iterable[W]) -> dict[W, int]:
    offsets, end = {}, 0
    for weight in weights:
        offsets[weight] = end
        end += aligned(weight.nbytes)
    return offsets

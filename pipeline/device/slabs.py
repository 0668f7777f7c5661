"""Weights that share a few large buffers, since a relay takes only a few."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from headrace.device.allocation import Allocation
from headrace.kernels.launch import Array, Block, Weight, weights_of
from headrace.kernels.relay import BUFFERS
from headrace.plan.memory import aligned
from headrace.plan.plan import Plan

SLAB_BYTES = 1 << 30


def place_in_slabs(
    weights: Iterable[Weight], allocate: Callable[[int], Allocation], most: int
) -> dict[Weight, Allocation]:
    """A place for each that is not an image. A slab is freed with the last of its weights."""
    slabs: list[dict[Weight, int]] = []
    ends: list[int] = []
    for weight in (weight for weight in weights if not weight.image):
        if not slabs or ends[-1] + weight.nbytes > min(SLAB_BYTES, most):
            slabs.append({})
            ends.append(0)
        slabs[-1][weight] = ends[-1]
        ends[-1] += aligned(weight.nbytes)
    return {
        weight: Allocation(whole.buffer, weight.nbytes, offset, whole)
        for slab, whole in zip(slabs, map(allocate, ends), strict=True)
        for weight, offset in slab.items()
    }


def fill_tables(plan: Plan, weights: Mapping[Weight, Allocation]) -> tuple[dict[Block, Array], list[Any]]:
    """The tables of a plan's relays, and the slabs that they refer to. Neither, if those are too many."""
    legs = (leg for relay in plan.relays.values() for leg in relay.legs)
    slabs = {slab: number for number, slab in enumerate(dict.fromkeys(weights[w].slab for w in weights_of(legs)), 1)}

    def locate(item: Block | Weight) -> tuple[int, int]:
        if isinstance(item, Block):
            return 0, plan.layout.offsets[item]
        return slabs[weights[item].slab], weights[item].offset

    if len(slabs) >= BUFFERS:
        return {}, []
    tables = {relay.table: relay.fill_table(locate) for relay in plan.relays.values()}
    return tables, [slab.buffer for slab in slabs if slab]

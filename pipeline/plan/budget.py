"""Divides `memory_limit` among the arenas, the two rings and the weights that stay on the device."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from headrace.kernels.launch import ALIGNMENT, Image, Weight, weights_of
from headrace.plan.memory import aligned
from headrace.plan.plan import Plan
from headrace.plan.supply import shared_cell, size_of, staging_cell

CELLS = 2  # in a ring: one is filled while the other is read
SMALL_WEIGHT = 64 << 10  # such a weight costs more to send than to keep
GOLDEN = 0.6180339887


def footprint(nbytes: int) -> int:
    """What an allocation takes. It is never empty, and a vector load at its very end stays inside."""
    return aligned(nbytes) + ALIGNMENT


def footprints(items: Iterable[Weight | Image]) -> int:
    return sum(footprint(item.nbytes) for item in items)


@dataclass(frozen=True)
class Demand:
    """What one plan needs."""

    arena: int
    staging_cell: int
    layers: tuple[frozenset[Weight], ...]  # the weights of each launch
    weights: tuple[Weight, ...]  # in the order of their first use
    images: int = 0  # the bytes of those that go with an arena

    @property
    def fixed(self) -> frozenset[Weight]:
        """The weights that cannot be streamed."""
        return frozenset(weight for weight in self.weights if weight.image)

    @classmethod
    def of(cls, plan: Plan) -> "Demand":
        launches = plan.lowered.launches
        layers = tuple(frozenset(weights_of([launch])) for launch in launches)
        return cls(
            plan.layout.nbytes, staging_cell(plan), layers, tuple(weights_of(launches)), footprints(plan.layout.images)
        )

    def largest_upload(self, resident: frozenset[Weight]) -> int:
        return max((size_of(layer - resident) for layer in self.layers), default=0)


@dataclass(frozen=True)
class Budget:
    other: int  # tensors between stages, and odds and ends
    arena: int = 0
    arenas: int = 1
    cells: int = CELLS
    staging_cell: int = 0
    upload_cell: int = 0
    resident: frozenset[Weight] = frozenset()
    images: int = 0  # for each arena

    @property
    def nbytes(self) -> int:
        rings = sum(self.cells * footprint(cell) for cell in (self.staging_cell, self.upload_cell) if cell)
        return self.other + self.arenas * (footprint(self.arena) + self.images) + rings + footprints(self.resident)

    def extends(self, other: "Budget") -> bool:
        """Whether all that `other` allocates can stay as it is."""
        alike = replace(self, other=other.other, arenas=other.arenas, resident=other.resident) == other
        return alike and self.arenas >= other.arenas and self.resident >= other.resident

    def serves(self, demand: Demand) -> bool:
        fits = demand.arena <= self.arena and demand.staging_cell <= self.staging_cell
        fits = fits and demand.images <= self.images and demand.fixed <= self.resident
        return fits and demand.largest_upload(self.resident) <= self.upload_cell


def divide(limit: int, demand: Demand, present: Budget, arenas: int) -> Budget | None:
    """A budget that serves `demand`, with up to so many arenas; None if the limit is too low for any.

    Where it can, it still serves the plans that `present` did, so that alternating shapes settle.
    """
    topped_up = _filled(replace(present, arenas=arenas), limit, demand.weights)
    if topped_up.nbytes <= limit and topped_up.serves(demand):
        return topped_up
    own = Budget(present.other, demand.arena, staging_cell=demand.staging_cell, images=demand.images)
    both = replace(own, arena=max(own.arena, present.arena), staging_cell=max(own.staging_cell, present.staging_cell))
    both = replace(both, images=max(own.images, present.images))
    kept = [replace(both, upload_cell=present.upload_cell), both]
    bases = [replace(base, arenas=count) for count in range(arenas, 0, -1) for base in kept]
    for base in [*bases, own, replace(both, cells=1), replace(own, cells=1)]:
        if found := next((budget for budget in _least(base, demand) if budget.nbytes <= limit), None):
            # A ring is worth a little room, since small cells make many legs.
            roomy = min(shared_cell(size_of(demand.weights)), (limit - found.nbytes) // (8 * found.cells))
            if 0 < found.upload_cell < roomy - ALIGNMENT:
                found = replace(found, upload_cell=roomy - ALIGNMENT)
            return _filled(_filled(found, limit, demand.weights), limit, list(present.resident))
    return None


def smallest(demand: Demand, other: int) -> Budget:
    """The budget that takes the least memory."""
    base = Budget(other, demand.arena, cells=1, staging_cell=demand.staging_cell, images=demand.images)
    return min(_least(base, demand), key=lambda budget: budget.nbytes)


def _least(base: Budget, demand: Demand) -> Iterator[Budget]:
    """For ever larger upload cells, `base` with just the layers resident that are too large for one."""
    fixed = demand.fixed
    sizes = [size_of(layer - fixed) for layer in demand.layers]
    for cell in sorted({0, *sizes}):
        stay = fixed.union(*(layer for layer, size in zip(demand.layers, sizes, strict=True) if size > cell))
        yield replace(base, upload_cell=max(cell, base.upload_cell), resident=stay)


def _filled(budget: Budget, limit: int, weights: Sequence[Weight]) -> Budget:
    """With as many more weights resident as fit: the small ones, and then large ones from all over the model,
    so that uploads are spread evenly through a pass."""
    room, resident = limit - budget.nbytes, set(budget.resident)
    for _, weight in sorted(enumerate(weights), key=lambda at: (at[1].nbytes > SMALL_WEIGHT, at[0] * GOLDEN % 1)):
        if weight not in resident and footprint(weight.nbytes) <= room:
            resident.add(weight)
            room -= footprint(weight.nbytes)
    return replace(budget, resident=frozenset(resident))

"""The kernel for work with no product or reduction in it: elementwise functions, views and gathers."""

import math
from dataclasses import replace
from typing import NamedTuple

from .builder import Group, Job, Kernel, Shared, address_in
from .choices import Knob, choose
from .language.expression import ZERO, Expr, Index, sliding_variable, unflatten, variable, vector_variable
from .language.sizes import ceil_div, rough, round_up, same, static_factor, varies
from .language.tensor import Copy, Tensor
from .language.types import is_float
from .language.views import pad, permute, reshape
from .launch import PIXEL, Launch
from .pixels import folding
from .precision import stored_type
from .target import Settings, Target
from .transpose import generate_transpose

CPU_STEPS = 512  # vectors for each work item: enough to hide the cost of starting one
MAX_GROUPS = 65535  # along the second and third dimensions, on some GPUs
DIVISIONS = ("quotient", "remainder")
UNROLLED_VECTORS = 5
DEAL = Knob("map group", 1, "map")


class Deal(NamedTuple):
    """How vectors are dealt to work items."""

    group: tuple[int, ...]  # in a line, or as columns by rows
    steps: int = 1


def _usual_deal(target: Target) -> Deal:
    return Deal((1,), CPU_STEPS) if target.kind == "cpu" else Deal((min(256, target.max_group_size),), 1)


def _deals(rows: int, vectors: int, target: Target) -> list[Deal]:
    if target.kind == "cpu":
        return [Deal((1,), CPU_STEPS * 4), Deal((1,), CPU_STEPS // 4)]
    groups = [(128,), (8, 32), (512,), (32, 8), (16, 16), (64,)]
    fitting = (group for group in groups if math.prod(group) <= target.max_group_size)
    return [Deal(g) for g in fitting if len(g) == 1 or (vectors >= g[0] and g[1] <= rows <= MAX_GROUPS * g[1])]


def vector_width(x: Tensor, settings: Settings) -> int:
    """Elements of `x` to handle at once: a native vector on a CPU, and 16 bytes on a GPU."""
    if settings.target.kind == "cpu":
        return settings.target.vector_width
    return min(8, 16 // stored_type(x, settings).itemsize)


def in_memory_order(position: Expr, x: Tensor, axes: list[int]) -> dict[int, Expr]:
    """The index along each of `axes` at a position among them."""
    return dict(zip(axes, unflatten(position, [x.shape[axis] for axis in axes]), strict=True))


class Rows:
    """Ways to see a map's result as rows: the axes before `split` count them, and the others make up one."""

    def __init__(self, job: Job) -> None:
        self.job, root, self.is_cpu = job, job.group.root, job.settings.target.kind == "cpu"
        self.axes = [axis for axis in root.order if not same(root.shape[axis], 1)]
        if self.is_cpu and isinstance(root, Copy):
            # Where whole rows move, they are read in order: a core waits less for scattered stores than for loads.
            read = [axis for axis in root.operands[0].order if axis in self.axes]
            self.axes = read if read[-1:] == self.axes[-1:] else self.axes
        self.width, self.last = vector_width(root, job.settings), max(len(self.axes) - 1, 0)

    def columns(self, split: int) -> int:
        return math.prod(self.job.group.root.shape[axis] for axis in self.axes[split:])

    def index(self, split: int, lanes: int) -> Index:
        root, outer, inner = self.job.group.root, self.axes[:split], self.axes[split:]
        # On a CPU, a row's last vector overlaps the one before it.
        column = (sliding_variable if self.is_cpu else vector_variable)("column", self.columns(split), lanes)
        found = in_memory_order(variable("row", math.prod(root.shape[axis] for axis in outer)), root, outer)
        found |= in_memory_order(column, root, inner)
        return tuple(found.get(axis, ZERO) for axis in range(root.rank))

    def best_split(self) -> int:
        """Long rows waste no lanes, so a row takes in every axis that a vector can cross and still be read at once."""
        split, width = 0, self.width
        if self.last and static_factor(self.columns(self.last)) % width and not self._reads_vectors(0):
            split = next(filter(self._reads_vectors, range(1, self.last)), self.last)
            if rough(self.columns(split)) < width:  # such as a pixel's colours
                if self.is_cpu and not varies(self.columns(split)) and self._is_cheap(split):
                    return split  # one element at a time, which is how it would be read anyway
                while split and rough(self.columns(split)) < 8 * width:  # until few lanes are spare
                    split -= 1
        if not self.is_cpu:
            return split
        # Rows of a few vectors are worth having if that spares each vector its divisions, and a gather its index.
        ends = (at for at in range(split, self.last + 1) if not varies(n := self.columns(at)) and n >= 4 * width)
        return next(filter(self._divides_rows_only, ends), split)

    def _parts(self, split: int, lanes: int) -> list[Expr]:
        return list(Kernel(self.job).element(self.job.group.root, self.index(split, lanes)).walk())

    def _reads_vectors(self, split: int) -> bool:
        return not any(part.kind in DIVISIONS and part.lanes for part in self._parts(split, self.width))

    def _is_cheap(self, split: int) -> bool:
        return sum(part.data.cost for part in self._parts(split, 1) if part.kind == "call" and is_float(part.dtype)) < 8

    def _divides_rows_only(self, split: int) -> bool:
        column, stored = variable("column", self.columns(split)), address_in(self.job.group.root, self.index(split, 1))
        parts = [*self._parts(split, 1), *stored.walk()]
        return not any(part.kind in DIVISIONS and column in set(part.walk()) for part in parts)


def generate_map(job: Job) -> list[Launch]:
    root, target = job.group.root, job.settings.target
    if target.kind == "cpu" and (launch := generate_transpose(job)):
        return [launch]
    rows = Rows(job)
    split, width, last = rows.best_split(), rows.width, rows.columns(rows.last)
    deal = _usual_deal(target)
    deal = choose(DEAL, job.group.label, root.shape, deal, lambda: _deals(root.size // last, last // width, target))
    split = rows.last if len(deal.group) == 2 else split
    columns = rows.columns(split)
    ragged = static_factor(columns) % width != 0

    kernel = Kernel(job)
    short = not varies(columns) and columns < width
    for name, lanes in [("vector", width)] * (not short) + [("single", 1)] * ragged:
        at = rows.index(split, lanes)
        kernel.define_store(f"compute_{name}", "int row, int column", at, kernel.element(root, at), lanes)
    return [_launch(kernel, deal, columns, width, one_row=not split, ragged=ragged, short=short)]


def generate_image_copy(x: Tensor, shared: Shared) -> Launch:
    """Copies a tensor from its buffer to its image, a pixel at a time."""
    form = folding(x)
    shape = (1, form.height, math.prod(form.sizes(form.across)), form.channels)
    padded = pad(reshape(permute(x, x.order), shape), (*shape[:3], round_up(form.channels, PIXEL)))
    root = Copy(padded, stored=stored_type(x, shared.settings))
    root.label = shared.blocks[x].name
    kernel = Kernel(Job(Group(root), replace(shared, images={root: shared.images[x]}), to_image=True))
    columns = form.width * PIXEL
    at = (ZERO, variable("row", form.height), *unflatten(vector_variable("column", columns, PIXEL), root.shape[2:]))
    kernel.define_store("compute_vector", "int row, int column", at, kernel.element(padded, at), PIXEL)
    launch = _launch(kernel, _usual_deal(shared.settings.target), columns, PIXEL, one_row=False)
    return replace(launch, variant="to image")


def _launch(
    kernel: Kernel, deal: Deal, columns: int, width: int, *, one_row: bool, ragged: bool = False, short: bool = False
) -> Launch:
    rows, per_row = kernel.group.root.size // columns, ceil_div(columns, width)
    if kernel.settings.target.kind == "cpu":
        rows_each = ceil_div(deal.steps, per_row)
        count = ceil_div(rows, rows_each) * ceil_div(per_row, deal.steps)
        sizes = {"ROWS": rows, "COLUMNS": columns, "WIDTH": width, "ROWS_EACH": rows_each, "PIECE": deal.steps * width}
        unrolls = not varies(per_row) and per_row <= UNROLLED_VECTORS
        return kernel.launch(
            "map_rows.cl", [count], [1], sizes, variant="map", ragged=ragged, short=short, unrolls=unrolls
        )
    constants = {"COLUMNS": columns, "VECTORS": rows * per_row, "WIDTH": width, "STEPS": deal.steps, "ONE_ROW": one_row}
    items = [ceil_div(rows * per_row, deal.steps)] if len(deal.group) == 1 else [per_row, rows]
    groups = list(map(ceil_div, items, deal.group))
    flat = len(groups) == 1
    return kernel.launch("map.cl", groups, deal.group, constants, local_bytes=0, ragged=ragged, short=short, flat=flat)

"""A recurrent layer in one launch, whose sequence length is an argument."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from .builder import Generated, Job, Kernel
from .language.expression import Expr, constant, symbol, variable, vector_variable
from .language.functions import equal
from .language.sizes import ceil_div, estimate, round_up
from .language.tensor import Copy, Input, Tensor
from .language.types import BOOL, c_type, register_type
from .language.views import pad, permute, replace, reshape
from .launch import Block, Launch
from .target import Target

UNITS = 16  # the hidden size is padded to a multiple of this, and weights lie in panels of as many units


@dataclass(frozen=True)
class Unit:
    """Stand-ins for what one hidden unit sees in a step. Each is a tensor of one element."""

    products: Sequence[Tensor]  # the stage's source times each of its matrices
    inputs: Sequence[Tensor]
    parameters: Sequence[Tensor]
    states: Sequence[Tensor]
    is_first_direction: Tensor


@dataclass(frozen=True)
class Stage:
    """Multiplies one state by `weights` [directions, matrices, units, units of the state], then updates some states."""

    source: int
    weights: Tensor
    update: Callable[[Unit], Mapping[int, Tensor]]


class Recurrence(Generated):
    """Gives [steps + states, directions, batch, units]: the first state after each step, then each final state.

    `inputs` is [steps, batch, directions, count, units], `parameters` is [directions, count, units] and
    `initial` is [states, directions, batch, units], all with padded units. Steps past a row's length give zeros.
    """

    takes_epilogue = keeps_rounding = False

    def __init__(
        self,
        stages: Sequence[Stage],
        inputs: Tensor,
        parameters: Tensor,
        initial: Tensor,
        lengths: Tensor,
        backwards: Sequence[bool],
    ) -> None:
        operands = [inputs, parameters, initial, lengths, *(_panels(stage.weights) for stage in stages)]
        super().__init__((inputs.shape[0] + initial.shape[0], *initial.shape[1:]), inputs.dtype, operands)
        self.stages, self.backwards = stages, backwards

    def generate(self, job: Job) -> list[Launch]:
        kernel, target = Kernel(job), job.settings.target
        inputs, parameters, initial, lengths, *panels = self.operands
        (states, directions, batch, units), steps = initial.shape, inputs.shape[0]
        dtype = register_type(self.dtype)
        units, widest = int(units), max(int(each.shape[3]) for each in panels)  # they size local memory
        width, rows, slices, threads = _divide_work(target, directions, estimate(batch), units, widest, states)

        direction, row = variable("direction", directions), variable("row", batch)
        unit, time = vector_variable("unit", units, width), variable("time", steps)
        where = "int direction, int row, int unit"
        kernel.define("row_length", "int row", kernel.element(lengths, [row]))
        start = kernel.element(initial, (variable("number", states), direction, row, unit))
        kernel.define("initial", f"{where}, int number", start, width)
        at = (variable("time", self.shape[0]), direction, row, unit)
        declared = f"{where}, int time, vector_t value"
        kernel.define_store("emit", declared, at, symbol("value", dtype, width > 1), width)

        described = []
        for number, (stage, weights) in enumerate(zip(self.stages, panels, strict=True)):
            matrices, depth = weights.shape[3], weights.shape[2]
            index = (direction, unit // UNITS, variable("k", depth), variable("matrix", matrices), unit % UNITS)
            declared = "int direction, int unit, int k, int matrix"
            kernel.define(f"weight{number}", declared, kernel.element(weights, index), width)
            names = [f"product{i}" for i in range(matrices)], [f"state{i}" for i in range(states)]
            products, held = ([symbol(name, dtype, width > 1) for name in each] for each in names)
            fed = [kernel.element(inputs, (time, row, direction, constant(i), unit)) for i in range(inputs.shape[3])]
            own = [kernel.element(parameters, (direction, constant(i), unit)) for i in range(parameters.shape[1])]
            updates = _trace(kernel, stage, [products, fed, own, held], equal(direction, 0))
            declared = ", ".join([where, "int time", *(f"vector_t {name}" for each in names for name in each)])
            for state, value in updates.items():
                kernel.define(f"update{number}_{state}", declared, value, width)
            described.append((stage.source, matrices, depth, tuple(updates)))

        groups, held_values = directions * ceil_div(batch, rows), rows * units * (states + slices * widest)
        constants: dict[str, int | str] = {"STEPS": steps, "BATCH": batch, "DIRECTIONS": directions, "UNITS": units}
        constants |= {"STATES": states, "ROWS": rows, "SLICES": slices, "THREADS": threads, "WIDTH": width}
        constants |= {"HELD": held_values, "value_t": c_type(dtype), "vector_t": c_type(dtype, width)}
        constants["BACKWARDS"] = sum(flag << number for number, flag in enumerate(self.backwards))
        spills = held_values * dtype.itemsize > target.local_memory
        if spills:
            scratch = Block(self.label, "scratch", groups * held_values * dtype.itemsize)
            constants["SCRATCH"] = kernel.attach(scratch, dtype, writes=True)
        launch = kernel.launch(
            "recurrence.cl",
            [groups],
            [threads],
            constants,
            flops=2 * steps * batch * sum(each.size for each in panels),
            variant=f"recurrence {rows} rows, {slices} slices",
            stages=tuple(described),
            states=states,
            spills=spills,
        )
        return [launch]


def padded_units(x: Tensor, axis: int = -1) -> Tensor:
    return pad(x, replace(x.shape, axis % x.rank, round_up(x.shape[axis], UNITS)))


def _panels(weights: Tensor) -> Tensor:
    """[directions, panels, k, matrices, UNITS], so that a work item reads its weights from start to end."""
    directions, matrices, units, depth = (weights := padded_units(weights, 2)).shape
    panels = permute(reshape(weights, (directions, matrices, units // UNITS, UNITS, depth)), (0, 2, 4, 1, 3))
    return panels if panels.known else Copy(panels)


def _trace(kernel: Kernel, stage: Stage, values: list[list[Expr]], is_first_direction: Expr) -> dict[int, Expr]:
    """The stage's new states, as expressions."""
    products, inputs, parameters, states = stand_ins = [[Input("", (), x.dtype) for x in each] for each in values]
    unit = Unit(products, inputs, parameters, states, Input("", (), BOOL))
    given = dict(zip(chain(*stand_ins), chain(*values), strict=True)) | {unit.is_first_direction: is_first_direction}
    return {state: kernel.element(value, (), given) for state, value in stage.update(unit).items()}


def _divide_work(
    target: Target, directions: int, batch: int, units: int, matrices: int, states: int
) -> tuple[int, int, int, int]:
    """The vector width, the rows of a group, the slices of each sum, and the work items of a group."""
    cpu = target.kind == "cpu"
    width, room = target.vector_width if cpu else 4, target.local_memory // (4 * units)
    # Rows that share a group share each load of a weight, but first every compute unit gets work.
    most = (24 if target.vector_width == 16 else 12) // matrices if cpu else 4
    rows = max(1, min(most, 8, room // (states + matrices), ceil_div(directions * batch, target.compute_units), batch))
    rows = ceil_div(batch, ceil_div(batch, rows))  # as many groups, with the fewest spare rows
    if cpu:
        return width, rows, 1, 1
    limit = min(512, target.max_group_size)
    slices = max(1, min(limit * width // units, units // 8, (room // rows - states) // matrices))
    return width, rows, slices, min(limit, slices * units // width)

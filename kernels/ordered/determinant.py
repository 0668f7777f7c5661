"""Determinants."""

from collections.abc import Hashable

from ..builder import Generated, Job, Kernel
from ..language.expression import unflatten, variable
from ..language.sizes import estimate
from ..language.tensor import Tensor
from ..language.types import c_type, register_type
from ..launch import Block, Launch


class Determinant(Generated):
    """Of the matrices in the last two axes."""

    keeps_rounding = False

    def __init__(self, x: Tensor) -> None:
        super().__init__(x.shape[:-2], x.dtype, [x])

    def parameters(self) -> Hashable:
        return None

    def generate(self, job: Job) -> list[Launch]:
        (x,), kernel, target = self.operands, Kernel(job), job.settings.target
        side, dtype = x.shape[-1], register_type(self.dtype)
        matrix = unflatten(variable("matrix", self.size), self.shape)
        place = unflatten(variable("at", side * side), (side, side))
        kernel.define("element", "int matrix, int at", kernel.element(x, matrix + place))
        kernel.define_epilogue("int matrix", lambda _: matrix, [1])
        scratch = kernel.attach(Block(self.label, "scratch", max(x.size, 1) * dtype.itemsize), dtype, writes=True)
        lanes = 1 if target.kind == "cpu" else min(32 if estimate(side) <= 32 else 128, target.max_group_size)
        constants: dict[str, int | str] = {"SIDE": side, "LANES": lanes, "VALUE": c_type(dtype)}
        return [kernel.launch("ordered/determinant.cl", [self.size], [lanes], constants, scratch=scratch)]

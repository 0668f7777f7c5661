"""Greedy suppression of boxes that overlap better ones."""

from ..builder import Generated, Job, Kernel
from ..language import functions as f
from ..language.expression import Expr, constant, unflatten, variable
from ..language.tensor import Tensor
from ..language.types import INT32
from ..launch import Launch


class Suppress(Generated):
    """1 for each box that stays: at most `most` of a row, none with more than `overlap` of its union with another.

    `boxes` is [4, images, classes, count]: the low corners and then the high ones, best first. The `eligible` ones
    come first in each row.
    """

    takes_epilogue = False

    def __init__(self, boxes: Tensor, eligible: Tensor, most: Tensor, overlap: Tensor) -> None:
        super().__init__(eligible.shape, INT32, [boxes, eligible, most, overlap])

    def generate(self, job: Job) -> list[Launch]:
        (boxes, eligible, most, overlap), kernel, target = self.operands, Kernel(job), job.settings.target
        rows, count = self.shape[0] * self.shape[1], self.shape[2]
        row = unflatten(variable("row", rows), self.shape[:2])
        lanes, width = (1, target.native_width) if target.kind == "cpu" else (min(256, target.max_group_size), 1)

        def area(box: list[Expr]) -> Expr:
            return f.maximum(box[2] - box[0], 0) * f.maximum(box[3] - box[1], 0)

        for each in sorted({1, width}):
            places = variable("a", count), variable("b", count) + (Expr("lane", INT32, (), each) if each > 1 else 0)
            a, b = ([kernel.element(boxes, (constant(side), *row, at)) for side in range(4)] for at in places)
            shared = area([*map(f.maximum, a[:2], b[:2]), *map(f.minimum, a[2:], b[2:])])
            too_close = (shared > 0) & (shared / (area(a) + area(b) - shared) > kernel.element(overlap, ()))
            kernel.define(f"overlap{each}", "int row, int a, int b", too_close, each)
        kernel.define("eligible", "int row, int a", kernel.element(eligible, (*row, variable("a", count))))
        kernel.define("most", "int row", kernel.element(most, ()))
        constants: dict[str, int | str] = {"COUNT": count, "LANES": lanes, "RESULT": kernel.pointer(self, writes=True)}
        return [kernel.launch("ordered/suppress.cl", [rows], [lanes], constants, width=width)]

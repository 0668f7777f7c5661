"""The CPU's kernel for windows over planes: image filters, and pooling of tensors that are not channels-last."""

import math
from collections.abc import Hashable

from .builder import Generated, Job, Kernel
from .contraction.operands import is_contiguous, lacks_channel_runs
from .language.expression import ZERO, Expr, Index, constant, symbol, variable
from .language.sizes import ceil_div, varies
from .language.tensor import Tensor
from .language.types import FLOAT, INT32, c_type
from .language.views import move_axis
from .launch import Launch
from .reduce import Reduce, identity
from .target import Settings
from .windows import Patches, Windows

BAND, SEGMENT = 64, 128  # lines and columns of the input, for each work item
TOGETHER = 4  # lines of the output, since each step of a sum must wait for the one before
UNROLLED_TAPS = 9
PATCH_BYTES = 256 << 10


def suits_planes(view: Patches, settings: Settings) -> bool:
    x, windows, width = view.operands[0], view.windows, settings.target.native_width
    if settings.core != "vector" or settings.images or len(windows.kernel) > 2:
        return False
    spans = zip(_patch(windows, width), windows.strides, windows.kernel, windows.dilations, strict=True)
    if 4 * math.prod(count * stride + size * gap for count, stride, size, gap in spans) > PATCH_BYTES:
        return False
    if varies(x.shape[-1]) or x.shape[-1] < 4:
        return True
    return lacks_channel_runs(x) and is_contiguous(move_axis(x, -1, 1), x.shape[-2]) and windows.count[-1] >= width


def _patch(windows: Windows, width: int) -> list[int]:
    """A work item's outputs along each axis."""
    lines = [max(1, BAND // stride // TOGETHER) * TOGETHER for stride in windows.strides[:-1]]
    return [*lines, max(1, SEGMENT // windows.strides[-1] // width) * width]


class Planes(Generated):
    def __init__(self, reduction: Reduce, view: Patches, weights: list[Tensor]) -> None:
        rank = reduction.rank
        order = (0, rank - 1, *range(1, rank - 1))
        super().__init__(reduction.shape, reduction.dtype, [view.operands[0], *weights], order)
        self.combine, self.windows = reduction.combine, view.windows

    def parameters(self) -> Hashable:
        return self.combine, self.windows

    def generate(self, job: Job) -> list[Launch]:
        kernel, windows, (source, *weights) = Kernel(job), self.windows, self.operands
        width, rank, c = job.settings.target.native_width, len(windows.kernel), variable("c", self.shape[-1])
        parameters = "int image, int y, int x, int c"

        def pixel(of: Tensor, lanes: int) -> Index:
            x = variable("x", of.shape[rank]) + (Expr("lane", INT32, (), lanes) if lanes > 1 else 0)
            return variable("image", of.shape[0]), *[variable("y", of.shape[1])] * (rank - 1), x

        for lanes in (1, width):
            kernel.define(f"load{lanes}", parameters, kernel.element(source, (*pixel(source, lanes), c)), lanes)
        kernel.define("start", "int line", constant(identity(self.combine, self.dtype), self.dtype), width)
        if weights:
            taps = map(variable, ("row", "tap")[-rank:], windows.kernel)
            kernel.define("weight", "int row, int tap, int c", kernel.element(weights[0], (*taps, c)))
        else:
            (a, b), kind = (symbol(name, self.dtype, True) for name in "ab"), c_type(FLOAT, width)
            kernel.define("combine", f"{kind} a, {kind} b", self.combine(a, b), width)
        kernel.define_epilogue(parameters, lambda lanes: (*pixel(self, lanes), *[ZERO] * rank, c), [1, width])

        patch = _patch(windows, width)
        constants: dict[str, int | str] = {"CHANNELS": self.shape[-1], "WIDTH": width, "vector_t": c_type(FLOAT, width)}
        for names, sizes, of_one_line in (
            (("BAND", "SEGMENT"), patch, 1),
            (("HEIGHT", "LENGTH"), windows.count, 1),
            (("SOURCE_HEIGHT", "SOURCE_LENGTH"), source.shape[1:-1], 1),
            (("WINDOW_ROWS", "TAPS"), windows.kernel, 1),
            (("STRIDE", "STEP"), windows.strides, 1),
            (("DILATION", "GAP"), windows.dilations, 1),
            (("TOP", "LEFT"), windows.before, 0),
        ):
            constants |= zip(names, (of_one_line, *sizes)[-2:], strict=True)
        launch = kernel.launch(
            "planes.cl",
            [self.shape[0] * self.shape[-1] * math.prod(map(ceil_div, windows.count, patch))],
            [1],
            constants | {"TOGETHER": TOGETHER if rank == 2 else 1},
            flops=self.size * math.prod(windows.kernel) * len(self.operands),
            variant="window planes",
            width=width,
            step=windows.strides[-1],
            few_taps=windows.kernel[-1] <= UNROLLED_TAPS,
            weighted=bool(weights),
        )
        return [launch]

"""Attention for CPUs, on the vector core's register tiles."""

from ..builder import Job, Kernel
from ..language.expression import variable, vector_variable
from ..language.sizes import ceil_div, largest_dividing, rough, round_up, smaller
from ..language.tensor import Tensor
from ..language.types import FLOAT, c_type
from ..launch import Launch
from .attention import Attention

ROWS = 6
BLOCK_FLOATS = 1 << 15  # in a block of keys with their values, and in one of queries with their sums


def prepare(node: Attention) -> Tensor:
    q, k, v, *extras = node.operands
    return VectorAttention(q, k, v, node.score, extras, node.zero_if_empty)


class VectorAttention(Attention):
    def generate(self, job: Job) -> list[Launch]:
        kernel, target = Kernel(job), job.settings.target
        batch, m, width = variable("batch", self.batch), variable("m", self.m), target.native_width
        widths = [each for each in (2, 4, 8, 16) if each <= width]
        key_lanes, value_lanes = largest_dividing(self.depth, widths), largest_dividing(self.width, widths)
        for name, x, lanes in zip("qkv", self.operands, (key_lanes, key_lanes, value_lanes), strict=False):
            at = (batch, variable("row", x.shape[1]), vector_variable("k", x.shape[2], lanes))
            kernel.define(f"load_{name}", "int batch, int row, int k", kernel.element(x, at), lanes)
        self.define_score(kernel, "score", width)
        self.define_score(kernel, "score_single")
        kernel.define_epilogue(
            "int batch, int m, int n", lambda lanes: (batch, m, vector_variable("n", self.width, lanes)), [value_lanes]
        )
        kernel.include("transpose", FLOAT, width)

        panel = 4 if width == 16 else 2  # vectors, for 32 registers or 16
        value_vectors = ceil_div(self.width, width)
        keys = min(256, round_up(BLOCK_FLOATS // (self.depth + self.width), panel * width))
        rows = 1 if self.m == 1 else ROWS
        max_rows = round_up(keys, rows)
        # Each block of queries transposes the keys anew, so a head is cut up only to fit or to feed idle cores.
        down = ceil_div(self.m, max_rows)
        if rough(self.batch) < target.compute_units and self.m > 4 * rows:
            down = round_up(down, smaller(4, ceil_div(target.compute_units, rough(self.batch))))
        constants: dict[str, int | str] = {"M": self.m, "LENGTH": self.length, "DOWN": down}
        constants |= {"DEPTH": self.depth, "VALUE_DEPTH": self.width, "ZERO_IF_EMPTY": self.zero_if_empty}
        constants |= {"ROWS": rows, "MAX_ROWS": max_rows, "KEYS": keys, "KEY_PANEL": panel}
        constants |= {"VALUE_PANEL": ceil_div(value_vectors, ceil_div(value_vectors, panel))}
        constants |= {"key_t": c_type(FLOAT, key_lanes), "value_t": c_type(FLOAT, value_lanes)}
        launch = kernel.launch(
            "attention/vector.cl",
            [self.batch * down],
            [1],
            constants,
            flops=self.flops,
            variant="attention vector",
            width=width,
            value_lanes=value_lanes,
        )
        return [launch]

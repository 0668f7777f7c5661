"""Attention in half precision on NVIDIA's tensor cores."""

from ..builder import Job, Kernel
from ..contraction.operands import define_location, in_chunks
from ..language.expression import variable, vector_variable
from ..language.sizes import ceil_div, round_up
from ..language.tensor import Tensor
from ..language.types import HALF
from ..launch import Launch
from ..target import Settings
from .attention import Attention

WARPS = 4


def prepare(node: Attention, settings: Settings) -> Tensor | None:
    if node.width % 8:
        return None
    q, k, v = (in_chunks(each, 8, HALF, settings) for each in node.operands[:3])
    return TensorAttention(q, k, v, node.score, node.operands[3:], node.zero_if_empty)


class TensorAttention(Attention):
    def generate(self, job: Job) -> list[Launch]:
        kernel, batch = Kernel(job), variable("batch", self.batch)
        constants: dict[str, int | str] = {"M": self.m, "LENGTH": self.length, "DEPTH": self.depth, "WIDTH": self.width}
        for name, x in zip("qkv", self.operands, strict=False):
            rows = (batch, variable("row", x.shape[1]))
            constants[name.upper()] = define_location(kernel, name, "int batch, int row, int k", x, rows, 8)
        self.define_score(kernel)
        m = variable("m", self.m)
        kernel.define_epilogue(
            "int batch, int m, int n", lambda width: (batch, m, vector_variable("n", self.width, width)), [2]
        )
        keys = 64 if max(self.depth, self.width) <= 128 else 16
        constants |= {"PADDED_DEPTH": round_up(self.depth, 16), "PADDED_WIDTH": round_up(self.width, 16)}
        constants |= {"THREADS": 32 * WARPS, "KEYS": keys, "ZERO_IF_EMPTY": self.zero_if_empty}
        groups = self.batch * ceil_div(self.m, 16 * WARPS)
        return [
            kernel.launch(
                "attention/tensor_cores.cl",
                [groups],
                [32 * WARPS],
                constants,
                flops=self.flops,
                variant="attention mma",
            )
        ]

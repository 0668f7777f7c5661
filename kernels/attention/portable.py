"""Attention for any GPU."""

from ..builder import Job, Kernel
from ..language.expression import variable, vector_variable
from ..language.sizes import ceil_div, round_up
from ..language.tensor import Tensor
from ..language.views import pad
from ..launch import Launch
from ..target import Settings
from .attention import Attention

KEYS = 16
THREADS = 64
MAX_HEAD = 128  # a work item holds a whole query and its sums


def prepare(node: Attention, settings: Settings) -> Tensor | None:
    depth, target = round_up(node.depth, 4), settings.target
    fits = 4 * KEYS * (depth + node.width) <= target.local_memory and target.max_group_size >= THREADS
    if node.width % 4 or max(depth, node.width) > MAX_HEAD or not fits:
        return None
    q, k = (pad(each, (*each.shape[:2], depth)) for each in node.operands[:2])
    return PortableAttention(q, k, node.operands[2], node.score, node.operands[3:], node.zero_if_empty)


class PortableAttention(Attention):
    def generate(self, job: Job) -> list[Launch]:
        kernel, batch, m = Kernel(job), variable("batch", self.batch), variable("m", self.m)
        for name, x in zip("qkv", self.operands, strict=False):
            at = (batch, variable("row", x.shape[1]), vector_variable("k", x.shape[2], 4))
            kernel.define(f"load_{name}", "int batch, int row, int k", kernel.element(x, at), 4)
        self.define_score(kernel)
        kernel.define_epilogue(
            "int batch, int m, int n", lambda width: (batch, m, vector_variable("n", self.width, width)), [4]
        )
        constants = {"M": self.m, "LENGTH": self.length, "DEPTH": self.depth, "WIDTH": self.width}
        constants |= {"THREADS": THREADS, "KEYS": KEYS, "ZERO_IF_EMPTY": self.zero_if_empty}
        groups = self.batch * ceil_div(self.m, THREADS)
        return [
            kernel.launch(
                "attention/portable.cl", [groups], [THREADS], constants, flops=self.flops, variant="attention portable"
            )
        ]

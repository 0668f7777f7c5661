"""Attention on NVIDIA's tensor cores."""

from ..builder import Job, Kernel
from ..contraction.operands import define_location, in_chunks, locate, operand_type
from ..language.expression import variable, variables, vector_variable
from ..language.sizes import ceil_div, round_up
from ..language.tensor import Tensor
from ..language.types import FLOAT, HALF, DType
from ..launch import Launch
from ..precision import stored_type
from ..target import Settings
from .attention import Attention

QUERIES = 64  # of a group, 16 to a warp


def _keys_at_once(node: Attention, dtype: DType) -> int:
    """Fewer for larger heads, so that several groups share a compute unit."""
    row_bytes = max(node.depth, node.width) * dtype.itemsize
    return 64 if row_bytes <= 128 else 32 if row_bytes <= 256 else 16


def prepare(node: Attention, settings: Settings) -> Tensor | None:
    q, k, v = node.operands[:3]
    dtype = HALF if operand_type(q, k, settings) == operand_type(v, v, settings) == HALF else FLOAT
    local_bytes = (QUERIES + 4 * _keys_at_once(node, dtype)) * (max(node.depth, node.width) + 24) * dtype.itemsize
    if node.width % 8 or local_bytes + 1024 > settings.target.local_memory:
        return None
    q, k, v = (in_chunks(each, 16 // dtype.itemsize, dtype, settings) for each in (q, k, v))
    return TensorAttention(q, k, v, node.score, node.operands[3:], node.zero_if_empty)


class TensorAttention(Attention):
    def generate(self, job: Job) -> list[Launch]:
        kernel, batch, m = Kernel(job), variable("batch", self.batch), variable("m", self.m)
        dtype = stored_type(locate(self.operands[0], variables(self.operands[0].shape)).base, job.settings)
        chunk = 16 // dtype.itemsize
        constants: dict[str, int | str] = {"M": self.m, "LENGTH": self.length, "DEPTH": self.depth, "WIDTH": self.width}
        for name, x in zip("qkv", self.operands, strict=False):
            rows = (batch, variable("row", x.shape[1]))
            constants[name.upper()] = define_location(kernel, name, "int batch, int row, int k", x, rows, chunk)
        self.define_score(kernel)
        kernel.define_epilogue(
            "int batch, int m, int n", lambda _: (batch, m, vector_variable("n", self.width, 2)), [2]
        )
        constants |= {"PADDED_DEPTH": round_up(self.depth, 2 * chunk), "PADDED_WIDTH": round_up(self.width, 2 * chunk)}
        constants |= {"THREADS": 2 * QUERIES, "KEYS": _keys_at_once(self, dtype), "ELEMENT_BYTES": dtype.itemsize}
        constants["ZERO_IF_EMPTY"] = self.zero_if_empty
        launch = kernel.launch(
            "attention/tensor_cores.cl",
            [self.batch * ceil_div(self.m, QUERIES)],
            [2 * QUERIES],
            constants,
            flops=self.flops,
            variant="attention mma",
            hopper=4
            if job.settings.core == "wgmma" and job.settings.target.compute_capability and self.width <= 64
            else 0,
            split=dtype == FLOAT,
        )
        return [launch]

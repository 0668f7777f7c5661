"""Attention on NVIDIA's tensor cores."""

from dataclasses import dataclass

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
STAGES = 2  # blocks of keys and values in local memory
NARROW = 64  # with values no wider than this, 128 registers are enough


@dataclass(frozen=True)
class Blocks:
    """How a group's queries, and the blocks of keys and values that it meets, lie in local memory."""

    keys: int
    depth: int  # padded, like the width
    width: int
    pitches: tuple[int, int]  # bytes for a key, and for a value
    wgmma: bool

    @classmethod
    def of(cls, node: Attention, dtype: DType, settings: Settings) -> "Blocks":
        wgmma = settings.core == "wgmma" and dtype == HALF and node.width <= 256
        depth, width = (round_up(size, (64 if wgmma else 32) // dtype.itemsize) for size in (node.depth, node.width))
        row_bytes = max(depth, width) * dtype.itemsize
        keys = 64 if row_bytes <= 128 else 32 if row_bytes <= 256 else 16  # so that several groups share a unit
        gap = 0 if wgmma else 16  # an odd number of chunks keeps reads free of bank conflicts, as a swizzle does
        pitches = depth * dtype.itemsize + gap, width * dtype.itemsize + gap
        return cls(keys, depth, width, pitches, wgmma)

    @property
    def nbytes(self) -> int:
        return STAGES * self.keys * sum(self.pitches) + QUERIES * self.pitches[0]


def prepare(node: Attention, settings: Settings) -> Tensor | None:
    q, k, v = node.operands[:3]
    dtype = HALF if operand_type(q, k, settings) == operand_type(v, v, settings) == HALF else FLOAT
    if node.width % 8 or Blocks.of(node, dtype, settings).nbytes + 1024 > settings.target.local_memory:
        return None
    q, k, v = (in_chunks(each, 16 // dtype.itemsize, dtype, settings) for each in (q, k, v))
    return TensorAttention(q, k, v, node.score, node.operands[3:], node.zero_if_empty)


class TensorAttention(Attention):
    def generate(self, job: Job) -> list[Launch]:
        kernel, batch, m = Kernel(job), variable("batch", self.batch), variable("m", self.m)
        dtype = stored_type(locate(self.operands[0], variables(self.operands[0].shape)).base, job.settings)
        chunk, blocks = 16 // dtype.itemsize, Blocks.of(self, dtype, job.settings)
        constants: dict[str, int | str] = {"M": self.m, "LENGTH": self.length, "DEPTH": self.depth, "WIDTH": self.width}
        for name, x in zip("qkv", self.operands, strict=False):
            rows = (batch, variable("row", x.shape[1]))
            constants[name.upper()] = define_location(kernel, name, "int batch, int row, int k", x, rows, chunk)
        self.define_score(kernel)
        kernel.define_epilogue(
            "int batch, int m, int n", lambda _: (batch, m, vector_variable("n", self.width, 4)), [4]
        )
        threads, is_narrow = 2 * QUERIES, self.width <= NARROW
        constants |= {"PADDED_DEPTH": blocks.depth, "PADDED_WIDTH": blocks.width, "ELEMENT_BYTES": dtype.itemsize}
        constants |= {"THREADS": threads, "KEYS": blocks.keys, "STAGES": STAGES}
        constants |= {"K_PITCH": blocks.pitches[0], "V_PITCH": blocks.pitches[1], "ZERO_IF_EMPTY": self.zero_if_empty}
        constants["SPAN"] = 64 if any(pitch % 128 for pitch in blocks.pitches) else 128
        on_hopper = job.settings.core == "wgmma" and job.settings.target.compute_capability
        launch = kernel.launch(
            "attention/tensor_cores.cl",
            [self.batch * ceil_div(self.m, QUERIES)],
            [threads],
            constants,
            flops=self.flops,
            variant=f"attention {'wgmma' if blocks.wgmma else 'mma'}",
            hopper=(512 // threads if is_narrow else 1) if on_hopper else 0,
            local_bytes=blocks.nbytes if is_narrow else None,
            wgmma_columns=blocks.keys * blocks.wgmma,
            transposed_columns=blocks.width,
            split=dtype == FLOAT,
        )
        return [launch]

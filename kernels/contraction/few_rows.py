"""The matrix-vector path: a product of a few rows with packed weights, or on a GPU with any constant ones."""

import math
from typing import get_args

from ..builder import Job, Kernel
from ..language.expression import Expr, Index, variable, vector_variable
from ..language.sizes import ceil_div, estimate, rough, round_up, same
from ..language.tensor import Tensor
from ..language.types import FLOAT, HALF
from ..language.views import pad, permute, reshape
from ..launch import Launch
from ..quantized.matrix import PackedMatrix, packed_in
from ..target import Settings, Target, Tiling
from .operands import in_chunks, operand_type
from .product import Product, Tiled

MOST_ROWS, MOST_CPU_ROWS = 8, 4
SHALLOWEST = 128  # below this K, most of a group would be idle
COLUMNS, PACKED_COLUMNS = 4, 8  # packed weights take more, to share the work on each value of a row
MOST_LANES = 256
ROW_FIRST = 32  # up to this many values of a lone row are loaded along with the weights
TRIPS = 2  # along K, where there are lanes enough. Short groups end together; long ones leave the device half idle


def suits(product: Product, settings: Settings) -> bool:
    b, rows = product.operands[1], product.m
    if product.dtype not in (FLOAT, HALF) or not (b.known or b.from_packed) or product.k < SHALLOWEST:
        return False
    if settings.algorithm in get_args(Tiling):
        return False
    matrix = packed_in(b)
    if settings.core == "vector":
        if matrix is None or matrix.packing.span > 1 or _shared(matrix) * matrix.packing.slot % 32:
            return False
        return (same(product.batch, 1) or product.n % matrix.packing.panel == 0) and rough(rows) <= MOST_CPU_ROWS
    readable = b.known if matrix is None else _shared(matrix) % 8 == 0
    return readable and settings.target.max_group_size >= MOST_LANES and rough(rows) <= MOST_ROWS


def _shared(matrix: PackedMatrix) -> int:
    """How many values of a chunk in a row have one scale."""
    block, chunk = matrix.packing.block, matrix.packing.chunk
    return chunk if block == matrix.shape[1] else math.gcd(block, chunk)


def prepare(product: Product, settings: Settings) -> Tensor:
    a, b = product.operands
    if (matrix := packed_in(b)) is not None:
        b, chunk = matrix, matrix.packing.chunk
    else:  # in the form that the tensor cores read, so that all batch sizes share the weights
        planes = reshape(permute(b, (0, 2, 1)), (1, product.batch, product.n, product.k))
        b, chunk = in_chunks(planes, 8, operand_type(a, b, settings), settings), 8
    kind = FewRowsOnCpu if settings.core == "vector" else FewRows
    return kind(product, pad(a, (product.batch, product.m, round_up(product.k, chunk))), b, chunk)


class FewRows(Tiled):
    def __init__(self, product: Product, a: Tensor, b: Tensor, chunk: int) -> None:
        super().__init__(product, a, b)
        self.chunk = chunk  # values of K that a work item takes at once

    def _divide(self, chunks: int, target: Target) -> tuple[int, int, int]:
        """A group's rows, columns and work items. A narrow product is cut finer, to keep enough loads in flight."""
        rows = 1 << (estimate(self.m) - 1).bit_length()
        columns = PACKED_COLUMNS if rows <= 2 and isinstance(self.operands[1], PackedMatrix) else COLUMNS
        total = estimate(self.batch) * self.n
        while columns > 1 and total < 2 * columns * target.compute_units:
            columns //= 2
        trips = TRIPS if total >= 4 * columns * target.compute_units else 1
        return rows, columns, max(32, min(MOST_LANES, 1 << (ceil_div(chunks, trips) - 1).bit_length()))

    def generate(self, job: Job) -> list[Launch]:
        kernel, (a, b) = Kernel(job), self.operands
        depth = a.shape[2]
        rows, columns, lanes = self._divide(depth // self.chunk, job.settings.target)
        batch, m, n = variable("batch", self.batch), variable("m", self.m), variable("n", self.n)
        k = vector_variable("k", depth, 8)
        kernel.define("load_a", "int batch, int m, int k", kernel.element(a, (batch, m, k)), 8)
        slot, shared, kind = 0, 0, ""
        if isinstance(b, PackedMatrix):
            _define_packed(kernel, b, batch * self.n + n, depth, words=4)
            slot, shared, kind = b.packing.slot, _shared(b), f" int{b.packing.bits}"
        else:
            at = (variable("plane", 1), batch, n, k)
            kernel.define("load_b", "int batch, int n, int k", kernel.element(b, at), 8)
        kernel.define_epilogue("int batch, int m, int n", lambda _: (batch, m, n), [1])
        constants = {"M": self.m, "N": self.n, "CHUNK": self.chunk, "CHUNKS": depth // self.chunk}
        launch = kernel.launch(
            "contraction/few_rows.cl",
            [self.batch * ceil_div(self.n, columns)],
            [lanes],
            constants | {"ROWS": rows, "COLUMNS": columns, "LANES": lanes},
            flops=self.flops,
            variant=f"few rows {rows}x{columns}{kind}",
            local_bytes=None if slot else 4 * (rows * columns + 1) * (lanes + 32),  # packed ones need more registers
            slot=slot,
            subnormal=job.settings.on_tensor_cores and (job.settings.half or self.dtype == HALF),
            chunk=self.chunk,
            row_first=rows == 1 and self.chunk <= ROW_FIRST,
            shared=shared,
        )
        return [launch]


class FewRowsOnCpu(FewRows):
    def generate(self, job: Job) -> list[Launch]:
        kernel, (a, b) = Kernel(job), self.operands
        assert isinstance(b, PackedMatrix)
        depth, width, rows = a.shape[2], b.packing.panel, 1 << (estimate(self.m) - 1).bit_length()
        columns = 4 if rows * 16 <= 2 * width else 2 if rows * 4 <= width else 1  # as many as registers hold
        batch, m = variable("batch", self.batch), variable("m", self.m)
        kernel.define(
            "load_a", "int batch, int m, int k", kernel.element(a, (batch, m, vector_variable("k", depth, 4))), 4
        )
        _define_packed(kernel, b, batch * self.n + vector_variable("n", round_up(self.n, width), width), depth, words=1)
        kernel.define_epilogue("int batch, int m, int n", lambda _: (batch, m, variable("n", self.n)), [1])
        shared = math.gcd(b.packing.block, depth, 64) if b.packing.block < b.shape[1] else math.gcd(depth, 64)
        constants = {"M": self.m, "N": self.n, "K": depth, "SHARED": shared}
        launch = kernel.launch(
            "contraction/few_rows_vector.cl",
            [self.batch * ceil_div(self.n, columns * width)],
            [1],
            constants | {"ROWS": rows, "COLUMNS": columns, "WIDTH": width},
            flops=self.flops,
            variant=f"few rows {rows}x{columns * width} int{b.packing.bits}",
            slot=b.packing.slot,
            width=width,
        )
        return [launch]


def _define_packed(kernel: Kernel, matrix: PackedMatrix, row: Expr, depth: int, words: int) -> None:
    """The loaders of a row's `words` next words, or of one word for each row of a panel."""

    def fetch(table: Tensor, index: Index, _: Expr) -> Expr:
        return kernel.element(table, index)

    width, at = matrix.packing.panel, vector_variable("word", depth * matrix.packing.slot // 32, words)
    kernel.define("load_words", "int batch, int n, int word", matrix.word(row, at, fetch), words * width)
    for name, value in zip(("load_scale", "load_zero"), matrix.range_of(row, variable("k", depth), fetch), strict=True):
        kernel.define(name, "int batch, int n, int k", value, width)
    kernel.define("load_gain", "int batch, int n", matrix.gain(row, fetch), width)

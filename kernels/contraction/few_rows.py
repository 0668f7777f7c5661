"""The matrix-vector path of a GPU: a product of a few rows with constant weights, plain or packed."""

from ..builder import Job, Kernel
from ..language.expression import Expr, Index, variable, vector_variable
from ..language.sizes import ceil_div, estimate, rough, round_up
from ..language.tensor import Tensor
from ..language.types import FLOAT, HALF
from ..language.views import pad, permute, reshape
from ..launch import Launch
from ..quantized.matrix import PackedMatrix, packed_in
from ..target import Settings, Target
from .operands import in_chunks, operand_type
from .product import Product, Tiled

MOST_ROWS = 8
SHALLOWEST = 128  # below this K, most of a group would be idle
COLUMNS, PACKED_COLUMNS = 4, 8  # packed weights take more, to share the work on each value of a row
MOST_LANES = 256
TRIPS = 2  # along K, where there are lanes enough. Short groups end together; long ones leave the device half idle


def suits(product: Product, settings: Settings) -> bool:
    b = product.operands[1]
    if settings.core == "vector" or product.dtype not in (FLOAT, HALF) or settings.target.max_group_size < MOST_LANES:
        return False
    matrix = packed_in(b)
    readable = b.known if matrix is None else matrix.packing.block % 8 == 0 or matrix.packing.block == product.k
    return readable and product.k >= SHALLOWEST and rough(product.m) <= MOST_ROWS


def prepare(product: Product, settings: Settings) -> Tensor:
    a, b = product.operands
    if (matrix := packed_in(b)) is not None:
        b, chunk = matrix, matrix.packing.chunk
    else:  # in the form that the tensor cores read, so that all batch sizes share the weights
        planes = reshape(permute(b, (0, 2, 1)), (1, product.batch, product.n, product.k))
        b, chunk = in_chunks(planes, 8, operand_type(a, b, settings), settings), 8
    return FewRows(product, pad(a, (product.batch, product.m, round_up(product.k, chunk))), b, chunk)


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
            _define_packed(kernel, b, batch * self.n + n, depth)
            slot, kind = b.packing.slot, f" int{b.packing.bits}"
            whole = b.packing.block == b.shape[1]
            shared = self.chunk if whole else min(self.chunk, b.packing.block & -b.packing.block)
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
            slot=slot,
            subnormal=job.settings.core in ("mma", "wgmma") and (job.settings.half or self.dtype == HALF),
            chunk=self.chunk,
            shared=shared,
        )
        return [launch]


def _define_packed(kernel: Kernel, matrix: PackedMatrix, row: Expr, depth: int) -> None:
    def fetch(table: Tensor, index: Index, _: Expr) -> Expr:
        return kernel.element(table, index)

    words = vector_variable("word", depth * matrix.packing.slot // 32, 4)
    kernel.define("load_words", "int batch, int n, int word", matrix.word(row, words, fetch), 4)
    for name, value in zip(("load_scale", "load_zero"), matrix.range_of(row, variable("k", depth), fetch), strict=True):
        kernel.define(name, "int batch, int n, int k", value)
    kernel.define("load_gain", "int batch, int n", matrix.gain(row, fetch))

"""Which weights are packed, and whether each is unpacked by the kernel that uses it or ahead of that."""

from ..contraction.operands import operand_type
from ..contraction.product import Product
from ..language.sizes import ceil_div, rough, same
from ..language.tensor import Compute, Constant, Copy, Tensor, in_order
from ..language.types import FLOAT, HALF, INT32
from ..language.views import permute, replace, reshape
from ..precision import fits_half
from ..target import Settings
from .arrived import block_along, sources_of, suits_half, table_types
from .matrix import PackedMatrix, Packing

SHALLOWEST = 8  # in shorter rows, the scales would take all that the codes save
# On tensor cores, each tile of rows unpacks the weights again, and with many rows it pays to do it once.
# That is from the first of these numbers for a layer that stays in cache, and from the second for a large one.
STAGED_ROWS, BYTES_PER_ROW = (128, 1024), 64 << 10
STAGED_SHARE = 5  # unasked, a layer is staged only if this many copies of it fit in `memory_limit`


def is_packed(weights: Tensor, settings: Settings) -> bool:
    """Whether a product would keep these weights as integers."""
    if sources_of(weights):
        return weights.dtype in (FLOAT, HALF, INT32)
    if settings.weights is None or not weights.known or weights.dtype not in (FLOAT, HALF):
        return False
    # A matrix that an operator makes for itself, as a Fourier transform does, is no weight.
    return any(isinstance(node, Constant) and node.rank > 1 for node in in_order([weights]))


def _pack(matrix: Tensor, settings: Settings, fused: bool = True) -> PackedMatrix | None:
    """A constant [rows, K] as integers, if that makes it smaller."""
    rows, depth = matrix.shape
    panel = settings.target.native_width if settings.core == "vector" else 1
    if sources := sources_of(matrix):
        span, block = block_along(matrix, 0), block_along(matrix, 1)
        if ceil_div(rows, span) * ceil_div(depth, block) * 2 > matrix.size:
            return None
        bits = max(source.bits for source in sources)
        # A scale for each row costs next to nothing, and is quicker to read.
        span = 1 if block == depth >= SHALLOWEST else span
        packing = Packing(bits, block, panel, span, *table_types(sources), fitted=False)
        return PackedMatrix(matrix, packing, settings.half and all(map(suits_half, sources)), fused)
    if settings.weights is None or depth < SHALLOWEST:
        return None
    packing = Packing(settings.weights.bits, min(settings.weights.block or depth, depth), panel)
    return PackedMatrix(matrix, packing, settings.half and fits_half(matrix), fused)


def _is_staged(product: Product, settings: Settings) -> bool:
    if settings.dequantize != "auto":
        return settings.dequantize == "staged"
    if not settings.on_tensor_cores or product.dtype == INT32:
        return False
    nbytes = product.operands[1].size * (2 if settings.half or product.dtype == HALF else 8)
    fits = nbytes <= min((settings.memory_limit or 1 << 62) // STAGED_SHARE, settings.target.max_allocation // 2)
    return fits and rough(product.m) >= min(max(nbytes // BYTES_PER_ROW, STAGED_ROWS[0]), STAGED_ROWS[1])


def pack_product(product: Product, settings: Settings) -> Tensor:
    """The product with its weights packed, or as it is."""
    a, b = product.operands
    if is_packed(a, settings) and not b.known:
        return permute(Product(permute(b, (0, 2, 1)), permute(a, (0, 2, 1))), (0, 2, 1))
    if not is_packed(b, settings):
        return product
    batch, depth, n = b.shape
    # Spelt so that a table that is also a product's weights, as in a language model, is packed once.
    source = permute(reshape(b, (depth, n)), (1, 0)) if same(batch, 1) else permute(b, (0, 2, 1))
    staged = _is_staged(product, settings)
    matrix = _pack(reshape(source, (batch * n, depth)), settings, fused=not staged)
    if matrix is None:
        return product
    b = permute(reshape(matrix, (batch, n, depth)), (0, 2, 1))
    # The tensor cores make the copy themselves, in the form that they read.
    if staged and (not settings.on_tensor_cores or product.dtype == INT32):
        b = Copy(b, None if settings.core == "vector" else (0, 2, 1), operand_type(a, b, settings))
    return Product(a, b, product.order)


def pack_tables(node: Compute, settings: Settings) -> Tensor:
    """`node`, reading packed rows where it looks them up in a table by indices from the batch."""
    for read in node.formula.body.walk():
        if read.kind == "element" and len(read.args) == 2 and read.args[0].kind == "checked":
            table = node.operands[read.data]
            if table.size and is_packed(table, settings) and (matrix := _pack(table, settings)) is not None:
                return node.with_operands(replace(node.operands, read.data, matrix))
    return node

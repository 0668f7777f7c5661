"""The cores for NVIDIA's tensor cores: `mma.sync` on Ampere and later, and `wgmma` on Hopper."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from .. import relay
from ..builder import Job, Kernel
from ..language.expression import variable, variables, vector_variable
from ..language.functions import Function, add
from ..language.sizes import ceil_div, hint, rough, smaller, static_factor, varies
from ..language.tensor import Copy, Tensor
from ..language.types import FLOAT, HALF, DType
from ..language.views import Concatenation, broadcast, concatenate, narrow, pad, permute, reshape
from ..launch import Array, Launch
from ..precision import stored_type
from ..quantized.matrix import packed_in
from ..target import Settings
from .operands import define_location, in_chunks, locate, operand_type
from .product import Product, Tiled
from .tensor_tiles import Tile, choose_tile

STEP_BYTES = 128
LARGEST_TF32 = float.fromhex("0x1.ffcp127")


def _to_tf32(x: Array) -> Array:
    bits = np.clip(x, -LARGEST_TF32, LARGEST_TF32).view(np.uint32)
    bits += 0x1000
    bits &= 0xFFFFE000
    return bits.view(np.float32)


to_tf32 = Function("to_tf32", "to_tf32{n}({0})", _to_tf32, library="tf32", cost=4)


def prepare(product: Product, settings: Settings) -> Tensor:
    """Both operands get K innermost. B gains a first axis of planes: for float32, its high part and remainder."""
    a, b = product.operands
    dtype = operand_type(a, b, settings)
    b = permute(b, (0, 2, 1))
    b = reshape(b, (1, *b.shape))
    a, *rest = (in_chunks(part, 16 // dtype.itemsize, dtype, settings) for part in _parts(a, dtype))
    if packed_in(b) is not None:  # the loader unpacks it, and splits it if there are two planes
        b = broadcast(
            pad(b, (*b.shape[:3], sum(part.shape[2] for part in (a, *rest)))), (1 + (dtype == FLOAT), 1, 1, 1)
        )
    else:
        b = concatenate([high := to_tf32(b), b - high], 0) if dtype == FLOAT else b
        b = in_chunks(b, 16 // dtype.itemsize, dtype, settings)
    tile = choose_tile(product, dtype == FLOAT, packed_in(b) is None and product.dtype == FLOAT, settings)
    result = TensorProduct(product, tile, b, a, *rest)
    if tile.pieces == 1:
        return result
    # Plain additions, which join whatever kernel reads the result.
    parts = Copy(result, stored=FLOAT)
    return reduce(add, (narrow(parts, 0, at, 1) for at in range(tile.pieces)))


def _parts(a: Tensor, dtype: DType) -> Sequence[Tensor]:
    """Two tensors side by side along K need not be copied together, if they meet between two steps."""
    if not (isinstance(a, Concatenation) and a.axis == 2 and len(a.parts) == len(a.operands) == 2 and not a.known):
        return [a]
    parts = [a.operands[number] for number in a.parts]
    return [a] if varies(a.shape[2]) or parts[0].shape[2] * dtype.itemsize % STEP_BYTES else parts


class TensorProduct(Tiled):
    def __init__(self, product: Product, tile: Tile, b: Tensor, *parts_of_a: Tensor) -> None:
        super().__init__(product, b, *parts_of_a, pieces=tile.pieces)
        self.tile = tile

    def generate(self, job: Job) -> list[Launch]:
        kernel, tile, (b, a, *rest), target = Kernel(job), self.tile, self.operands, job.settings.target
        planes, depth = b.shape[0], b.shape[3] // tile.pieces
        dtype = HALF if planes == 1 else FLOAT
        batch, m = variable("batch", self.batch), variable("m", self.m)
        chunk = 16 // dtype.itemsize
        pointer_a = define_location(
            kernel, "a", "int batch, int m, int k", a, (source := variable("batch", a.shape[0]), m), chunk
        )
        at = (variable("plane", planes), source, variable("n", self.n))
        if unpacks := packed_in(b) is not None:
            value, pointer_b = kernel.element(b, (*at, vector_variable("k", depth, chunk))), ""
            kernel.define("load_b", "int batch, int n, int k", value, chunk)
        else:
            pointer_b = define_location(kernel, "b", "int plane, int batch, int n, int k", b, at, chunk)
        width = 8 if stored_type(job.group.root, job.settings).itemsize <= 2 else 4
        ragged = static_factor(self.n) % width != 0
        kernel.define_epilogue(
            "int batch, int m, int n",
            lambda each: (batch, m, vector_variable("n", self.n, each)),
            [width, 1][: 1 + ragged],
        )
        if dtype == FLOAT:
            kernel.include("tf32", FLOAT, 1)

        # A short K fits in local memory whole, and is then fetched at once.
        steps = tile.stages + 1 if varies(depth) else ceil_div(depth, 8 * chunk)
        stages, ahead = (steps, steps) if steps <= tile.stages else (tile.stages, tile.stages - 1 - tile.overlap)
        tiles = self.batch * ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n)
        resident = tile.resident(stages, planes, target)
        constants: dict[str, int | str] = {"BATCHES": self.batch, "M": self.m, "N": self.n, "K": depth}
        constants["PIECES"] = tile.pieces
        constants |= {"A": pointer_a, "B": pointer_b, "ELEMENT_BYTES": dtype.itemsize, "PLANES": planes}
        constants |= {"TILE_M": tile.m, "TILE_N": tile.n, "FRAGMENTS": tile.fragments, "THREADS": tile.threads}
        constants |= {"STAGES": stages, "AHEAD": ahead, "OVERLAP": tile.overlap, "PERSISTENT": tile.persistent}
        constants |= {"WIDTH": width, "RUN": 16 // width, "BAND": 8 if rough(self.n) > 16 * tile.n else 1}
        # Overlapping windows read A again and again, and every tile reads a small B.
        overlapping = hint(a.size) > 2 * hint(locate(a, variables(a.shape)).base.size)
        constants |= {"REUSED_A": overlapping and tile.n <= 64, "REUSED_B": rough(b.size) * dtype.itemsize <= 32768}
        for second in rest:
            constants["FIRST_K"] = a.shape[2]
            constants["REST"] = define_location(kernel, "rest", "int batch, int m, int k", second, (source, m), chunk)
        wgmma = job.settings.core == "wgmma"
        launch = kernel.launch(
            "contraction/tensor_cores.cl",
            [smaller(tiles, resident * target.compute_units) if tile.persistent else tiles],
            [tile.threads],
            constants,
            flops=self.flops,
            variant=f"{job.settings.core} {tile.m}x{tile.n}x{stages}" + f" in {tile.pieces} pieces" * (tile.pieces > 1),
            hopper=resident if wgmma and target.compute_capability else 0,
            local_bytes=tile.local_bytes(stages, planes) if tile.registers(planes) <= relay.REGISTERS else None,
            wgmma_columns=tile.n if wgmma else 0,
            split=dtype == FLOAT,
            unpacks=unpacks,
            two_parts=bool(rest),
            width=width,
            ragged=ragged,
        )
        return [launch]

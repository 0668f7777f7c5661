"""From a traced graph to kernel launches, and from those to the launches for one batch's sizes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np

from ..kernels.builder import Job, Shared
from ..kernels.chain import join_chains
from ..kernels.contraction.cores import choose_kernel
from ..kernels.language.tensor import Copy, Input, Tensor
from ..kernels.launch import Block, Image, Launch, Lowered, Port
from ..kernels.map import generate_map
from ..kernels.precision import mark_exact, stored_type, without_division
from ..kernels.quantized.unpack import join_unpacking
from ..kernels.target import Settings
from ..kernels.window import choose_window
from .attention import fuse_attention
from .fuse import fuse
from .images import generate_with_images
from .narrow import drop_unread_rows
from .rewrite import rewrite
from .staging import is_worth_sharing, set_aside
from .summed import join_summed_products


def lower(inputs: Mapping[str, Input], outputs: Mapping[str, Tensor], settings: Settings) -> Lowered:
    """The result's sizes may still vary: `evaluate` makes them plain."""
    results: list[Tensor] = [Copy(tensor, name=name) for name, tensor in outputs.items()]
    results = drop_unread_rows(rewrite(results, lambda node: fuse_attention(node, settings)))
    if settings.half:
        mark_exact(results)
        results = rewrite(results, without_division)
    sums = join_summed_products(results, settings)
    results = rewrite(results, lambda x: choose_window(choose_kernel(x, settings), settings).prepare(settings), sums)
    groups = join_chains(fuse(results), results, settings)

    blocks: dict[Tensor, Block] = {x: Block(x.name, "input", x.size * x.dtype.itemsize) for x in inputs.values()}
    for group in groups:
        root, nbytes = group.root, group.root.size * stored_type(group.root, settings).itemsize
        name = root.name if isinstance(root, Copy) else None
        blocks[root] = Block(root.label, "scratch", nbytes) if name is None else Block(name, "output", nbytes)

    shared = Shared(settings, blocks)
    unpacked = {x for x, block in blocks.items() if x.from_packed and block.role == "scratch"}
    staged = {x for x in unpacked if is_worth_sharing(blocks[x], settings)}
    groups = join_unpacking([group for group in groups if group.root.size != 0], unpacked - staged, settings)
    if settings.images:
        launches = generate_with_images(groups, shared, _generate)
    else:
        launches = [launch for group in groups for launch in _generate(Job(group, shared))]

    launches = set_aside(launches, {blocks[x] for x in staged}) if staged else launches
    used = {memory for launch in launches for memory in launch.memory}
    return Lowered(
        tuple(launches),
        {name: Port(blocks[x], x.shape, x.dtype) for name, x in inputs.items() if blocks[x] in used},
        {name: Port(blocks[x], x.shape, x.dtype) for name, x in zip(outputs, results, strict=True)},
        shared.status if shared.status in used else None,
        tuple(shared.checks),
    )


def _generate(job: Job) -> list[Launch]:
    return job.group.anchors[0].generate(job) if job.group.anchors else generate_map(job)


def evaluate(lowered: Lowered, value_of: Callable[[int], int]) -> Lowered:
    size = cache(value_of)

    @cache
    def block(old: Block) -> Block:
        image = old.image and Image(size(old.image.width), size(old.image.height), old.image.dtype)
        return Block(old.name, old.role, size(old.nbytes), image)

    def port(old: Port) -> Port:
        return Port(block(old.block), tuple(map(size, old.shape)), old.dtype)

    def launch(old: Launch) -> Launch:
        return replace(
            old,
            global_size=tuple(map(size, old.global_size)),
            memory=tuple(block(each) if isinstance(each, Block) else each for each in old.memory),
            writes=frozenset(map(block, old.writes)),
            scalars=tuple(np.int32(size(cast(int, each))) for each in old.scalars),
            flops=size(old.flops),
        )

    return Lowered(
        tuple(map(launch, lowered.launches)),
        {name: port(each) for name, each in lowered.inputs.items()},
        {name: port(each) for name, each in lowered.outputs.items()},
        lowered.status and block(lowered.status),
        lowered.checks,
    )

"""Plans of random graphs, judged by a checker that shares no code with the planner."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from headrace.kernels.launch import ALIGNMENT, Block, Image, Launch, Lowered, Port, Source
from headrace.kernels.target import Target
from headrace.plan.plan import make_plan

GPU = Target("test", "gpu", ("portable",), 132, 1, 1024, 48 << 10, 1 << 34)
SOURCE = Source("k", "")


def launch(reads, writes, groups=1, flops=0):
    return Launch("op", SOURCE, (64 * groups,), (64,), (*reads, *writes), frozenset(writes), flops=flops)


def lowered(launches, inputs, outputs, status=None):
    def ports(blocks):
        return {block.name: Port(block, (block.nbytes,), np.dtype("u1")) for block in blocks}

    return Lowered(tuple(launches), ports(inputs), ports(outputs), status)


def random_graph(seed, size=40, images=False):
    """Branches, joins, dead ends, empty blocks, and blocks that are written again."""
    rng = random.Random(seed)

    def block(role):
        if images and role == "scratch" and rng.random() < 0.7:
            image = Image(rng.randint(1, 30), rng.randint(1, 30), np.dtype(rng.choice(["f2", "f4"])))
            return Block(f"b{rng.random()}", role, image.nbytes, image)
        return Block(f"b{rng.random()}", role, rng.choice([0, 1, 300, 4096, rng.randrange(1 << 20)]))

    inputs = [block("input") for _ in range(rng.randint(0, 3))]
    status = Block("status", "status", 8) if rng.random() < 0.5 else None
    known, launches = list(inputs), []
    for _ in range(rng.randint(0, size)):
        recent = known[-rng.choice([2, 5, 1000]) :]
        reads = rng.sample(recent, min(len(recent), rng.choice([0, 1, 1, 1, 2, 3])))
        rewritable = [b for b in recent if b.role != "input"]
        if rewritable and rng.random() < 0.15:
            writes = [rng.choice(rewritable)]
        else:
            writes = [block("output" if rng.random() < 0.1 else "scratch") for _ in range(rng.choice([1, 1, 2]))]
            known += writes
        checks = [status] if status and rng.random() < 0.3 else []
        launches.append(launch(reads, writes + checks, rng.choice([1, 8, 500]), rng.randrange(10**8)))
    return lowered(launches, inputs, [b for b in known if b.role == "output"], status)


def hazards(plan):
    """Every way in which the plan could differ from running the launches one by one, each with memory of its own."""
    graph, offsets = plan.lowered, plan.layout.offsets
    earlier, tails = [], {}
    for index, step in enumerate(plan.steps):
        direct = [*step.waits, *tails.get(step.queue, ())]
        earlier.append(set(direct).union(*(earlier[i] for i in direct)))
        tails[step.queue] = [index]

    status = [graph.status] if graph.status else []
    step_of = {id(step.launch): index for index, step in enumerate(plan.steps)}
    uses = {}  # for each block, (step, whether it writes) in the order of the program
    for block in [*(port.block for port in graph.inputs.values()), *status]:
        uses[block] = [(0, True)]
    for each in graph.launches:
        for block in set(each.memory):
            uses.setdefault(block, []).append((step_of[id(each)], block in each.writes))
    for block in [*(port.block for port in graph.outputs.values()), *status]:
        uses[block].append((len(plan.steps) - 1, None))

    for block, accesses in uses.items():
        for (a, a_writes), (b, b_writes) in itertools.combinations(accesses, 2):
            unordered_is_fine = block.role == "status" and a != 0 and b_writes is not None
            if (a_writes or b_writes) and a not in earlier[b] and not unordered_is_fine:
                yield f"steps {a} and {b} race on {block.name}"
    for one, other in itertools.combinations(uses, 2):
        if one.image or other.image:
            share = plan.layout.image_numbers.get(one) == plan.layout.image_numbers.get(other)
        else:
            share = max(offsets[one], offsets[other]) < min(offsets[one] + one.nbytes, offsets[other] + other.nbytes)
        if share:
            pairs = [(a, b) for a, _ in uses[one] for b, _ in uses[other]]
            if not all(a in earlier[b] for a, b in pairs) and not all(b in earlier[a] for a, b in pairs):
                yield f"{one.name} and {other.name} share bytes while both may be alive"
    if len(earlier[-1]) != len(plan.steps) - 1:
        yield "the download may end before every launch has"
    if any(0 not in before for before in earlier[1:]):
        yield "a launch may start before the upload has ended"


@pytest.mark.parametrize("queues", [None, 1, 2, 4])
def test_plans_of_random_graphs_have_no_hazard(queues):
    for seed in range(100):
        plan = make_plan(random_graph(seed), GPU, queues)
        assert list(hazards(plan)) == [], seed
        assert plan.queues <= (queues or 4)
        for block, offset in plan.layout.offsets.items():
            assert offset % ALIGNMENT == 0 and offset + block.nbytes <= plan.layout.nbytes


@pytest.mark.parametrize("queues", [1, 3])
def test_images_are_shared_without_a_hazard(queues):
    saved = 0
    for seed in range(60):
        plan = make_plan(random_graph(seed, images=True), GPU, queues)
        assert list(hazards(plan)) == [], seed
        for block, number in plan.layout.image_numbers.items():
            own, given = block.image, plan.layout.images[number]
            assert given.dtype == own.dtype and given.width >= own.width and given.height >= own.height
        saved += len(plan.layout.image_numbers) - len(plan.layout.images)
    assert saved > 100


def test_the_checker_misses_no_removed_event():
    removed = 0
    for seed in range(20):
        plan = make_plan(random_graph(seed, size=20), GPU, 3)
        for index, step in enumerate(plan.steps):
            for wait in step.waits:
                steps = list(plan.steps)
                steps[index] = step._replace(waits=tuple(other for other in step.waits if other != wait))
                assert any(hazards(replace(plan, steps=tuple(steps)))), (seed, index, wait)
                removed += 1
    assert removed > 50


def test_the_checker_sees_memory_placed_by_topological_order_alone():
    graph = branches(2, 3, groups=1)
    plan = make_plan(graph, GPU, 2)
    assert any("share bytes" in hazard for hazard in hazards(replace(plan, layout=make_plan(graph, GPU, 1).layout)))


def branches(count, length, groups):
    x, y = Block("x", "input", 4096), Block("y", "output", 4096)
    launches, ends = [], []
    for _ in range(count):
        previous = x
        for _ in range(length):
            block = Block("t", "scratch", 4096)
            launches.append(launch([previous], [block], groups, flops=10**7 * groups))
            previous = block
        ends.append(previous)
    return lowered([*launches, launch(ends, [y])], [x], [y])


def test_long_thin_branches_take_a_queue_each_and_are_enqueued_in_turn():
    info = make_plan(branches(4, 20, groups=4), GPU).describe()
    assert {each.queue for each in info.launches[:5]} == {0, 1, 2, 3}
    assert sum(len(each.waits) for each in info.launches) == 3


def test_branches_that_fill_the_device_share_a_queue_unless_asked_otherwise():
    graph = branches(4, 20, groups=1000)
    assert make_plan(graph, GPU).queues == 1
    assert make_plan(graph, GPU, 4).queues == 4


def test_parallel_branches_reuse_their_own_memory():
    assert make_plan(branches(4, 50, groups=4), GPU, 4).layout.nbytes <= 11 * 4096


def test_a_large_input_leaves_its_bytes_to_a_larger_block():
    x, y = Block("x", "input", 470_000), Block("y", "output", 4000)
    a, b = Block("a", "scratch", 475_000), Block("b", "scratch", 630_000)
    plan = make_plan(lowered([launch([x], [a]), launch([a], [b]), launch([b], [y])], [x], [y]), GPU, 1)
    assert list(hazards(plan)) == []
    assert plan.layout.nbytes < 1.01 * (a.nbytes + b.nbytes)


def test_a_residual_network_takes_little_more_than_its_largest_live_set():
    for seed in range(30):
        rng = random.Random(seed)
        x = skip = Block("x", "input", 600_000)
        launches = []
        for layer in range(16):
            width = 3_200_000 >> (layer // 4)
            a, b = (Block("t", "scratch", int(width * rng.choice([0.25, 1, 4]))) for _ in range(2))
            out = Block("y", "output" if layer == 15 else "scratch", width)
            launches += [launch([skip], [a]), launch([a], [b]), launch([b, skip], [out])]
            skip = out
        spans = {}
        for index, each in enumerate(launches):
            for block in each.memory:
                spans[block] = (spans.get(block, (index,))[0], index)
        live = max(sum(b.nbytes for b, (born, dead) in spans.items() if born <= at <= dead) for at in range(48))
        assert make_plan(lowered(launches, [x], [skip]), GPU, 1).layout.nbytes <= 1.3 * live, seed

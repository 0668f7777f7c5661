"""A plan: a lowered model with its queues, events and memory decided."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.kernels.launch import Block, Image, Launch, Lowered, Weight, weights_of, with_unpacking
from headrace.kernels.relay import Relay
from headrace.kernels.target import Target
from headrace.plan.memory import Layout, place
from headrace.plan.queues import Step, schedule, traffic
from headrace.plan.relays import find_relays

GPU_QUEUES = 4


@dataclass(frozen=True)
class LaunchInfo:
    """One launch of a plan, for people."""

    label: str
    kernel: str
    variant: str
    queue: int
    waits: tuple[int, ...]  # positions in the plan's launches
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    flops: int
    bytes: int
    relay: int | None = None  # kernels with the same number here share one launch


@dataclass(frozen=True)
class StoredInfo:
    """A tensor on the device. One that is both a buffer and an image is listed twice."""

    name: str  # for a weight, that of its first reader
    role: str  # "input", "output", "activation" or "weight"
    bytes: int
    image: Image | None  # None for a buffer
    launches: tuple[int, ...]  # the positions of those that read it


@dataclass(frozen=True)
class PlanInfo:
    """What one batch does on the device."""

    launches: tuple[LaunchInfo, ...]
    outputs: dict[str, tuple[int, ...]]
    queues: int
    programs: int
    activation_bytes: int
    weight_bytes: int
    tensors: tuple[StoredInfo, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    lowered: Lowered
    steps: tuple[Step, ...]  # the upload, the launches, the download
    layout: Layout
    relays: dict[int, Relay]  # by their first steps

    @property
    def queues(self) -> int:
        return len(self.steps[0].before)

    def launches(self, *, relayed: bool) -> Iterator[tuple[int, Launch]]:
        """What is enqueued, each with its step. A relay stands at its first leg's."""
        at = 1
        while launch := self.steps[at].launch:
            relay = self.relays.get(at) if relayed else None
            yield at, relay.launch if relay else launch
            at += len(relay.legs) if relay else 1

    def describe(self) -> PlanInfo:
        launches = self.lowered.launches
        weights = weights_of(launches)
        relays = enumerate(self.relays.items())
        relay_of = {first + leg: number for number, (first, relay) in relays for leg in range(len(relay.legs))}
        return PlanInfo(
            launches=tuple(
                LaunchInfo(
                    label=launch.label,
                    kernel=launch.source.name,
                    variant=launch.variant,
                    queue=queue,
                    waits=tuple(index - 1 for index in waits if index),
                    global_size=launch.global_size,
                    local_size=launch.local_size,
                    flops=launch.flops,
                    bytes=traffic(launch),
                    relay=relay_of.get(step),
                )
                for step, (launch, queue, waits, _) in enumerate(self.steps)
                if launch
            ),
            outputs={name: port.shape for name, port in self.lowered.outputs.items()},
            queues=self.queues,
            programs=len({launch.source for _, launch in self.launches(relayed=True)}),
            activation_bytes=self.layout.nbytes + sum(image.nbytes for image in self.layout.images),
            weight_bytes=sum(weight.nbytes for weight in weights),
            tensors=self._tensors(),
        )

    def _tensors(self) -> tuple[StoredInfo, ...]:
        found: dict[Block | Weight, tuple[str, str, list[int]]] = {}
        for position, whole in enumerate(step.launch for step in self.steps if step.launch):
            for launch in with_unpacking([whole]):
                for item in launch.memory:
                    name, role = (item.name, item.role) if isinstance(item, Block) else (whole.label, "weight")
                    if role != "status" and (launch is whole or role == "weight"):
                        role = "activation" if role in ("scratch", "carried") else role
                        readers = found.setdefault(item, (name, role, []))[2]
                        readers += [position] * (item not in launch.writes)
        return tuple(StoredInfo(name, role, x.nbytes, x.image, tuple(at)) for x, (name, role, at) in found.items())


def make_plan(
    lowered: Lowered, target: Target, queues: int | None = None, *, keep_inputs: bool = False, may_relay: bool = False
) -> Plan:
    """With `queues` given, branches spread over that many. Otherwise they do only where it should pay."""
    count = queues or (GPU_QUEUES if target.kind == "gpu" else 1)
    steps = schedule(lowered.launches, target, count, eager=queues is not None)
    relays = find_relays(steps, target) if may_relay else {}
    tables = [relay.table for relay in relays.values()]
    return Plan(lowered, steps, place(lowered, steps, tables, keep_inputs=keep_inputs), relays)

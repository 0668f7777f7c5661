"""A plan: a lowered model with its queues, events and memory decided."""

from dataclasses import dataclass

from headrace.kernels.launch import Block, Image, Lowered, Weight, weights_of, with_unpacking
from headrace.kernels.target import Target
from headrace.plan.memory import Layout, place
from headrace.plan.queues import Step, schedule, traffic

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

    @property
    def queues(self) -> int:
        return len(self.steps[0].before)

    def describe(self) -> PlanInfo:
        launches = self.lowered.launches
        weights = weights_of(launches)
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
                )
                for launch, queue, waits, _ in self.steps
                if launch
            ),
            outputs={name: port.shape for name, port in self.lowered.outputs.items()},
            queues=self.queues,
            programs=len({launch.source for launch in launches}),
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


def make_plan(lowered: Lowered, target: Target, queues: int | None = None, *, keep_inputs: bool = False) -> Plan:
    """With `queues` given, branches spread over that many. Otherwise they do only where it should pay."""
    count = queues or (GPU_QUEUES if target.kind == "gpu" else 1)
    steps = schedule(lowered.launches, target, count, eager=queues is not None)
    return Plan(lowered, steps, place(lowered, steps, keep_inputs=keep_inputs))

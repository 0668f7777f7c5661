"""The images of one batch in flight. Like its arena, they serve all of its plans."""

from collections.abc import Sequence

from headrace.device.allocation import Allocation
from headrace.device.device import Device
from headrace.kernels.launch import Image
from headrace.plan.budget import footprints

SLACK = 2  # times what its largest plan needs, so that shapes which alternate settle


class Album:
    def __init__(self, device: Device, room: int | None = None) -> None:
        """It never holds more than `room` bytes, if each plan needs no more."""
        self.edition = object()  # a new one whenever images are freed
        self._device, self._room = device, room
        self._largest = 0
        self._held: list[tuple[Image, Allocation]] = []

    def provide(self, wanted: Sequence[Image]) -> list[Allocation]:
        """A different image for each, and at least as large. They are good until `edition` changes."""
        self._largest = max(self._largest, footprints(wanted))
        room = SLACK * self._largest if self._room is None else self._room
        found = self._match(wanted)
        missing = [image for number, image in enumerate(wanted) if number not in found]
        if footprints([*missing, *(image for image, _ in self._held)]) > room:
            found.clear()
            self._held.clear()
            self.edition = object()
        for number, image in enumerate(wanted):
            if number not in found:
                found[number] = self._device.allocate(image.nbytes, image=image)
                self._held.append((image, found[number]))
        return [found[number] for number in range(len(wanted))]

    def _match(self, wanted: Sequence[Image]) -> dict[int, Allocation]:
        """Largest first, each takes the smallest that covers it."""
        free, found = sorted(self._held, key=lambda held: held[0].nbytes), {}
        for number, image in sorted(enumerate(wanted), key=lambda each: -each[1].nbytes):
            if (at := next((at for at, (own, _) in enumerate(free) if own.covers(image)), None)) is not None:
                found[number] = free.pop(at)[1]
        return found
